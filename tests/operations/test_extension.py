"""A user's `Loss` and `Polytope` subclasses work in each framework without adapter code."""

import numpy as np
import pytest

import fysolve as fy
from fysolve.arrays import broadcast_to_batch
from fysolve.losses import base
from fysolve.oracles.labelled import Labelled
from fysolve.problem.signature import Signature
from fysolve.solvers.registry import select_solver


class ShiftedLoss(base.Loss):
    """‖μ‖²/2 + ⟨θ − μ, μ⟩ − `weight` ⟨θ, y⟩, where μ is the projection of θ."""

    omega = fy.SquaredL2()

    def __init__(self, weight):
        self._set(weight=weight)

    def compute_value(self, problem, y):
        return self.compute_value_and_gradient(problem, y)[0]

    def compute_value_and_gradient(self, problem, y):
        (target,) = problem.to_dense(base.resolve_target(problem, y))
        (mu,) = select_solver(problem, self.omega).predict(problem, self.omega).mu
        gradient = (mu - self.weight * target,)
        return problem.compute_inner_product(gradient) - (mu**2).sum(-1) / 2, gradient


class PrefixClasses(Labelled):
    """One of the first `counts` classes, which also selects an entry of a linear part."""

    signature = Signature((("class",), ("class",)), "one_hot", {"counts": 0})

    def __init__(self, counts):
        self._set(counts=np.asarray(counts))

    def prepare(self, theta):
        problem = super().prepare(theta)
        problem.args = (broadcast_to_batch(self.counts, problem.batch_shape, (), "counts"),)
        return problem

    def maximize(self, problem, scores):
        is_allowed = np.arange(scores.shape[1]) < problem.args[0][:, None]
        totals = np.where(is_allowed, scores + problem.linear[0].expand(), -np.inf)
        return self.encode_labels(problem, totals.argmax(axis=1)[:, None])

    def encode_labels(self, problem, labels):
        return super().encode_labels(problem, labels) * 2


def select_transform(framework, name):
    if name != "jit":
        return {"eager": lambda function: function, "vmap": framework.vmap}[name]
    return lambda function: framework.jit(function, allow_graph_breaks=True)


@pytest.mark.parametrize("transform", ["eager", "vmap", "jit"])
def test_custom_loss(framework, rng, assert_close, transform):
    theta, labels = rng.normal(size=(3, 4)), np.array([0, 3, 1])
    mu, target = fy.sparsemax(theta), 2 * np.eye(4)[labels]
    expected = (theta * (mu - target) - mu**2 / 2).sum(-1), mu - target
    assert_close(
        base.evaluate_loss_and_gradient(ShiftedLoss(2), theta, labels, fy.Simplex()), expected
    )

    evaluate_loss, loss = framework.lib._structures.evaluate_loss, ShiftedLoss(2)
    layer = select_transform(framework, transform)(
        lambda x, y: evaluate_loss(fy.Simplex(), loss, x, y, "none")
    )
    assert_close(framework(layer, theta, labels), expected[0])
    assert_close(framework.differentiate_sum(layer, theta, labels), expected[1])


def test_custom_loss_hessian(framework, rng, assert_close):
    theta, v = rng.normal(size=(2, 4)) / 4
    evaluate_loss = framework.lib._structures.evaluate_loss
    gradient = framework.grad(lambda x: evaluate_loss(fy.Simplex(), ShiftedLoss(2), x, 1, "sum"))
    assert_close(framework.jvp(gradient, theta, v), fy.maps.entmax_vjp(fy.sparsemax(theta), v, 2))


@pytest.mark.parametrize("transform", ["eager", "vmap", "jit"])
def test_custom_polytope_with_traced_arguments(framework, rng, assert_close, transform):
    (x, bonus), counts, labels = rng.normal(size=(2, 3, 4)), np.array([2, 4, 3]), np.arange(3)
    mu = fy.sparsemax(np.where(np.arange(4) < counts[:, None], x + bonus, -np.inf))
    target = np.eye(4)[labels]

    def predict(x, bonus, counts):
        return framework.lib.predict((x, bonus), PrefixClasses(counts))

    def compute_loss(bonus, x, y, counts):
        return framework.lib.fy_loss((x, bonus), y, PrefixClasses(counts), reduction="none")

    predict, compute_loss = map(select_transform(framework, transform), (predict, compute_loss))
    assert_close(framework(predict, x, bonus, counts), (mu, mu), 1e-7)
    losses = ((x + bonus) * (mu - target) - mu**2 / 2).sum(-1) + 0.5
    assert_close(framework(compute_loss, bonus, x, labels, counts), losses, 1e-7)
    assert_close(
        framework.differentiate_sum(compute_loss, bonus, x, labels, counts), mu - target, 1e-7
    )


def test_custom_polytope_with_constant_arguments_under_vmap(framework, rng, assert_close):
    (x, bonus), counts = rng.normal(size=(2, 2, 3, 4)), np.array([2, 4, 3])
    mu = fy.sparsemax(np.where(np.arange(4) < counts[:, None], x + bonus, -np.inf))
    layer = framework.vmap(lambda *theta: framework.lib.predict(theta, PrefixClasses(counts)))
    assert_close(framework(layer, x, bonus), (mu, mu), 1e-7)


def test_list_of_traced_lengths_is_one_argument(framework, rng, assert_close):
    x, lengths = rng.normal(size=(3, 2, 4, 4)), np.array([[2, 4], [3, 1], [4, 4]])
    layer = framework.vmap(lambda x, n: framework.lib.predict(x, fy.Tree([n[0], n[1]])))
    assert_close(framework(layer, x, lengths), fy.predict(x, fy.Tree(lengths)), 1e-7)
