"""Each documented form of X and y, in each of scikit-learn's model selection tools."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import coo_matrix, csr_array, issparse
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    cross_val_predict,
    cross_val_score,
    cross_validate,
    learning_curve,
    train_test_split,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import fysolve as fy
from fysolve.sklearn import FYClassifier, FYStructuredEstimator

pytestmark = pytest.mark.filterwarnings("error")

SAMPLE_COUNT = 24
RNG = np.random.default_rng(0)
# The classes alternate, so stratified folds are those of KFold.
LABELS = np.arange(SAMPLE_COUNT) % 3
ONE_HOT = np.eye(3, dtype=int)[LABELS]
X = ONE_HOT + RNG.normal(0, 0.4, ONE_HOT.shape)
PROPORTIONS = fy.softmax(3 * X)
GRIDS = RNG.normal(size=(SAMPLE_COUNT, 3, 3))
PARTS = fy.Chain()((GRIDS, np.eye(3)))
SEQUENCES = [RNG.normal(size=(length, 3)) for length in RNG.integers(1, 6, SAMPLE_COUNT)]
TAGS = [fy.viterbi(sequence, np.eye(3)) for sequence in SEQUENCES]
FOLDS = list(KFold(2).split(X))


def make_estimator(oracle, omega=None):
    return FYStructuredEstimator(oracle, omega, tol=0.03)


def make_cases(name, model, y, features=X):
    """Return a case for `y` in each container, with the ndarrays that give the expected results."""
    frame = pd.DataFrame(y) if y.ndim == 2 else pd.Series(y)
    forms = {"array": y, "list": y.tolist(), "pandas": frame, "nullable": frame.convert_dtypes()}
    forms["masked"] = np.ma.array(y, mask=False)
    if y.ndim == 2:
        forms |= {"csr_array": csr_array(y), "coo_matrix": coo_matrix(y)}
    return {f"{name}, {form}": (model, features, forms[form], features, y) for form in forms}


CLASSIFIER, SIMPLEX = FYClassifier(tol=0.03), make_estimator(fy.Simplex())
TAGGER = make_estimator(fy.Chain(), fy.Gibbs())
FEATURE_FORMS = {
    "sparse": csr_array(X),
    "list": X.tolist(),
    "nullable": pd.DataFrame(X).convert_dtypes(),
}
SEQUENCE_FORMS = {
    "lists": (SEQUENCES, TAGS),
    "nested lists": ([x.tolist() for x in SEQUENCES], [tags.tolist() for tags in TAGS]),
    "object arrays": (np.fromiter(SEQUENCES, object), np.fromiter(TAGS, object)),
    "series": (pd.Series(SEQUENCES), pd.Series(TAGS)),
    "sparse": (list(map(csr_array, SEQUENCES)), TAGS),
    "nullable": (
        [pd.DataFrame(x, dtype="Float64") for x in SEQUENCES],
        [pd.Series(tags, dtype="Int64") for tags in TAGS],
    ),
}
PLAIN_CASES = {
    "classifier strings": (CLASSIFIER, X, np.array(list("abc"))[LABELS]),
    "levels": (make_estimator(fy.OrderSimplex()), X, LABELS),
    "candidates": (SIMPLEX, X[:, :, None], LABELS),
    "ranks": (make_estimator(fy.Permutahedron()), X, fy.Permutahedron()(X)),
    "permutation matrices": (make_estimator(fy.Birkhoff()), GRIDS, fy.Birkhoff()(GRIDS)),
    "heads": (make_estimator(fy.Tree()), GRIDS[..., None], fy.Tree()(GRIDS).argmax(axis=2)),
    "tags": (TAGGER, GRIDS, PARTS[0].argmax(axis=2)),
}
CASES = {
    **make_cases("classifier labels", CLASSIFIER, LABELS),
    **make_cases("classifier proportions", CLASSIFIER, PROPORTIONS),
    **make_cases("classifier one-hot", CLASSIFIER, ONE_HOT),
    **make_cases("Simplex labels", SIMPLEX, LABELS),
    **make_cases("Simplex proportions", SIMPLEX, PROPORTIONS),
    **make_cases("multi-label", make_estimator(fy.Cube()), X > 0.3),
    **make_cases("permutations", make_estimator(fy.Birkhoff()), X.argsort()),
    **{name: (model, x, y, x, y) for name, (model, x, y) in PLAIN_CASES.items()},
    **{
        f"{type(model).__name__} X, {name}": (model, features, LABELS, X, LABELS)
        for name, features in FEATURE_FORMS.items()
        for model in (CLASSIFIER, SIMPLEX)
    },
    **{
        f"sequences, {name}": (TAGGER, *pair, SEQUENCES, TAGS)
        for name, pair in SEQUENCE_FORMS.items()
    },
    "tuples": (TAGGER, GRIDS, list(zip(*PARTS)), GRIDS, PARTS),
}


def take_samples(values, indices):
    if isinstance(values, tuple):
        return tuple(part[indices] for part in values)
    return [values[index] for index in indices] if isinstance(values, list) else values[indices]


@pytest.mark.parametrize("name", CASES)
def test_tools_match_a_manual_loop_over_plain_arrays(name):
    model, features, y, plain_features, plain_y = CASES[name]
    model = clone(model).set_params(tol=1e-7) if "sparse" in name else model
    scores, predictions = [], []
    for train, test in FOLDS:
        fitted = clone(model).fit(take_samples(plain_features, train), take_samples(plain_y, train))
        scores.append(fitted.score(take_samples(plain_features, test), take_samples(plain_y, test)))
        predictions.extend(fitted.predict(take_samples(plain_features, test)))

    options = {"cv": 2, "error_score": "raise"}
    pipeline = make_pipeline(FunctionTransformer(), model)
    dense_y = y.toarray() if issparse(y) else y  # the next three tools reject a sparse y
    assert_allclose(cross_val_score(pipeline, features, dense_y, **options), scores)
    assert_allclose(cross_validate(model, features, dense_y, **options)["test_score"], scores)
    assert_allclose(
        learning_curve(model, features, dense_y, train_sizes=[1.0], **options)[2], [scores]
    )
    search = GridSearchCV(model, {"C": [1.0]}, **options).fit(features, y)
    assert_allclose(search.best_score_, np.mean(scores))
    assert_samples_equal(list(cross_val_predict(model, features, y, cv=2)), predictions)
    X_train, X_test, y_train, y_test = train_test_split(features, y, test_size=0.5, shuffle=False)
    assert_allclose(clone(model).fit(X_train, y_train).score(X_test, y_test), scores[1])


def assert_samples_equal(actual, expected):
    for actual_sample, expected_sample in zip(actual, expected, strict=True):
        assert_array_equal(actual_sample, expected_sample, strict=True)


@pytest.mark.parametrize("oracle", [fy.Simplex(), fy.OrderSimplex()])
@pytest.mark.parametrize("scoring", [None, "accuracy", "f1_macro"])
def test_sorted_labels_get_stratified_folds(oracle, scoring):
    features, y = load_iris(return_X_y=True)
    scores = cross_val_score(FYStructuredEstimator(oracle), features, y, cv=3, scoring=scoring)
    assert scores.min() > 0.9


@pytest.mark.parametrize(
    "model, y, method",
    [
        (CLASSIFIER, PROPORTIONS, "predict_proba"),
        (make_estimator(fy.Birkhoff()), X.argsort(), "decision_function"),
    ],
)
def test_other_prediction_methods_with_the_target_in_params(model, y, method):
    expected = [
        getattr(clone(model).fit(X[train], y[train]), method)(X[test]) for train, test in FOLDS
    ]
    actual = cross_val_predict(model, X, params={"y": y}, cv=2, method=method)
    assert_array_equal(actual, np.concatenate(expected))


def test_regression_scorer_on_proportions():
    actual = cross_val_score(SIMPLEX, X, PROPORTIONS, cv=2, scoring="r2")
    assert_allclose(actual, cross_val_score(SIMPLEX, X, PROPORTIONS, cv=2))


def test_predicted_sequences_behave_as_a_list_in_numpy():
    model = clone(TAGGER).fit(SEQUENCES, TAGS)
    predicted = model.predict(list(GRIDS))
    assert isinstance(predicted, list)
    assert_array_equal(predicted, model.predict(GRIDS))
    assert np.concatenate([predicted, predicted]).shape == (2 * SAMPLE_COUNT, 3)
    assert np.concatenate(model.predict(SEQUENCES)).shape == np.concatenate(TAGS).shape


def test_label_axis_of_the_features_sets_the_class_count():
    model = clone(SIMPLEX).fit(X[LABELS < 2, :, None], LABELS[LABELS < 2])
    assert_array_equal(model.classes_, [0, 1, 2])
    assert_array_equal(model.predict(X[:, :, None]), X.argmax(axis=1))
