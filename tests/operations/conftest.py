"""The fixtures that the adapters' tests share."""

from tests.frameworks import assert_close, finite_difference, framework, rng  # noqa: F401
