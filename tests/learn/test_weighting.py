import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from sklearn.datasets import load_wine
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import FeatureWeighter, KNeighborsClassifier
from nearkin.learn.objective import create_class_objective
from nearkin.learn.tabular.weighting import WeightingData, sample_pair_batches

METHODS = ["gradient", "influence"]


@parametrize_with_checks([FeatureWeighter(method) for method in METHODS])
def test_follows_the_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("power", [1, 2])
def test_the_gradient_is_the_slope_of_the_loss(power):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(100, 5)).astype(np.float32)
    pairs = next(
        sample_pair_batches(
            WeightingData(rows, rows, create_class_objective(rows[:, 0] > 0), power), 1, rng
        )
    )
    log_weights = rng.normal(0, 0.3, 5)
    slope = approx_fprime(
        log_weights, lambda at: pairs.compute_gradient(np.exp(at, dtype=np.float32))[0], 0.005
    )
    assert_allclose(
        pairs.compute_gradient(np.exp(log_weights, dtype=np.float32))[1], slope, atol=2e-3
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_finds_features_that_matter_only_together(method, metric, task):
    X = np.random.default_rng(0).uniform(-1, 1, size=(600, 8))
    y = X[:, 0] * X[:, 1]
    weighter = FeatureWeighter(method, metric=metric)
    weights = weighter.fit(X, y if task == "regression" else y > 0).weights_
    assert weights[:2].min() > 3 * weights[2:].max()
    assert method == "influence" or np.count_nonzero(weights[2:]) <= 2


@pytest.mark.parametrize("method", METHODS)
def test_improves_wine_with_noise_columns(method):
    X, y = load_wine(return_X_y=True)
    X = np.hstack([X, np.random.default_rng(0).normal(size=(len(y), 50))])
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    unweighted, weighted = (
        cross_val_score(
            make_pipeline(StandardScaler(), step, KNeighborsClassifier()), X, y, cv=folds
        ).mean()
        for step in ("passthrough", FeatureWeighter(method))
    )
    assert weighted >= unweighted + 0.08


def test_units_sparsity_and_constant_columns_change_nothing():
    X, y = load_wine(return_X_y=True)
    X[:, 2] = 7
    rows = FeatureWeighter().fit_transform(X, y)
    other = FeatureWeighter().fit_transform(sp.csr_matrix(X * np.arange(1, 14)), y).toarray()
    assert not rows[:, 2].any()
    assert_allclose(rows / rows.max(), other / other.max(), atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_twice_the_rows_take_at_most_twice_the_memory(method):
    peaks = []
    for row_count in (100, 4000, 8000):  # the first loads the kernels
        X = np.random.default_rng(0).normal(size=(row_count, 4))
        tracemalloc.start()
        FeatureWeighter(method).fit(X, X[:, 0] > 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] <= 2 * peaks[1]
