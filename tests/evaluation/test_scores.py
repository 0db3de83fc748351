import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from nearkin.evaluation.scores import score_classification, score_regression
from nearkin.learn.splitting import Splitter


def score_labels(actual, predicted, groups=None):
    classes = np.union1d(actual, predicted)
    probabilities = 1.0 * (predicted[:, None] == classes)
    splitter = Splitter(len(actual), groups)
    return score_classification(actual, predicted, probabilities, classes, splitter)


@pytest.mark.parametrize("class_count", [2, 4])
def test_classification_scores_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    classes, actual = np.array(list("abcd")[:class_count]), rng.integers(class_count, size=200)
    # Seven votes give tied probabilities, and some zeros.
    probabilities = rng.multinomial(7, (np.eye(class_count)[actual] + 1) / (class_count + 1)) / 7
    actual, predicted = classes[actual], classes[probabilities.argmax(axis=1)]
    scores = score_classification(actual, predicted, probabilities, classes, Splitter(200))
    assert scores.confusion.tolist() == metrics.confusion_matrix(actual, predicted).tolist()
    assert scores.accuracy == metrics.accuracy_score(actual, predicted)
    assert_allclose(scores.balanced_accuracy, metrics.balanced_accuracy_score(actual, predicted))
    expected = metrics.precision_recall_fscore_support(actual, predicted)[:3]
    assert_allclose([scores.precision, scores.recall, scores.f1], expected)
    ranking = probabilities[:, 1] if class_count == 2 else probabilities
    assert_allclose(scores.auc, metrics.roc_auc_score(actual, ranking, multi_class="ovr"))
    observed, mean_predicted = calibration_curve(actual == "b", probabilities[:, 1], n_bins=10)
    assert_allclose(scores.compute_calibration(1)[:2], [mean_predicted, observed])


def test_a_class_with_no_rows_does_not_count_in_the_means():
    scores = score_labels(np.array([1, 1, 2, 2]), np.array([1, 3, 2, 2]))
    assert scores.classes.tolist() == [1, 2, 3]
    assert (scores.balanced_accuracy, scores.auc) == (0.75, 0.875)
    assert score_labels(np.array([1, 1]), np.array([1, 2])).auc is None


@pytest.mark.parametrize("correct_count", [0, 1, 13, 20])
def test_the_interval_is_wilsons(correct_count):
    scores = score_labels(np.ones(20), (np.arange(20) < correct_count).astype(float))
    expected = binomtest(correct_count, 20).proportion_ci(method="wilson")
    assert scores.interval == pytest.approx((expected.low, expected.high))


@pytest.mark.parametrize("correct_count", [130, 200])
def test_copies_do_not_narrow_the_interval(correct_count):
    predicted, rows = 1 * (np.arange(200) < correct_count), np.tile(np.arange(200), 5)
    expected = score_labels(np.ones(200, int), predicted).interval
    repeated = score_labels(np.ones(1000, int), predicted[rows], groups=rows)
    assert repeated.interval == pytest.approx(expected, abs=0.002)


def test_the_most_frequent_confusions_come_first():
    scores = score_labels(np.array([0, 1, 1, 1, 2, 2]), np.array([1, 2, 2, 2, 0, 0]))
    assert scores.list_frequent_confusions(2) == [(1, 2, 3), (2, 0, 2)]


@pytest.mark.parametrize("unit", [1, 1e200, 1e-200])
@pytest.mark.parametrize("deviation", [0, 1])
def test_regression_scores_match_scikit_learn(deviation, unit):
    actual, noise = np.random.default_rng(0).normal(size=(2, 200))
    actual, predicted = actual * deviation, actual * deviation + noise
    scores = score_regression(actual * unit, predicted * unit, Splitter(200))
    assert scores.rmse / unit == pytest.approx(metrics.root_mean_squared_error(actual, predicted))
    assert scores.mae / unit == pytest.approx(metrics.mean_absolute_error(actual, predicted))
    assert scores.r2 == pytest.approx(metrics.r2_score(actual, predicted))
    assert (
        0.8 * scores.rmse
        < scores.interval[0]
        < scores.rmse
        < scores.interval[1]
        < 1.2 * scores.rmse
    )


@pytest.mark.parametrize(
    "errors", [np.random.default_rng(0).lognormal(0, 2, 300), np.append(np.ones(99), 1000)]
)
def test_the_interval_of_skewed_errors_stays_near_the_rmse(errors):
    scores = score_regression(errors, np.zeros(len(errors)), Splitter(len(errors)))
    assert scores.rmse / 3 < scores.interval[0] < scores.interval[1] < 3 * scores.rmse
