"""The accelerator path of the maps and their loss, run on the CPU against the kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fysolve as fy
from fysolve._operations.base import Vectorized
from fysolve._operations.entmax import Entmax, EntmaxLoss, EntmaxVjp

jax = pytest.importorskip("jax")
fyj = pytest.importorskip("fysolve.jax")
primitive = pytest.importorskip("fysolve.jax._primitive")
jnp = jax.numpy

INF, NAN = np.inf, np.nan
ALPHAS = [1, 1 + 1e-6, 1.05, 1.3, 1.5, 1.9, 2, 2.1, 3, 10, 50, 1e9, INF]


@pytest.fixture(autouse=True)
def configure_jax():
    jax.config.update("jax_disable_most_optimizations", True)  # compilation dominates the run time
    with jax.enable_x64(True):
        yield


def run_natively(operation, *operands):
    return tuple(map(np.asarray, primitive._run_natively(operation, *operands)))


def make_scores(length, dtype):
    """Return rows that are ill-conditioned, masked, offset or invalid."""
    rng, ramp, info = np.random.default_rng(0), np.arange(length), np.finfo(dtype)
    normal = rng.normal(size=length)
    rows = [
        *(scale * normal for scale in (3, 1, 0.1, 1e-3, 0, 1e8)),
        np.round(normal),
        -(0.5 ** np.minimum(ramp, 100)),
        -1 + 0.9**ramp,
        *(np.where(ramp == 0, 0, -gap) for gap in (0.4999, 0.9, 0.9996, 1.999)),
        *(np.where(ramp % 3, mask, normal / 99) for mask in (-INF, info.min, -1e9)),
        rng.random(length) + 1e6,
        np.where(ramp % 2, info.min, info.max),
        np.full(length, info.min),
        np.full(length, -INF),
        *(np.where(ramp == length - 1, value, normal) for value in (NAN, INF)),
    ]
    return np.array(rows, dtype)


def assert_matches_kernel(p, x, alpha):
    expected = fy.entmax(x.astype(np.float64), alpha)
    assert p.dtype == x.dtype
    assert_allclose(p, expected, rtol=0, atol=50 * np.finfo(x.dtype).eps)
    assert not p[(x <= -1e9) & (expected == 0)].any()


@pytest.mark.parametrize("length, dtype", [(1, np.float32), (7, np.float64), (1000, np.float32)])
def test_array_alpha_matches_kernel(length, dtype):
    x = make_scores(length, dtype)
    for alpha in [*ALPHAS, np.resize(ALPHAS, (len(x), 1))]:
        alpha = np.full((len(x), 1), alpha, dtype)
        assert_matches_kernel(*run_natively(Entmax(None, -1), x, alpha), x, alpha)


@pytest.mark.parametrize("alpha", [1.0, 1 + 1e-9, 1.5, 2.0, 3.0, INF])
def test_constant_alpha_matches_kernel(alpha):
    x = make_scores(3000, np.float32)
    assert_matches_kernel(run_natively(Entmax(alpha, -2), x.T)[0].T, x, alpha)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_jacobian_matches_kernel(rng, dtype):
    x = make_scores(7, dtype)
    for alpha in ALPHAS[:-3] + [INF]:
        alpha = np.array(alpha, dtype)
        p = fy.entmax(x, alpha)
        g = np.where(p == 0, NAN, rng.normal(size=x.shape)).astype(dtype)
        expected = fy.maps.entmax_vjp(p, g, alpha)
        scale = np.maximum(np.abs(expected).max(axis=1, keepdims=True), 1)
        (actual,) = run_natively(EntmaxVjp(None, -1), g, p, alpha)
        assert_allclose(actual / scale, expected / scale, 0, 200 * np.finfo(dtype).eps)


def test_jacobian_with_tied_overflowing_weights():
    p = np.full(1000, 1e-3, np.float32)
    assert_array_equal(run_natively(EntmaxVjp(200.0, -1), np.full_like(p, 3), p)[0], 0)


@pytest.mark.parametrize(
    "kind, dtype",
    [("labels", "f4"), ("weighted labels", "f8"), ("smoothed", "f8"), ("proportions", "f4")],
)
def test_loss_matches_kernel(rng, kind, dtype):
    x = make_scores(7, dtype)
    target, weight = rng.integers(0, 7, len(x)), np.arange(7, dtype=dtype)
    target[[1, 2, 3, -1]], target[6:13] = [7, -1, -100, -100], 0
    if kind == "proportions":
        target = rng.dirichlet(np.ones(7), len(x)).astype(dtype)
        target[0], target[1, 0], target[2], target[3] = 1.005 * target[0], NAN, 0.2, np.eye(7)[2]
        target[4, :2] += [1, -1]
    operation = EntmaxLoss(None, -100, 0.1 if kind == "smoothed" else 0.0)
    tolerance = 200 * np.finfo(dtype).eps
    for alpha in [*ALPHAS, 0.5]:
        operands = x, target, np.array(alpha, dtype), *([] if kind == "labels" else [weight])
        expected = Vectorized(operation, 0, errors_as_nan=True).compute(*operands)
        for pair in zip(run_natively(operation, *operands), expected, strict=True):
            assert_allclose(*pair, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    "x, alpha, expected",
    [
        ([3.999, 0, -INF], 1.25, 7.812499999919e-19),
        ([40, 0, -INF], 1, 4.248354255292e-18),
        ([0, -0.1, -INF], 10, 6.364909152845e-05),
        ([0.5, 1, -INF], 1.5, 0.6843713789181),
        ([1e12 + 1, 1e12 + 0.5, 1e12 + 0.25], 1.5, 0.2324027189194),
    ],
)
def test_relative_accuracy_of_losses(x, alpha, expected):
    operands = np.array(x, float), np.array(0), np.float64(alpha)
    assert_allclose(run_natively(EntmaxLoss(None, -100, 0.0), *operands)[0], expected, rtol=1e-9)


def compute_objective(x, alpha, labels):
    p = fyj.entmax(x, alpha, 0, mask=x > -1) + fyj.sparsemax(x)
    return fyj.entmax_loss(p, labels, weight=jnp.arange(3.0), label_smoothing=0.1)


compute_gradients = jax.vmap(jax.grad(compute_objective, (0, 1)), (0, None, 0))


@pytest.fixture
def arguments(rng):
    return rng.normal(size=(2, 4, 3)), np.array([1.2, 2, 3]), np.array([[1, 2, -100, 0]] * 2)


def test_lowered_program_has_no_callback(arguments):
    def compute_derivatives(x, *rest):
        return jax.jvp(lambda x: compute_gradients(x, *rest), (x,), (x,))

    traced = jax.jit(compute_derivatives).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "stablehlo.while" in text and "callback" not in text and "send" not in text


def test_transforms_match_cpu_path(arguments, assert_close, register_cpu_lowering):
    expected = jax.jit(compute_gradients)(*arguments)
    register_cpu_lowering("_call_on_accelerator")
    function = jax.jit(compute_gradients)
    assert "callback" not in function.lower(*arguments).as_text()
    assert_close(function(*arguments), expected, 1e-12)


@pytest.mark.parametrize("mode", ["Explicit", "shard_map"])
def test_sharded_batch(rng, assert_close, register_cpu_lowering, mode):
    def compute_losses(x, labels):
        p = fyj.entmax(x, 1.5 + x[:, :1] ** 2)
        return fyj.entmax_loss(p, labels, reduction="none")

    def compute_gradient(function, *batch):
        return np.asarray(jax.jit(jax.grad(lambda *batch: function(*batch).sum()))(*batch))

    batch, spec = (rng.normal(size=(4, 3)), np.array([0, 1, 2, 0])), jax.P("batch")
    expected = compute_gradient(compute_losses, *batch)
    register_cpu_lowering("_call_on_accelerator")
    with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
        function = compute_losses
        if mode == "shard_map":
            function = jax.shard_map(function, in_specs=spec, out_specs=spec)
        assert_close(compute_gradient(function, *jax.device_put(batch, spec)), expected, 1e-12)


def test_eager_calls_on_an_accelerator_do_not_run_kernels(monkeypatch, assert_close):
    def compute_loss(x):
        return fyj.entmax_loss(fyj.sparsemax(x), jnp.array([0, 7]), reduction="sum")

    x = jnp.array([[0.5, 0, -2], [0, 0, 0]])
    expected = jax.jit(jax.grad(compute_loss))(x)
    monkeypatch.setattr(primitive, "_is_on_accelerator", lambda array: True)
    assert_close(jax.grad(compute_loss)(x), expected)  # the kernel would raise for the label 7
    with pytest.raises(ValueError, match="alpha must be at least 1"):
        fyj.entmax(x, 0.5)
