"""A polytope defined outside the package, against brute force in each interface."""

import itertools
import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import fysolve as fy
from fysolve.testing import check_oracle
from tests.extension.monotone_labels import MonotoneLabels

POSITION_COUNT, LABEL_COUNT = 4, 3
RNG = np.random.default_rng(0)
UNARY = RNG.normal(size=(3, POSITION_COUNT, LABEL_COUNT))
USAGE = RNG.normal(size=LABEL_COUNT)
COTANGENT = RNG.normal(size=UNARY.shape)
THETA = UNARY, USAGE
LENGTHS = np.array([4, 2, 3])
LABELS = np.array([[0, 0, 1, 2], [1, 2, -1, -1], [0, 2, 2, -1]])
ORACLE = MonotoneLabels(LENGTHS)


def encode_sequences(sequences):
    """Return the one-hot rows and the usage indicators of padded label sequences."""
    one_hot = np.asarray(sequences)[..., None] == np.arange(LABEL_COUNT)
    return 1.0 * one_hot, 1.0 * one_hot.any(axis=-2)


def enumerate_sequences(length):
    sequences = itertools.combinations_with_replacement(range(LABEL_COUNT), length)
    return np.array([[*labels] + [-1] * (POSITION_COUNT - length) for labels in sequences])


def solve_instance(unary, usage, length):
    """Return the `SquaredL2` prediction, by a quadratic program in the weights of all vertices."""
    one_hot, used = encode_sequences(enumerate_sequences(length))
    vertices = one_hot.reshape(len(one_hot), -1)
    values = vertices @ unary.ravel() + used @ usage
    result = minimize(
        lambda w: w @ vertices @ (w @ vertices) / 2 - w @ values,
        np.full(len(values), 1 / len(values)),
        jac=lambda w: vertices @ (w @ vertices) - values,
        bounds=[(0, 1)] * len(values),
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like},
        method="SLSQP",
        tol=1e-15,
    )
    return np.tensordot(result.x, one_hot, 1), result.x @ used, -result.fun


def solve_batch(unary, usage, lengths=LENGTHS):
    """Return the prediction's two parts and the conjugate Ω*(θ), for each instance."""
    results = [solve_instance(scores, usage, n) for scores, n in zip(unary, lengths)]
    return [np.array(part) for part in zip(*results)]


def compute_expected_loss(unary, usage, cost=None, labels=LABELS):
    """Return the losses, and their gradients in the two parts."""
    one_hot, used = encode_sequences(labels)
    augmented = unary + (cost == "hamming") * (1 - one_hot)
    mu, mu_usage, conjugates = solve_batch(augmented, usage, (labels >= 0).sum(axis=1))
    losses = conjugates + (one_hot * (one_hot / 2 - unary)).sum(axis=(1, 2)) - used @ usage
    return losses, mu - one_hot, mu_usage - used


def compute_expected_vjp(step=1e-3):
    """Return central differences, which are exact on a face as the prediction is affine there."""
    upper, lower = (solve_batch(UNARY + sign * step * COTANGENT, USAGE) for sign in (1, -1))
    return [(a - b) / (2 * step) for a, b in zip(upper[:2], lower[:2])]


def test_oracle_is_exact():
    vertices = encode_sequences(enumerate_sequences(POSITION_COUNT))
    check_oracle(MonotoneLabels(), (UNARY[0], USAGE), vertices, trials=40)


def test_numpy_prediction_and_vjp():
    mu, vjp = fy.predict_and_vjp(THETA, ORACLE)
    for actual, expected in zip(mu, solve_batch(*THETA)):
        assert_allclose(actual, expected, atol=1e-6)
    for actual, expected in zip(vjp((COTANGENT, None)), compute_expected_vjp(), strict=True):
        assert_allclose(actual, expected, atol=1e-4)


def test_structures_are_the_labels_of_the_active_vertices():
    solution = fy.frank_wolfe(THETA, ORACLE)[2]
    assert len(solution.weights) > 1
    mixture = np.tensordot(solution.weights, encode_sequences(solution.structures)[0], 1)
    assert_allclose(mixture, solve_batch(*THETA)[0][2], atol=1e-6)


@pytest.mark.parametrize("cost", [None, "hamming"])
@pytest.mark.parametrize("y", [LABELS, encode_sequences(LABELS)], ids=["labels", "point"])
def test_numpy_loss_and_gradient(y, cost):
    losses, gradient = fy.fy_loss_and_grad(THETA, y, ORACLE, cost=cost)
    for actual, expected in zip((losses, *gradient), compute_expected_loss(*THETA, cost)):
        assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("cost", [None, "hamming"])
def test_perceptron_and_hinge_losses(cost):
    expected = []
    for unary, labels, length in zip(UNARY, LABELS, LENGTHS):
        sequences = np.vstack([labels, enumerate_sequences(length)])
        one_hot, used = encode_sequences(sequences)
        values = (one_hot * unary).sum(axis=(1, 2)) + used @ USAGE
        margins = (cost == "hamming") * (sequences != labels).sum(axis=1)
        expected.append((values + margins).max() - values[0])
    assert_allclose(fy.fy_loss(THETA, LABELS, ORACLE, fy.Zero(), cost), expected, atol=1e-12)


def test_invalid_targets_raise():
    reversed_labels = np.where(LABELS < 0, -1, 2 - LABELS)
    with pytest.raises(ValueError, match="instance 0.*non-decreasing"):
        fy.fy_loss(THETA, reversed_labels, ORACLE)
    with pytest.raises(ValueError, match="instance 0.*outside"):
        fy.fy_loss(THETA, encode_sequences(reversed_labels), ORACLE)


def test_mismatched_axis_sizes_raise():
    with pytest.raises(ValueError, match="'label'"):
        fy.predict((UNARY, USAGE[:2]), ORACLE)


@pytest.mark.parametrize("cost", [None, "hamming"])
def test_torch(cost):
    import torch

    import fysolve.torch as fyt

    theta = tuple(torch.tensor(part, requires_grad=True) for part in THETA)
    oracle = MonotoneLabels(torch.tensor(LENGTHS))
    losses = fyt.fy_loss(theta, torch.tensor(LABELS), oracle, cost=cost, reduction="none")
    assert_loss_matches(losses.detach(), torch.autograd.grad(losses.sum(), theta), cost)
    mu = fyt.predict(theta, oracle)[0]
    assert_prediction_matches(mu.detach(), torch.autograd.grad(mu, theta, torch.tensor(COTANGENT)))


@pytest.mark.parametrize("cost", [None, "hamming"])
def test_jax(cost):
    import jax

    import fysolve.jax as fyj

    @jax.jit
    def evaluate(theta, labels, lengths):
        oracle = MonotoneLabels(lengths)
        compute_losses = partial(fyj.fy_loss, y=labels, oracle=oracle, cost=cost, reduction="none")
        losses, loss_vjp = jax.vjp(compute_losses, theta)
        mu, vjp = jax.vjp(lambda t: fyj.predict(t, oracle)[0], theta)
        return losses, *loss_vjp(np.ones(len(LENGTHS))), mu, *vjp(COTANGENT)

    with jax.enable_x64():
        results = evaluate(THETA, LABELS, LENGTHS)
    assert_loss_matches(*results[:2], cost)
    assert_prediction_matches(*results[2:])


def test_torch_vmap_over_lengths():
    import torch

    import fysolve.torch as fyt

    def predict_instance(unary, length):
        return fyt.predict((unary, torch.tensor(USAGE)), MonotoneLabels(length))[0]

    mu = torch.vmap(predict_instance)(torch.tensor(UNARY), torch.tensor(LENGTHS))
    assert_allclose(mu, solve_batch(*THETA)[0], atol=1e-6)


def test_jax_vmap_over_lengths():
    import jax

    import fysolve.jax as fyj

    def predict_instance(unary, length):
        return fyj.predict((unary, USAGE), MonotoneLabels(length))[0]

    assert_allclose(jax.vmap(predict_instance)(UNARY, LENGTHS), solve_batch(*THETA)[0], atol=1e-5)


def assert_loss_matches(losses, gradient, cost):
    expected_losses, unary_gradient, usage_gradient = compute_expected_loss(*THETA, cost)
    assert_allclose(losses, expected_losses, atol=1e-6)
    assert_allclose(gradient[0], unary_gradient, atol=1e-6)
    assert_allclose(gradient[1], usage_gradient.sum(axis=0), atol=1e-6)


def assert_prediction_matches(mu, vjp):
    assert_allclose(mu, solve_batch(*THETA)[0], atol=1e-6)
    unary_vjp, usage_vjp = compute_expected_vjp()
    assert_allclose(vjp[0], unary_vjp, atol=1e-4)
    assert_allclose(vjp[1], usage_vjp.sum(axis=0), atol=1e-4)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_structured_estimator(is_ragged):
    from fysolve.sklearn import FYStructuredEstimator

    features = COTANGENT[:, :, :2]
    X, y, oracle = features, LABELS, ORACLE
    if is_ragged:
        X, y = ([row[:n] for row, n in zip(values, LENGTHS)] for values in (X, y))
        oracle = MonotoneLabels()
    model = pickle.loads(pickle.dumps(FYStructuredEstimator(oracle, tol=1e-7).fit(X, y)))

    # The gradient of the training objective is 0.
    unary, (usage,) = features @ model.coef_.T + model.intercept_, model.shared_
    _, unary_gradient, usage_gradient = compute_expected_loss(unary, usage)
    assert_allclose(np.einsum("bpl,bpf->lf", unary_gradient, features), -model.coef_, atol=1e-4)
    assert_allclose(usage_gradient.sum(axis=0), -usage, atol=1e-4)

    # A prediction has the least expected Hamming distance.
    correct_count = 0
    for predicted, mu, labels, n in zip(model.predict(X), solve_batch(unary, usage)[0], y, LENGTHS):
        sequences = enumerate_sequences(n)
        expected = sequences[(encode_sequences(sequences)[0] * mu).sum(axis=(1, 2)).argmax()]
        assert_array_equal(predicted, expected[:n] if is_ragged else expected)
        correct_count += (expected[:n] == labels[:n]).sum()
    assert model.score(X, y) == pytest.approx(correct_count / LENGTHS.sum())
