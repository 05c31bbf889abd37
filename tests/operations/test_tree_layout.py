"""The parser layout against enumeration in that layout, in NumPy, PyTorch and JAX."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import fysolve as fy

LENGTHS = [4, 2, 1]
HEADS = np.array([[2, 0, 2, 3], [0, 1, -100, -100], [0, 0, 0, 4]])


def is_tree(heads):
    ancestors = heads
    for _ in heads:
        ancestors = [word and heads[word - 1] for word in ancestors]
    return heads.count(0) == 1 and not any(ancestors)


def make_example():
    """Return scores with NaN in each unused entry, and the losses, marginals and best heads."""
    scores, marginals = np.full((3, 5, 5), np.nan), np.zeros((3, 5, 5))
    losses, best_heads = np.zeros(3), np.full((3, 4), -1)
    for index, n in enumerate(LENGTHS):
        words, matrix = np.arange(1, n + 1), scores[index]
        matrix[words, : n + 1] = np.random.default_rng(index).normal(size=(n, n + 1))
        matrix[words, words] = np.nan
        trees = list(filter(is_tree, product(range(n + 1), repeat=n)))
        totals = np.array([matrix[words, heads].sum() for heads in trees])
        losses[index] = logsumexp(totals) - matrix[words, HEADS[index, :n]].sum()
        best_heads[index, :n] = trees[totals.argmax()]
        for heads, probability in zip(trees, np.exp(totals - logsumexp(totals))):
            marginals[index, words, heads] += probability
    return scores, losses, marginals, best_heads


@pytest.mark.parametrize("root_row", [False, True])
def test_numpy_matches_enumeration(root_row):
    scores, losses, marginals, best_heads = make_example()
    rows, tree = slice(0 if root_row else 1, None), fy.Tree(LENGTHS)
    theta, heads = fy.fold_root_column(scores[:, rows]), np.pad(HEADS, ((0, 0), (1, 0)))[:, rows]
    labels = fy.convert_heads_from_conllu(heads, root_row)
    assert_allclose(fy.fy_loss(theta, labels, tree, fy.Gibbs()), losses, atol=1e-12)
    actual = fy.unfold_root_column(fy.predict(theta, tree, fy.Gibbs()), root_row)
    assert_allclose(actual, marginals[:, rows], atol=1e-12)
    assert_array_equal(fy.unfold_root_column(tree(theta)).argmax(-1), best_heads.clip(0))
    labels = [solution.structures[0] for solution in fy.frank_wolfe(1e4 * theta, tree)]
    expected = np.pad(best_heads, ((0, 0), (1, 0)))[:, rows]
    assert_array_equal(fy.convert_heads_to_conllu(labels, root_row), expected)


@pytest.mark.parametrize("transform", ["eager", "jit", "vmap"])
def test_frameworks_match_enumeration(framework, assert_close, transform):
    def compute_loss(scores, heads, lengths):
        theta, labels = fy.fold_root_column(scores), fy.convert_heads_from_conllu(heads)
        return framework.lib.fy_loss(theta, labels, fy.Tree(lengths), fy.Gibbs(), "sum")

    def compute_results(scores, heads, lengths):
        marginals = framework.lib.predict(fy.fold_root_column(scores), fy.Tree(lengths), fy.Gibbs())
        return (
            framework.grad(compute_loss)(scores, heads, lengths),
            fy.unfold_root_column(marginals, root_row=True),
            fy.convert_heads_to_conllu(fy.convert_heads_from_conllu(heads), root_row=True),
        )

    scores, _, marginals, _ = make_example()
    gradient = marginals.copy()
    for index, n in enumerate(LENGTHS):
        gradient[index, np.arange(1, n + 1), HEADS[index, :n]] -= 1
    function = (
        compute_results if transform == "eager" else getattr(framework, transform)(compute_results)
    )
    results = framework(function, scores, HEADS, np.array(LENGTHS))
    assert_close(results[:2], (gradient, marginals))
    assert_array_equal(results[2][:2], [[0, 2, 0, 2, 3], [0, 0, 1, -1, -1]])


def test_best_heads_from_a_tensor_that_requires_gradients():
    torch, fyt = pytest.importorskip("torch"), pytest.importorskip("fysolve.torch")
    scores, _, _, best_heads = make_example()
    theta = fy.fold_root_column(torch.tensor(scores, requires_grad=True))
    heads = fy.convert_heads_to_conllu(fyt.predict_labels(theta, fy.Tree(LENGTHS)))
    assert_array_equal(heads, best_heads)


def test_dtypes_and_empty_sentences(framework):
    arcs = framework.cast(framework.array(np.ones((2, 3))), "bfloat16")
    assert fy.unfold_root_column(fy.fold_root_column(arcs), True).dtype == arcs.dtype
    assert framework(fy.convert_heads_from_conllu, np.uint8([2, 0])).tolist() == [1, 1]
    theta = fy.fold_root_column(framework.array(np.ones((2, 1, 1))))
    assert theta.shape == (2, 0, 0) and fy.unfold_root_column(theta, True).shape == (2, 1, 1)


def test_export_has_dynamic_lengths():
    torch = pytest.importorskip("torch")

    class RoundTrip(torch.nn.Module):
        def forward(self, scores):
            return fy.unfold_root_column(fy.fold_root_column(scores), root_row=True)

    n = torch.export.Dim("n", min=4)
    program = torch.export.export(RoundTrip(), (torch.ones(5, 5),), dynamic_shapes=[(n, n)])
    expected = 1 - torch.eye(7)
    expected[0] = 0
    assert torch.equal(program.module()(torch.ones(7, 7)), expected)


def test_masked_scores_stay_forbidden():
    scores = np.ma.array([[1.0, 0, 2], [3, 4, 0]], mask=[[1, 0, 0], [0, 0, 0]])
    assert_array_equal(fy.fold_root_column(scores), [[-np.inf, 2], [4, 3]])


def test_invalid_input_raises():
    for shape in [(3,), (4, 3), (2, 4), (0, 0)]:
        with pytest.raises(ValueError, match="scores must have shape"):
            fy.fold_root_column(np.zeros(shape))
    with pytest.raises(ValueError, match=r"arcs must have shape .* got \(2, 3\)"):
        fy.unfold_root_column(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="heads must have shape"):
        fy.convert_heads_from_conllu(0)
    with pytest.raises(ValueError, match="label 2"):  # a self-loop is not a root
        fy.fy_loss(np.zeros((2, 2)), fy.convert_heads_from_conllu([1, 1]), fy.Tree())
