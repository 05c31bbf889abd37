"""A function that returns `scipy.sparse` vertices, against the same function with dense ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import coo_array, csc_array, csr_array, csr_matrix, dok_array

import fysolve as fy
from fysolve.problem import problem

THETA = np.random.default_rng(0).normal(size=(3, 4, 5))


def maximize_rows(scores):
    """Choose at most one entry of each row, with a value of 2."""
    return 2 * np.eye(scores.shape[-1])[scores.argmax(axis=-1)] * (scores > 0)


def assert_same_solution(theta, sparse, dense):
    actual, expected = fy.frank_wolfe(theta, sparse), fy.frank_wolfe(theta, dense)
    np.testing.assert_equal(actual.mu, expected.mu)
    assert_allclose(actual.gap, expected.gap, atol=1e-12)
    np.testing.assert_equal(actual.vjp(actual.mu), expected.vjp(actual.mu))
    np.testing.assert_equal(sparse(theta), dense(theta))


@pytest.mark.parametrize("convert", [coo_array, csr_array, csc_array, csr_matrix, dok_array])
def test_formats(convert):
    sparse = fy.Oracle(lambda scores: convert(maximize_rows(scores)), 2)
    assert_same_solution(THETA, sparse, fy.Oracle(maximize_rows, 2))


@pytest.mark.parametrize("ndim", [1, 2])
def test_vectorized_function(ndim):
    sparse = fy.Oracle(lambda scores: coo_array(maximize_rows(scores)), ndim, vectorized=True)
    assert_same_solution(THETA, sparse, fy.Oracle(maximize_rows, ndim, vectorized=True))


@pytest.mark.parametrize("shape", [(5,), (1, 5), (5, 1)])
def test_vector_shapes(shape):
    sparse = fy.Oracle(lambda scores: coo_array(maximize_rows(scores).reshape(shape)), 1)
    assert_same_solution(THETA[0], sparse, fy.Oracle(maximize_rows, 1))


def test_mixed_parts_and_instances_with_bounds():
    def make_oracle(convert):
        def maximize(scores):
            first, second = map(maximize_rows, scores)
            bound = np.vdot(scores[0], first) + scores[1] @ second + 0.25
            return fy.OracleResult(
                (convert(first) if first[0, 0] else first, convert(second)), bound
            )

        return fy.Oracle(maximize, (2, 1))

    assert_same_solution((THETA, THETA[:, 0]), make_oracle(coo_array), make_oracle(np.asarray))


def test_duplicates_are_summed_and_rounding_errors_removed():
    vertex = coo_array(([0.5, -1e-15, 0.5, 1e-13], ([2, 0, 2, 1],)), shape=(3,))
    assert_array_equal(fy.predict([0, -np.inf, 1], lambda scores: vertex, fy.Shannon()), [0, 0, 1])
    assert_array_equal(vertex.data, [0.5, -1e-15, 0.5, 1e-13])


@pytest.mark.parametrize(
    ("vertex", "message"),
    [([1, 0, 0], "shape"), ([np.nan, 0], "NaN"), ([0, 1], "-inf forbids"), ([1j, 0], "real")],
)
def test_invalid_vertex_raises(vertex, message):
    with pytest.raises(ValueError, match=message):
        fy.predict([0, -np.inf], lambda scores: coo_array(np.array(vertex)))


def test_iterations_do_not_densify(monkeypatch):
    monkeypatch.delattr(problem, "_to_dense_part")
    monkeypatch.setattr(coo_array, "toarray", None)
    theta = np.random.default_rng(0).normal(size=1000) / 10
    solution = fy.frank_wolfe(theta, lambda s: coo_array(([1], ([s.argmax()],)), shape=s.shape))
    assert_allclose(solution.mu, fy.sparsemax(theta), atol=1e-9)
