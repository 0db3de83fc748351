"""`metric="dtw"` through the estimators."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin
from tests import oracle

RNG = np.random.default_rng(0)
LABELS = np.arange(14) % 2
INPUTS = {
    "univariate": RNG.normal(size=(14, 9)).astype(np.float32),
    "multivariate": RNG.normal(size=(14, 2, 7)),
    "unequal": [RNG.normal(size=length) for length in RNG.integers(3, 12, 14)],
    "unequal_multivariate": [RNG.normal(size=(3, length)) for length in RNG.integers(3, 9, 14)],
}
DTW = {"metric": "dtw", "metric_params": {"window": 2}}
each_input = pytest.mark.parametrize("X", INPUTS.values(), ids=INPUTS)


def compute_oracle_matrix(queries, rows):
    return np.array([[oracle.dtw(query, row, 2) for row in rows] for query in queries])


@each_input
def test_every_estimator_uses_the_distance(X):
    rows, queries, y = X[:10], X[10:], LABELS[:10]
    matrix = compute_oracle_matrix(queries, rows)
    nearest, radius = matrix.argsort(axis=1)[:, :3], np.sort(matrix, axis=1)[:, 1].max()
    distances, indices = nearkin.NearestNeighbors(**DTW).fit(rows).kneighbors(queries, 3)
    assert indices.tolist() == nearest.tolist()
    assert distances.tolist() == np.sort(matrix, axis=1)[:, :3].tolist()
    classifier = nearkin.KNeighborsClassifier(3, **DTW).fit(rows, y)
    np.testing.assert_allclose(classifier.predict_proba(queries)[:, 1], y[nearest].mean(axis=1))
    regressor = nearkin.RadiusNeighborsRegressor(radius, **DTW).fit(rows, y)
    expected = [y[row <= radius].mean() for row in matrix]
    np.testing.assert_allclose(regressor.predict(queries), expected)
    left_out = compute_oracle_matrix(rows, rows) + np.diag([np.inf] * 10)
    graph = nearkin.kneighbors_graph(classifier, 1, **DTW)
    assert graph.indices.tolist() == left_out.argmin(axis=1).tolist()
    sampler = nearkin.EditedNearestNeighbours(sampling_strategy="all", n_neighbors=1, **DTW)
    kept, _ = sampler.fit_resample(rows, y)
    agrees = y[left_out.argmin(axis=1)] == y
    assert len(kept) == np.count_nonzero(agrees | ~np.isin(y, y[agrees]))  # no class is emptied


@each_input
def test_updates_and_saving_keep_the_answers(X, tmp_path):
    model = nearkin.KNeighborsClassifier(3, weights="distance", **DTW)
    expected = model.fit(X[1:10], LABELS[1:10]).predict_proba(X)
    model.fit(X[:1], LABELS[:1]).partial_fit(X[1:4], LABELS[1:4])
    model.partial_fit(X[4:10], LABELS[4:10]).remove([0])
    nearkin.save(model, tmp_path / "model.nearkin")
    for copy in model, nearkin.load(tmp_path / "model.nearkin"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.predict_proba(X), expected)


def test_an_empty_model_takes_multivariate_series():
    X = INPUTS["multivariate"]
    model = nearkin.NearestNeighbors(n_neighbors=1, **DTW).partial_fit(X[:0]).partial_fit(X)
    assert model.kneighbors(X[3:5], return_distance=False).tolist() == [[3], [4]]


@each_input
def test_alignments_give_the_distances(X):
    model = nearkin.KNeighborsClassifier(3, **DTW).fit(X[:10], LABELS[:10])
    for query, explanation in zip(X[10:], model.explain(X[10:]), strict=True):
        np.testing.assert_array_equal(explanation.query, query)
        for rank, (row, path) in enumerate(
            zip(explanation.series, explanation.alignments, strict=True)
        ):
            np.testing.assert_array_equal(row, X[explanation.indices[rank]])
            assert path[[0, -1]].tolist() == [[0, 0], [query.shape[-1] - 1, row.shape[-1] - 1]]
            assert {*map(tuple, np.diff(path, axis=0).tolist())} <= {(0, 1), (1, 0), (1, 1)}
            differences = query[..., path[:, 0]].astype(float) - row[..., path[:, 1]]
            assert np.linalg.norm(differences) == pytest.approx(explanation.distances[rank])
        assert "values, window 2" in repr(explanation)


def test_containers_of_series_are_equivalent():
    series = INPUTS["unequal"]
    padded = pd.DataFrame(map(pd.Series, series))
    lists = [row.tolist() for row in series]
    expected = nearkin.NearestNeighbors(**DTW).fit(series).kneighbors(series)
    for X in padded, padded.to_numpy()[:, None], lists, pd.Series(series), pl.Series(lists):
        np.testing.assert_array_equal(
            nearkin.NearestNeighbors(**DTW).fit(X).kneighbors(X), expected
        )


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        (np.zeros((1, 14)), r"X has 1 channel, but .* fitted on 2. .*\(n_series, 2, n_steps\)"),
        ([[[1, 2, 3], [1, np.nan, 3]]], r"Series 0 has a missing value .* step 1 of channel 1"),
        ([[[1, 2, 3], [1, 2, np.nan]]], r"Series 0 has a missing value .* step 2 of channel 1"),
        ([[[1, 2, 3], [1, 2]]], "Series 0 must hold real numbers, equally many in each channel"),
        ([np.zeros((2, 3)), np.zeros((3, 3))], r"Series 1 has the shape \(3, 3\)"),
        ([[["a"], ["b"]]], "real numbers"),
        (np.zeros((1, 2, 3, 4)), "series need"),
    ],
)
def test_invalid_series_are_refused(queries, message):
    model = nearkin.NearestNeighbors(**DTW).fit(INPUTS["multivariate"])
    with pytest.raises(ValueError, match=message):
        model.kneighbors(queries)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(queries)
