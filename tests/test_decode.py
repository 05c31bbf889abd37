"""`decode` with oracles whose vertices have a solver's rounding errors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fysolve as fy

CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@pytest.mark.parametrize("error", [1e-15, 1e-6])
@pytest.mark.parametrize("mu", [[0.7, 0.2], [0.1, 0.2], [0.9, 0.6]])
@pytest.mark.parametrize(
    "make_oracle",
    [
        lambda error: lambda scores: np.where(scores > 0, 1 - error, error),
        lambda error: fy.Hull(np.where(CORNERS, 1 - error, error)),
    ],
    ids=["function", "Hull"],
)
def test_rounding_errors_are_removed(make_oracle, mu, error):
    assert_array_equal(fy.decode(mu, make_oracle(error)), np.rint(mu))


@pytest.mark.parametrize("scale", [1e-9, 0.999])
@pytest.mark.parametrize(
    "make_oracle",
    [
        lambda scale: lambda scores: scale * np.eye(2)[scores.argmax()],
        lambda scale: fy.Hull(scale * np.eye(2)),
    ],
    ids=["function", "Hull"],
)
def test_scaled_vertices_raise(make_oracle, scale):
    with pytest.raises(ValueError, match="0 and 1"):
        fy.decode([0.7 * scale, 0.3 * scale], make_oracle(scale))
