"""The named losses against their textbook formulas, margins, and invalid targets."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import log_softmax

import fysolve as fy

RNG = np.random.default_rng(0)
THETA, LABELS = 2 * RNG.normal(size=(30, 6)), RNG.integers(6, size=30)
ONE_HOT = np.eye(6)[LABELS]
TARGET_SCORES = THETA[np.arange(30), LABELS]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_unbounded_cube_gives_squared_loss():
    y = RNG.normal(size=THETA.shape)
    assert_close(fy.fy_loss(THETA, y, fy.Cube(-np.inf, np.inf)), ((THETA - y) ** 2).sum(axis=1) / 2)


def test_zero_regularizer_gives_perceptron_and_hinge_losses():
    assert_close(
        fy.fy_loss(THETA, LABELS, fy.Simplex(), fy.Zero()), THETA.max(axis=1) - TARGET_SCORES
    )
    hinge = fy.fy_loss(THETA, LABELS, fy.Simplex(), fy.Zero(), cost="hamming")
    assert_close(hinge, (THETA + 1 - ONE_HOT).max(axis=1) - TARGET_SCORES)


@pytest.mark.parametrize("omega", [fy.Shannon(), fy.Gibbs(), fy.Tsallis(1)])
def test_logistic_is_cross_entropy_on_labels_and_kl_on_proportions(omega):
    log_probabilities, y = log_softmax(THETA, axis=1), RNG.dirichlet(np.ones(6), 30)
    assert_close(
        fy.fy_loss(THETA, LABELS, fy.Simplex(), omega), -(ONE_HOT * log_probabilities).sum(axis=1)
    )
    assert_close(
        fy.fy_loss(THETA, y, fy.Simplex(), omega), (y * (np.log(y) - log_probabilities)).sum(axis=1)
    )


def test_binary_entropy_gives_one_vs_all_logistic_loss():
    expected = np.logaddexp(0, -(2 * ONE_HOT - 1) * THETA).sum(axis=1)
    assert_close(fy.fy_loss(THETA, ONE_HOT, fy.Cube(), fy.BinaryEntropy()), expected)


def test_binary_sparsemax_is_modified_huber():
    t = np.linspace(-3, 3, 25)
    expected = np.where(t >= 1, 0, np.where(t <= -1, -t, (t - 1) ** 2 / 4))
    assert_close(
        fy.fy_loss(np.stack([t, 0 * t], axis=1), np.zeros(25, int), fy.Simplex()), expected
    )


@pytest.mark.parametrize(
    "omega, margin",
    [
        (fy.SquaredL2(2), 2),
        (fy.Tsallis(1.5, gamma=3), 6),
        (fy.Tsallis(5), 0.25),
        (fy.Norm(2, gamma=0.5), 0.5),
        (fy.Zero(), 0),
    ],
)
def test_loss_is_exactly_zero_at_margin(omega, margin):
    assert omega.margin == margin
    assert fy.fy_loss([margin, 0, -1], 0, fy.Simplex(), omega) == 0
    assert fy.fy_loss([margin - 0.01, 0, -1], 0, fy.Simplex(), omega) > 0


@pytest.mark.parametrize("omega", [fy.Shannon(), fy.Gibbs()])
def test_loss_is_positive_under_infinite_margin(omega):
    assert omega.margin == np.inf
    assert fy.fy_loss([300, 0], 0, fy.Simplex(), omega) > 0


@pytest.mark.parametrize(
    "y, message",
    [
        ([0, 3], "instance 1.*outside 0 to 2"),
        ([0, -1], "instance 1.*outside"),
        ([0.5, 1], "whole"),
        ([0, 1, 2], "shape"),
        ([[1, 0, 0], [0.5, 0.4, 0]], "instance 1.*sum to 1"),
        ([[1.5, -0.5, 0], [1, 0, 0]], "instance 0.*outside"),
        ([[1, 0, 0], [np.nan, 1, 0]], "instance 1.*NaN"),
    ],
)
def test_invalid_target_raises(y, message):
    with pytest.raises(ValueError, match=message):
        fy.fy_loss(np.zeros((2, 3)), y, fy.Simplex())


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_low_precision_target_is_accepted(dtype):
    for oracle, theta in ((fy.Simplex(), THETA), (fy.Birkhoff(), THETA.reshape(5, 6, 6))):
        y = fy.predict(theta, oracle).astype(dtype)
        assert (fy.fy_loss(theta, y, oracle) < 30 * np.finfo(dtype).eps).all()


def test_negative_loss_raises():
    with pytest.raises(ValueError, match="outside the polytope, or the oracle is not exact"):
        fy.fy_loss([5.0, 5.0], [1.0, 1.0], lambda s: np.eye(2)[s.argmax()])


def test_invalid_cost_raises():
    with pytest.raises(ValueError, match="hamming"):
        fy.fy_loss(THETA, LABELS, fy.Simplex(), cost="zero-one")
    with pytest.raises(ValueError, match="0 and 1"):
        fy.fy_loss([1, 2], [1, 2], fy.Permutahedron(), cost="hamming")


def test_target_and_cost_are_validated_for_user_oracle():
    with pytest.raises(ValueError, match="target is outside the domain"):
        fy.fy_loss([0.0, 0.0], [2.0, 0.0], lambda s: s > 0, fy.BinaryEntropy())
    with pytest.raises(ValueError, match="0 and 1"):
        fy.fy_loss([1, 2, 3], [1, 2, 3], lambda s: s.argsort().argsort() + 1, cost="hamming")
    rounded = fy.fy_loss([0.0, 0.0], [1.0, -1e-17], lambda s: s > 0, fy.BinaryEntropy())
    assert rounded == pytest.approx(np.log(4))


def test_negative_rounding_error_in_target_is_clipped():
    for omega in (fy.SquaredL2(), fy.Shannon()):
        rounded = fy.fy_loss([1, 2, 3], [0.9, 0.1, 1 - 0.9 - 0.1], fy.Simplex(), omega)
        assert rounded == fy.fy_loss([1, 2, 3], [0.9, 0.1, 0], fy.Simplex(), omega)


def test_float32_prediction_is_valid_target_under_frank_wolfe_fallback():
    theta, omega = RNG.normal(size=(40, 6, 6)).astype(np.float32), fy.Tsallis(5)
    mu = fy.predict(theta, fy.Birkhoff(), omega)
    assert (fy.fy_loss(theta, mu, fy.Birkhoff(), omega) < 1e-5).all()


def test_missing_target_and_undeclared_padding_raise():
    with pytest.raises(TypeError, match="target"):
        fy.fy_loss([1, 2], None, fy.Cube())
    with pytest.raises(ValueError, match="label -100 .*lengths"):
        fy.fy_loss((np.zeros((2, 3)), np.zeros((3, 3))), [0, -100], fy.Chain())


@pytest.mark.parametrize("omega", [fy.Gibbs(), fy.Zero()])
def test_chain_loss_allocates_no_transition_counts(omega):
    theta, tags = (RNG.random((64, 5, 200)), RNG.random((200, 200))), np.zeros((64, 5), int)
    tracemalloc.start()
    losses = fy.fy_loss(theta, tags, fy.Chain(), omega)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < theta[0].nbytes
    np.testing.assert_array_equal(losses, fy.fy_loss_and_grad(theta, tags, fy.Chain(), omega)[0])
