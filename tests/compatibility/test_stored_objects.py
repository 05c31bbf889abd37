"""Pickles and `state_dict`s made by 0.1.0 load, and give the results that 0.1.0 gave."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from tests.compatibility import cases

RECORDS = pickle.loads((Path(__file__).parent / "0.1.0/objects.pickle").read_bytes())


def assert_close(actual, expected, tolerance=1e-7, path="results"):
    assert isinstance(actual, type(expected)), path
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, tuple | list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, tolerance, f"{path}[{index}]")
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=path, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=path, strict=True)


@pytest.mark.parametrize("name", RECORDS["oracles"])
def test_oracle_pickle_loads(name):
    payload, expected = RECORDS["oracles"][name]
    oracle, (constructed, theta) = pickle.loads(payload), cases.make_oracles()[name]
    assert oracle == constructed
    assert_close(cases.evaluate_oracle(oracle, theta), expected)


@pytest.mark.parametrize("name", RECORDS["regularizers"])
def test_regularizer_pickle_loads(name):
    payload, expected = RECORDS["regularizers"][name]
    omega = pickle.loads(payload)
    assert omega == cases.make_regularizers()[name]
    assert_close(cases.evaluate_regularizer(omega), expected)


@pytest.mark.parametrize("name", RECORDS["estimators"])
def test_estimator_pickle_loads(name):
    payload, expected = RECORDS["estimators"][name]
    estimator, (constructed, X, y) = pickle.loads(payload), cases.make_estimators()[name]
    assert clone(estimator).get_params() == constructed.get_params()
    assert_close(cases.evaluate_estimator(estimator, X, y), expected)


@pytest.mark.parametrize("name", RECORDS["estimators"])
def test_fit_sets_the_released_attributes(name):
    released = pickle.loads(RECORDS["estimators"][name][0])
    estimator, X, y = cases.make_estimators()[name]
    estimator.fit(X, y)
    assert vars(released).keys() <= vars(estimator).keys()
    for key in {"coef_", "shared_", "classes_", "target_kind_", "n_axes_"} & vars(released).keys():
        # Both fits stop at a gradient of 1e-4, along paths that depend on rounding.
        assert_close(getattr(estimator, key), getattr(released, key), 2e-2, key)


@pytest.mark.parametrize("name", RECORDS["modules"])
def test_module_pickle_loads(name):
    payload, _, expected = RECORDS["modules"][name]
    module, (constructed, inputs) = pickle.loads(payload), cases.make_modules()[name]
    assert repr(module) == repr(constructed)
    assert_close(cases.evaluate_module(module, inputs), expected)


@pytest.mark.parametrize("name", RECORDS["modules"])
def test_state_dict_loads(name):
    _, state_dict, expected = RECORDS["modules"][name]
    module, inputs = cases.make_modules()[name]
    module.load_state_dict(state_dict, strict=True)
    assert_close(cases.evaluate_module(module, inputs), expected)
