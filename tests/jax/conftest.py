"""The fixtures that the adapters' tests share."""

import pytest

from tests.frameworks import assert_close, finite_difference, framework, rng  # noqa: F401


@pytest.fixture
def register_cpu_lowering():
    """Return a function that lowers the primitive on the CPU through a function of that name."""
    import jax
    from jax.interpreters import mlir

    from fysolve.jax import _primitive

    def register_lowering(name):
        lowering = mlir.lower_fun(getattr(_primitive, name))
        mlir.register_lowering(_primitive._primitive, lowering, platform="cpu")
        jax.clear_caches()

    yield register_lowering
    register_lowering("_call_with_buffers")
