import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fysolve as fy
from fysolve.oracles.base import Polytope
from fysolve.problem.signature import Signature
from fysolve.sklearn import FYStructuredEstimator

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((80, 3))
SCORES = (X @ RNG.standard_normal((3, 16))).reshape(80, 4, 4)
SEQUENCES = [RNG.standard_normal((n, 3)) for n in RNG.integers(1, 7, 60)]
TRANSITIONS = 2 * np.roll(np.eye(3), 1, axis=1)
TAGS = [fy.viterbi(x, TRANSITIONS) for x in SEQUENCES]


def select_top_two(scores):
    return np.isin(np.arange(len(scores)), np.argsort(scores)[-2:])


def test_squared_loss_matches_ridge_regression():
    y, weights = SCORES[:, 0] + 5, RNG.uniform(0, 2, 80)
    model = FYStructuredEstimator(fy.Cube(-np.inf, np.inf), C=0.1, tol=1e-9).fit(X, y, weights)
    reference = Ridge(10).fit(X, y, weights)
    assert_allclose(model.predict(X), reference.predict(X), atol=1e-6)
    assert model.score(X, y) == pytest.approx(reference.score(X, y))


def test_binary_entropy_matches_per_label_logistic_regression():
    y = SCORES[:, 0] > 0.5
    model = FYStructuredEstimator(fy.Cube(), fy.BinaryEntropy(), tol=1e-9).fit(csr_array(X), y)
    reference = LogisticRegression(tol=1e-10).fit(X, y[:, 2])
    assert_allclose(model.predict_marginals(X)[:, 2], reference.predict_proba(X)[:, 1], atol=1e-6)
    assert_array_equal(model.predict(X)[:, 2], reference.predict(X))


@pytest.mark.parametrize(
    "oracle, y, kind",
    [
        (fy.Simplex(), SCORES[:, 0].argmax(axis=1), "labels"),
        (fy.Birkhoff(), fy.hungarian(SCORES), "labels"),
        (fy.Birkhoff(), fy.Birkhoff()(SCORES), "binary"),
        (fy.Tree(), fy.Tree()(SCORES).argmax(axis=2), "labels"),
        (fy.Chain(), fy.viterbi(SCORES, np.eye(4)), "labels"),
        (fy.OrderSimplex(), np.digitize(X[:, 0], [-1, 0, 1]), "labels"),
        (fy.Permutahedron(), fy.Permutahedron()(SCORES[:, 0]), "vertices"),
        (select_top_two, [select_top_two(scores) for scores in SCORES[:, 0]], "binary"),
    ],
)
@pytest.mark.parametrize("omega", [None, fy.Zero()])
def test_fit_on_each_target_kind(oracle, y, kind, omega):
    model = FYStructuredEstimator(oracle, omega, tol=1e-2).fit(X, y)
    assert model.target_kind_ == kind
    assert model.predict(X).shape == np.shape(y)
    assert model.score(X, y) > 0.8


@pytest.mark.parametrize(
    "omega, cost", [(fy.Gibbs(), None), (None, None), (fy.Zero(), None), (fy.Zero(), "hamming")]
)
def test_fit_on_ragged_sequences(omega, cost):
    model = FYStructuredEstimator(fy.Chain(), omega, cost=cost).fit(SEQUENCES, TAGS)
    assert [len(tags) for tags in model.predict(SEQUENCES)] == [len(tags) for tags in TAGS]
    assert model.score([csr_array(x) for x in SEQUENCES], TAGS) > 0.93
    assert_array_equal(model.shared_[0].argmax(axis=1), [1, 2, 0])


def test_crf_gradient_vanishes_at_the_solution():
    weights = np.arange(60) % 3
    model = FYStructuredEstimator(fy.Chain(), fy.Gibbs(), tol=1e-9).fit(SEQUENCES, TAGS, weights)
    coef_gradient, transition_gradient = model.coef_.copy(), model.shared_[0].copy()
    for x, tags, weight in zip(SEQUENCES, TAGS, weights):
        theta = x @ model.coef_.T + model.intercept_, model.shared_[0]
        unary, pairs = fy.fy_loss_and_grad(theta, tags, fy.Chain(), fy.Gibbs())[1]
        coef_gradient += weight * unary.T @ x
        transition_gradient += weight * pairs
    assert_allclose([coef_gradient, transition_gradient], 0, atol=1e-4)


def test_per_coordinate_features_generalize_to_other_sizes():
    items = RNG.standard_normal((40, 6, 2))
    y = fy.Budget(2, 2)(items @ [1, -2])
    model = FYStructuredEstimator(fy.Budget(2, 2)).fit(items[:, :, ::-1], y)
    assert model.coef_[0] / model.coef_[1] == pytest.approx(-2, rel=0.2)
    assert model.predict(np.ones((1, 9, 2))).sum() == 2


def test_function_oracle_with_tuple_scores():
    def maximize(scores):
        return fy.Chain()(scores)

    y = fy.Chain()((SCORES[:20], np.eye(4)))
    model = FYStructuredEstimator(maximize, tol=0.03).fit(SCORES[:20], y)
    assert model.score(SCORES[:20], y) > 0.9


def test_model_selection_and_pickling():
    y = fy.hungarian(SCORES)
    pipeline = make_pipeline(StandardScaler(), FYStructuredEstimator(fy.Birkhoff(), tol=1e-2))
    grid = {"fystructuredestimator__C": [1e-4, 1]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, y)
    assert search.best_estimator_[-1].C == 1
    pickled = pickle.dumps(search.best_estimator_)
    assert b"fysolve.sklearn." not in pickled
    assert_array_equal(pickle.loads(pickled).predict(X), search.predict(X))
    tagger = FYStructuredEstimator(fy.Chain(), fy.Gibbs())
    assert cross_val_score(tagger, SEQUENCES, TAGS, cv=2).min() > 0.8


def test_n_labels_includes_unseen_labels():
    model = FYStructuredEstimator(fy.Simplex(), n_labels=5).fit(X, X[:, 0].round().clip(0, 1))
    assert model.predict_marginals(X).shape == (80, 5)


def test_invalid_input_raises():
    model = FYStructuredEstimator(fy.Birkhoff(), tol=1)
    with pytest.raises(NotFittedError):
        model.predict(X)
    with pytest.raises(ValueError, match="shape"):
        model.fit(X, fy.hungarian(SCORES)[1:])
    with pytest.raises(ValueError, match="shape"):
        model.fit(X, np.zeros(80))
    with pytest.raises(ValueError, match="instance 0"):
        model.fit(X, np.ones((80, 2), int))
    with pytest.raises(ValueError, match="axes"):
        model.fit(X, fy.hungarian(SCORES)).predict(X[None])
    with pytest.raises(ValueError, match="one tag for each row"):
        clone(model).set_params(oracle=fy.Chain()).fit(SEQUENCES, TAGS[::-1])


def test_sparse_targets_and_labels_in_a_tuple():
    model, y = FYStructuredEstimator(fy.Cube()), X > 0
    assert clone(model).fit(X, csr_array(y)).score(X, csr_array(y)) == model.fit(X, y).score(X, y)
    labels = tuple(X.argmax(axis=1))
    assert FYStructuredEstimator(fy.Simplex()).fit(X, labels).score(X, labels) > 0.9


@pytest.mark.parametrize(
    "oracle, y",
    [(fy.Birkhoff(), X.argsort()), (fy.Cube(), X > 0), (fy.Simplex(), fy.softmax(X))],
    ids=["labels", "binary", "points"],
)
def test_data_frames_score_like_arrays(oracle, y):
    model = FYStructuredEstimator(oracle)
    expected, features = cross_val_score(model, X, y, cv=2), pd.DataFrame(X, columns=list("abc"))
    for frame in (pd.DataFrame(y), pd.DataFrame(y).convert_dtypes()):
        assert_allclose(cross_val_score(model, features, frame, cv=2), expected)


def test_sequence_data_frames_require_the_same_column_order():
    model = FYStructuredEstimator(fy.Chain())
    expected = clone(model).fit(SEQUENCES, TAGS).score(SEQUENCES, TAGS)
    frames = [pd.DataFrame(x, columns=list("abc")) for x in SEQUENCES]
    assert model.fit(frames, list(map(pd.Series, TAGS))).score(frames, TAGS) == expected
    with pytest.raises(ValueError, match="same order"):
        model.predict([frames[0], frames[1][list("cba")]])


@pytest.mark.parametrize("padding", [-1, -100, 0])
def test_score_excludes_padding(padding):
    rng = np.random.default_rng(0)
    X, tags = rng.normal(size=(30, 9, 3)), rng.integers(3, size=(30, 9))
    y = np.where(np.arange(9) < 4, tags, padding)
    model = FYStructuredEstimator(fy.Chain(np.full(30, 4)), fy.Gibbs()).fit(X, y)
    assert model.score(X, y) == pytest.approx((model.predict(X) == tags)[:, :4].mean())


def test_ragged_sequences_reject_an_oracle_with_lengths():
    with pytest.raises(ValueError, match="oracle must have no lengths or mask"):
        FYStructuredEstimator(fy.Chain(np.full(60, 1))).fit(SEQUENCES, TAGS)


def test_targets_are_validated_once():
    class CountingCube(fy.Cube):
        def checked_target(self, problem, y):
            calls.append(y)
            return super().checked_target(problem, y)

    calls = []
    model = FYStructuredEstimator(CountingCube()).fit(X, fy.softmax(X))
    assert model.n_iter_ > 1 and len(calls) == 1


class PaddedCube(Polytope):
    """The unit cube on the first `lengths` coordinates: sequences without labels."""

    signature = Signature((("item",),), instance_arguments={"lengths": 0})

    def __init__(self, lengths=None):
        self._set(lengths=lengths)

    def prepare(self, theta):
        problem = super().prepare(theta)
        problem.padding = np.arange(problem.scores.shape[1]) >= self.lengths[:, None]
        return problem

    def maximize(self, problem, scores):
        return (scores > 0,)


def test_ragged_points_match_concatenated_samples():
    y = [tags == 0 for tags in TAGS]
    model = FYStructuredEstimator(PaddedCube(), tol=1e-8).fit(SEQUENCES, y)
    concatenated = np.concatenate(SEQUENCES), np.concatenate(y)[:, None]
    reference = FYStructuredEstimator(fy.Cube(), tol=1e-8).fit(*concatenated)
    assert_allclose(model.coef_, reference.coef_[0], atol=1e-5)
    assert model.score(SEQUENCES, y) == pytest.approx(reference.score(*concatenated))


def test_labels_raise_if_they_do_not_determine_an_axis():
    class ExtraAxis(PaddedCube):
        signature = Signature((("class",), ("group",)), "one_hot")

    with pytest.raises(ValueError, match=r"y must be a tuple.*'group'"):
        FYStructuredEstimator(ExtraAxis()).fit(X, X.argmax(axis=1))
