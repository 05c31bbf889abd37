"""The defaults of a user's `Polytope` subclass."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fysolve as fy
from fysolve.oracles.base import Polytope

THETA = np.random.default_rng(0).normal(size=(5, 4))
SOLVE_FUNCTIONS = {
    "frank_wolfe": lambda oracle: fy.frank_wolfe(THETA, oracle),
    "predict": lambda oracle: fy.predict(THETA, oracle),
    "predict with Zero": lambda oracle: fy.predict(THETA, oracle, fy.Zero()),
    "fy_loss": lambda oracle: fy.fy_loss(THETA, np.eye(4)[[0, 1, 2, 3, 0]], oracle),
}
ALL_FUNCTIONS = {**SOLVE_FUNCTIONS, "call": lambda oracle: oracle(THETA)}


class Box(Polytope):
    def __init__(self, lower, upper):
        self._set(lower=lower, upper=upper)

    def maximize(self, problem, scores):
        return (np.where(scores > 0, self.upper, self.lower),)


class FunctionPolytope(Polytope):
    def __init__(self, function):
        self._set(function=function)

    def maximize(self, problem, scores):
        return self.function(scores)


def find_argmax_vertices(scores):
    return (np.eye(scores.shape[1])[scores.argmax(axis=1)],)


@pytest.mark.parametrize("name", ALL_FUNCTIONS)
@pytest.mark.parametrize(
    "function, message",
    [
        (lambda s: (s[:, 1:] > 0,), r"must return shape \(\d, 4\), got shape \(\d, 3\)"),
        (lambda s: (s[0] > 0,), r"must return shape \(\d, 4\), got shape \(4,\)"),
        (lambda s: s > 0, "tuple of 1 parts, got ndarray"),
        (lambda s: (s > 0, s > 0), "tuple of 1 parts, got 2 parts"),
        (lambda s: (None,), "real numbers, got None"),
        (lambda s: (np.full(s.shape, np.nan),), "instance 0: .*NaN"),
        (lambda s: (np.full(s.shape, np.inf),), "instance 0: .*infinity"),
    ],
    ids=["length", "no batch axis", "no tuple", "extra part", "None", "NaN", "inf"],
)
def test_invalid_vertices_raise(name, function, message):
    with pytest.raises(fy.OracleError, match=message):
        ALL_FUNCTIONS[name](FunctionPolytope(function))


@pytest.mark.parametrize("name", SOLVE_FUNCTIONS)
def test_minimizing_oracle_raises(name):
    with pytest.raises(fy.OracleError):
        SOLVE_FUNCTIONS[name](FunctionPolytope(lambda scores: find_argmax_vertices(-scores)))


def test_maximize_runs_only_on_calling_thread():
    thread_ids = set()

    def record_thread(scores):
        thread_ids.add(threading.get_ident())
        time.sleep(0.001)  # releases the GIL, so that a worker thread would take a chunk
        return find_argmax_vertices(scores)

    theta, previous_count = np.random.default_rng(0).normal(size=(3000, 30)), fy.get_num_threads()
    fy.set_num_threads(4)
    try:
        mu, vjp = fy.predict_and_vjp(theta, FunctionPolytope(record_thread))
        vjp(theta)
    finally:
        fy.set_num_threads(previous_count)
    assert thread_ids == {threading.get_ident()}
    assert_allclose(mu, fy.sparsemax(theta), atol=1e-9)


def test_vertices_may_be_outside_unit_interval():
    theta, oracle = 4 * THETA, Box(-2.0, 3.0)
    expected, y = theta.clip(-2, 3), np.tile([-2, 3, 2.5, -0.5], (5, 1))
    assert_allclose(fy.predict(theta, oracle), expected, atol=1e-9)
    loss, gradient = fy.fy_loss_and_grad(theta, y, oracle)
    assert_allclose(gradient, expected - y, atol=1e-9)
    assert_allclose(loss, ((theta - y) ** 2 - (theta - expected) ** 2).sum(axis=1) / 2)


def test_entropy_with_negative_vertices_raises():
    with pytest.raises(ValueError, match="negative"):
        fy.predict(THETA, Box(-2.0, 3.0), fy.Shannon())


def test_warm_start_requires_equal_arguments():
    previous = fy.frank_wolfe(THETA, Box(-2.0, 3.0))
    resumed = fy.frank_wolfe(THETA, Box(-2.0, 3.0), warm_start=previous)
    assert_allclose(resumed.mu, THETA.clip(-2, 3), atol=1e-9)
    assert resumed.n_iter.sum() < previous.n_iter.sum()
    with pytest.raises(ValueError, match="warm_start .* same arguments"):
        fy.frank_wolfe(THETA, Box(-0.1, 0.1), warm_start=previous)
