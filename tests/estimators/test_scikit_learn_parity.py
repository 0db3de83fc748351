"""Where there are no ties, each class gives the results of scikit-learn's class of that name."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import config_context, neighbors
from sklearn.metrics import DistanceMetric

import nearkin

rng = np.random.default_rng(0)
X, QUERIES = rng.normal(size=(120, 3)), rng.normal(size=(25, 3))
LABELS = {
    "integers": rng.integers(3, size=120),
    "far apart": rng.choice([-5, 10**12], size=120),
    "floats": rng.choice([1.0, 2.0], size=120),
    "booleans": rng.random(120) < 0.5,
    "text": rng.choice(["b", "aa", "c"], size=120),
    "objects": rng.choice(["b", "aa", "c"], size=120).astype(object),
    "multilabel": rng.integers(2, size=(120, 3)),
    "two outputs": np.column_stack([rng.choice(list(pool), 120) for pool in ("ab", "xyz")]),
}
each_weighting = pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: 1 / (1 + d)])
each_prefix = pytest.mark.parametrize(
    ("prefix", "size"), [("KNeighbors", 4), ("RadiusNeighbors", 3)]
)


def create_both_models(name, *arguments, **options):
    return [getattr(module, name)(*arguments, **options) for module in (nearkin, neighbors)]


@each_prefix
@each_weighting
@pytest.mark.parametrize("labels", LABELS)
def test_classifiers(prefix, size, weights, labels):
    actual, expected = (
        m.fit(X, LABELS[labels])
        for m in create_both_models(f"{prefix}Classifier", size, weights=weights)
    )
    np.testing.assert_equal(actual.classes_, expected.classes_)
    assert actual.outputs_2d_ == expected.outputs_2d_
    for queries in (QUERIES, None):
        np.testing.assert_array_equal(
            actual.predict(queries), expected.predict(queries), strict=True
        )
        for a, b in zip(
            actual.predict_proba(queries), expected.predict_proba(queries), strict=True
        ):
            np.testing.assert_allclose(a, b)


@each_prefix
@each_weighting
@pytest.mark.parametrize("y", [X[:, 0], X[:, :1], X[:, :2]])
def test_regressors(prefix, size, weights, y):
    actual, expected = (
        m.fit(X, y) for m in create_both_models(f"{prefix}Regressor", size, weights=weights)
    )
    for queries in (QUERIES, None):
        np.testing.assert_allclose(actual.predict(queries), expected.predict(queries), strict=True)


@pytest.mark.filterwarnings("ignore:Outlier label")
@pytest.mark.parametrize("label", ["most_frequent", 1, -1])
def test_outlier_labels(label):
    models = create_both_models(
        "RadiusNeighborsClassifier", 0.4, weights="distance", outlier_label=label
    )
    actual, expected = (model.fit(X, LABELS["integers"]) for model in models)
    assert actual.outlier_label_ == expected.outlier_label_
    assert np.array_equal(actual.predict(QUERIES), expected.predict(QUERIES))
    np.testing.assert_allclose(actual.predict_proba(QUERIES), expected.predict_proba(QUERIES))


@pytest.mark.filterwarnings("ignore:Outlier label")
def test_an_outlier_label_may_be_longer_than_the_classes():
    model = nearkin.RadiusNeighborsClassifier(outlier_label="unknown").fit([[0], [5]], ["a", "b"])
    assert model.predict([[0], [9]]).tolist() == ["a", "unknown"]


@pytest.mark.parametrize("radius", [0.8, np.linspace(0, 2, 25)])
@pytest.mark.parametrize("by_distance", [False, True])
def test_radius_neighbors(radius, by_distance):
    actual, expected = (
        m.fit(X) for m in create_both_models("NearestNeighbors", algorithm="kd_tree")
    )
    actual = actual.radius_neighbors(QUERIES, radius, sort_results=by_distance)
    expected = expected.radius_neighbors(QUERIES, radius, sort_results=True)
    for distances, rows, their_distances, their_rows in zip(*actual, *expected, strict=True):
        order = slice(None) if by_distance else np.argsort(their_rows)
        np.testing.assert_array_equal(rows, their_rows[order], strict=True)
        np.testing.assert_allclose(distances, their_distances[order])


@pytest.mark.parametrize(("name", "size"), [("kneighbors_graph", 3), ("radius_neighbors_graph", 1)])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("include_self", [True, False, "auto"])
def test_graphs(name, size, mode, include_self):
    actual, expected = create_both_models(name, X, size, mode=mode, include_self=include_self)
    assert (type(actual), actual.nnz) == (type(expected), expected.nnz)
    np.testing.assert_allclose(actual.toarray(), expected.toarray())


@pytest.mark.parametrize("name", ["KNeighborsTransformer", "RadiusNeighborsTransformer"])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_transformers(name, mode):
    actual, expected = create_both_models(name, mode=mode)
    np.testing.assert_allclose(
        actual.fit_transform(X).toarray(), expected.fit_transform(X).toarray()
    )
    assert np.array_equal(actual.get_feature_names_out(), expected.get_feature_names_out())
    with config_context(sparse_interface="sparray"):
        graph = actual.transform(QUERIES)
    assert isinstance(graph, sp.csr_array)
    np.testing.assert_allclose(graph.toarray(), expected.transform(QUERIES).toarray())


@pytest.mark.parametrize(
    "options",
    [
        {"p": 1},
        {"p": 3},
        {"p": np.inf},
        {"metric_params": {"w": np.array([1.0, 2, 3])}},
        {"p": None, "metric_params": {"p": 1}},
        {"metric": "cosine"},
    ],
    ids=str,
)
def test_the_effective_metric(options):
    actual, expected = (m.fit(X) for m in create_both_models("NearestNeighbors", **options))
    assert actual.effective_metric_ == expected.effective_metric_
    np.testing.assert_equal(actual.effective_metric_params_, expected.effective_metric_params_)
    np.testing.assert_allclose(actual.kneighbors(QUERIES), expected.kneighbors(QUERIES))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("manhattan", {}),
        ("minkowski", {"p": 3}),
        ("minkowski", {"p": 3, "w": np.array([1.0, 2, 3])}),
        ("seuclidean", {"V": np.array([1.0, 2, 3])}),
        ("mahalanobis", {"VI": np.eye(3) + 1}),
        ("pyfunc", {"func": lambda a, b: abs(a - b).max()}),
    ],
)
def test_distance_metric_objects(name, params):
    metric = DistanceMetric.get_metric(name, **params)
    distances, _ = nearkin.NearestNeighbors(metric=metric).fit(X).kneighbors(QUERIES)
    np.testing.assert_allclose(distances, np.sort(metric.pairwise(QUERIES, X))[:, :5])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int64, bool])
def test_borrowed_rows_are_neither_copied_nor_changed(dtype):
    rows = (X > 0).astype(dtype)
    rows.flags.writeable = False
    model = nearkin.KNeighborsClassifier(copy=False).fit(rows, LABELS["integers"])
    reference = nearkin.KNeighborsClassifier().fit(rows.astype(float), LABELS["integers"])
    assert np.array_equal(model.predict_proba(rows), reference.predict_proba(rows))
    assert np.shares_memory(model._fit_X, rows)
