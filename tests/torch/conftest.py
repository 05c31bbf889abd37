"""The fixtures that the adapters' tests share."""

import pytest

from tests.frameworks import assert_close, finite_difference, framework, rng  # noqa: F401


@pytest.fixture(scope="session")
def lazy_device():
    """A real device other than the CPU that needs no hardware. It can be initialized only once."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"
