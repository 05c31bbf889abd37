import numpy as np
import pytest
from scipy.special import softmax

import fysolve as fy
from fysolve.testing import compare

THETA = np.random.default_rng(0).standard_normal((4, 6))
CUBE = fy.Oracle(lambda scores: scores > 0, ndim=1)


def test_correct_closed_form_has_small_error():
    result = compare(THETA, fy.Simplex(), fy.Shannon(), lambda theta: softmax(theta, axis=-1))
    assert result.error < 1e-4
    assert result.oracle_calls == result.solution.n_iter.sum() >= 4 * 6
    assert min(result.frank_wolfe_seconds, result.closed_form_seconds) > 0
    assert f"{result.oracle_calls} oracle calls" in str(result)


def test_error_of_incorrect_closed_form_is_measured():
    result = compare(THETA, CUBE, None, lambda theta: theta.clip(0, 1) + 0.25)
    assert result.error == pytest.approx(0.25)


def test_broadcastable_shape_mismatch_raises():
    with pytest.raises(ValueError, match="shape"):
        compare(THETA, CUBE, None, lambda theta: theta[0])


def test_only_first_part_of_tuple_is_compared():
    def select_positive(scores):
        return scores[0] > 0, scores[1] > 0

    theta = (THETA[0], np.zeros(3))
    assert (
        compare(theta, select_positive, None, lambda t: (t[0].clip(0, 1), np.ones(3))).error < 1e-12
    )
    assert compare(theta, select_positive).error == 0
