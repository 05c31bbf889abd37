import itertools
import pickle

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp, softmax, xlogy

import fysolve as fy
from fysolve.testing import check_oracle, check_regularizer
from tests.polytope_cases import POLYTOPES

WEIGHTS = np.array([3, 4, 5, 2, 6, 4, 3])


def select_argmax(scores):
    return np.eye(len(scores))[scores.argmax()]


def solve_assignment(scores, maximize=True):
    vertex = np.zeros_like(scores)
    vertex[linear_sum_assignment(scores, maximize)] = 1
    return vertex


def assign_greedily(scores):
    vertex = np.zeros_like(scores)
    for _ in scores:
        i, j = np.unravel_index(scores.argmax(), scores.shape)
        vertex[i, j], scores[i], scores[:, j] = 1, -np.inf, -np.inf
    return vertex


def pack_greedily(scores):
    vertex = np.zeros(7)
    for i in np.argsort(-scores / WEIGHTS):
        vertex[i] = scores[i] > 0 and vertex @ WEIGHTS + WEIGHTS[i] <= 11
    return vertex


def select_cheapest_cover(scores):
    """Select one item, which is optimal only if no score is positive."""
    return select_argmax(scores) if (scores <= 0).all() else np.eye(len(scores))[0]


def select_from_negative(scores):
    assert (scores < 0).all()
    return select_argmax(scores)


def break_ties_randomly(scores, rng=np.random.default_rng(0)):  # noqa: B008
    return np.eye(len(scores))[rng.choice(np.flatnonzero(scores == scores.max()))]


FAULTY_ORACLES = {
    "minimizes": (lambda s: solve_assignment(s, False), (4, 4), "minimizes"),
    "minimizes costs": (lambda s: select_argmax(-s), -np.ones(4), "minimizes"),
    "greedy": (assign_greedily, (20, 20), "not exact"),
    "greedy knapsack": (pack_greedily, 7, "not exact"),
    "float32": (lambda s: select_argmax(s.astype(np.float32)), 6, "not exact"),
    "rounds": (lambda s: solve_assignment(np.round(s, 6)), (5, 5), "not exact"),
    "selects all tied classes": (lambda s: s == s.max(), 5, "not exact"),
    "argsort instead of ranks": (np.argsort, 5, "not exact"),
    "softmax": (softmax, 5, "not exact"),
    "positive scores": (select_cheapest_cover, 4, "not exact.*not positive"),
    "random ties": (break_ties_randomly, 5, "not repeatable"),
    "returns an index": (np.argmax, 5, "shape"),
    "returns None": (lambda s: None, 5, "None"),
    "NaN at 0": (lambda s: np.where(s == 0, np.nan, s > 0), 5, "NaN"),
    "reduces over the batch": (fy.Oracle(lambda s: s >= s.max(), 1, vectorized=True), 5, "batch"),
    "ignores a part": (lambda s: (select_argmax(s[0]),) * 2, ((3,), (3,)), "not exact"),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FAULTY_ORACLES)
def test_faulty_oracle_is_detected(name, seed):
    oracle, example, cause = FAULTY_ORACLES[name]
    with pytest.raises(fy.OracleError, match=f"(?s){cause}.*Failing input"):
        check_oracle(oracle, example, seed=seed)


def test_reported_input_reproduces_the_failure():
    with pytest.raises(AssertionError) as exception_info:
        check_oracle(assign_greedily, (4, 4))
    scores = pickle.loads(pickle.dumps(exception_info.value)).input
    assert (scores * assign_greedily(scores.copy())).sum() < (
        scores * solve_assignment(scores)
    ).sum()


def test_known_vertices_reveal_a_missing_vertex():
    def select_except_last(scores):
        return np.append(select_argmax(scores[:-1]), 0)

    check_oracle(select_except_last, 4)
    check_oracle(select_except_last, [1, 2, 3, -np.inf], vertices=np.eye(4))
    with pytest.raises(fy.OracleError, match="not exact"):
        check_oracle(select_except_last, 4, vertices=np.eye(4))


def test_user_exception_gets_a_note_with_the_input():
    with pytest.raises(ZeroDivisionError) as exception_info:
        check_oracle(lambda s: 1 / 0, [1.5, 2.5])
    assert "[1.5, 2.5]" in exception_info.value.__notes__[0]


@pytest.mark.parametrize(
    "oracle, example",
    [
        (select_argmax, 1),
        (select_argmax, [np.finfo(float).min] * 3 + [1.0]),
        (solve_assignment, (12, 12)),
        (solve_assignment, [[0, -np.inf], [1, 1]]),
        (select_cheapest_cover, [-1, -2, 0]),
        (select_from_negative, 4),
        (lambda s: (select_argmax(s[0]), s[1] > 0), ((3,), (2, 2))),
        (fy.Oracle(lambda s, n: np.eye(4)[s[:n].argmax()], 1, args=([2, 4],)), (2, 4)),
        (fy.Chain(lengths=[3, 0, 1]), ((3, 4, 2), (2, 2))),
        (fy.Hull(list(itertools.permutations([0.1, 0.2, 0.7, -1e3]))), 4),
    ],
)
def test_correct_oracles_pass(oracle, example):
    check_oracle(oracle, example)


@pytest.mark.parametrize("name", POLYTOPES)
def test_built_in_oracles_pass(name):
    rng = np.random.default_rng(0)
    case = POLYTOPES[name](rng)
    check_oracle(case.oracle, case.draw_scores(rng), trials=40)


def compute_negentropy(mu):
    return xlogy(mu, mu).sum()


def compute_negentropy_gradient(mu):
    return np.log(mu) + 1


@pytest.mark.parametrize(
    "functions, cause",
    [
        ((compute_negentropy, np.log), "not the gradient"),
        (
            (compute_negentropy, lambda mu: 1.001 * compute_negentropy_gradient(mu)),
            "not the gradient",
        ),
        (
            (lambda mu: -compute_negentropy(mu), lambda mu: -compute_negentropy_gradient(mu)),
            "not convex",
        ),
        ((lambda mu: mu @ np.log(mu), compute_negentropy_gradient), "NaN.*xlogy"),
        ((lambda mu: xlogy(mu, mu), compute_negentropy_gradient), "shape"),
        ((compute_negentropy, compute_negentropy_gradient, lambda mu: 2 / mu), "hess is not"),
        ((logsumexp, softmax, lambda mu: softmax(mu) * (1 - softmax(mu))), "not a sum over"),
        ((logsumexp, softmax, lambda mu: np.diag(softmax(mu))), "hess is not"),
    ],
)
def test_faulty_regularizer_is_detected(functions, cause):
    with pytest.raises(fy.RegularizerError, match=f"(?s){cause}.*Failing input") as exception_info:
        check_regularizer(fy.Regularizer(*functions))
    assert exception_info.value.input.shape == (5,)


def test_example_sets_the_sampling_range():
    cubic = fy.Regularizer(lambda mu: (mu**3).sum(), lambda mu: 3 * mu**2)
    check_regularizer(cubic, [0.0, 4.0])
    with pytest.raises(fy.RegularizerError, match="not convex"):
        check_regularizer(cubic, [-1.0, 1.0])


@pytest.mark.parametrize("shape", [1, 7, (10, 30)])
@pytest.mark.parametrize(
    "omega",
    [
        fy.Zero(),
        fy.Gibbs(),
        fy.SquaredL2(1e-6),
        fy.Shannon(1e6),
        *map(fy.Tsallis, [1 + 1e-9, 1.5, 50, np.inf]),
        fy.BinaryEntropy(),
        *map(fy.Norm, [1.1, 2, 30]),
        fy.Regularizer(compute_negentropy, compute_negentropy_gradient, lambda mu: 1 / mu),
        fy.Regularizer(lambda mu: logsumexp(mu) + 1e3, softmax),
        fy.Regularizer(lambda mu: (np.cosh(mu) - 1).sum(), np.sinh, np.cosh),
        fy.Regularizer(
            lambda mu: ((mu - 0.1).clip(0) ** 2).sum(), lambda mu: 2 * (mu - 0.1).clip(0)
        ),
    ],
    ids=repr,
)
def test_correct_regularizers_pass(omega, shape):
    check_regularizer(omega, shape)
