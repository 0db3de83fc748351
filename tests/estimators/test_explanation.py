import numpy as np
import pytest
import scipy.sparse as sp

from nearkin import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsClassifier

rng = np.random.default_rng(0)
X, y, QUERIES = (
    rng.integers(4, size=(60, 3)),
    rng.choice(list("abc"), 60),
    rng.integers(5, size=(9, 3)),
)


@pytest.mark.parametrize("queries", [QUERIES, None])
@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(),
        KNeighborsClassifier(weights="distance", class_weight="balanced", tie_break="nearest"),
        KNeighborsClassifier(weights=np.exp, cost_matrix=np.arange(9).reshape(3, 3) % 4),
        RadiusNeighborsClassifier(2, weights="triangular"),
    ],
)
def test_vote_shares_add_up_to_the_probabilities(model, queries):
    model.fit(X, y, row_weight=np.arange(1, 61))
    answers = model.explain(queries), model.predict(queries), model.predict_proba(queries)
    for explanation, predicted, shares in zip(*answers, strict=True):
        assert explanation.prediction == predicted
        assert np.array_equal(explanation.labels, y[explanation.indices])
        totals = [explanation.vote_shares[explanation.labels == label].sum() for label in "abc"]
        np.testing.assert_allclose(totals, shares)


def test_a_regression_is_its_neighbours_weighted_mean():
    model = KNeighborsRegressor(weights="gaussian").fit(X, X[:, :2] ** 2)
    for explanation, query in zip(model.explain(QUERIES), QUERIES, strict=True):
        mean = explanation.vote_shares @ explanation.labels
        np.testing.assert_allclose(mean, explanation.prediction)
        differences = X[explanation.indices] - query
        np.testing.assert_allclose(explanation.distances, np.linalg.norm(differences, axis=1))


@pytest.mark.filterwarnings("ignore:Outlier label")
def test_an_outlier_has_no_neighbours_to_show():
    model = RadiusNeighborsClassifier(outlier_label="?").fit(X, y)
    (explanation,) = model.explain([[9, 9, 9]])
    assert (explanation.prediction, explanation.feature_shares.shape) == ("?", (0, 3))


def compute_feature_shares(rows, query, container=np.array, **options):
    model = KNeighborsRegressor(1, **options).fit(container(np.array(rows)), np.ones(len(rows)))
    return model.explain(container(np.array([query])))[0].feature_shares


@pytest.mark.parametrize("container", [np.array, sp.csr_matrix])
@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({}, [9, 16, 0]),
        ({"p": 1}, [3, 4, 0]),
        ({"p": 3}, [27, 64, 0]),
        ({"p": 1000}, [0, 1, 0]),
        ({"metric_params": {"w": np.array([2, 1, 1])}}, [18, 16, 0]),
        ({"metric": "cosine"}, [1, 1, 0]),
    ],
    ids=str,
)
def test_feature_shares(options, terms, container):
    shares = compute_feature_shares([(3, 0, 0)], (0, 4, 0), container, **options)
    assert sp.issparse(shares) == (container is sp.csr_matrix)
    expected = [np.divide(terms, sum(terms))]
    np.testing.assert_allclose(sp.csr_array(shares).toarray(), expected, atol=1e-15)


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"metric": "hamming"}, [1, 1, 0]),
        ({"metric": "canberra"}, [1 / 3, 1 / 2, 0]),
        ({"metric": "braycurtis"}, [1, 2, 0]),
        ({"metric": "seuclidean"}, [1 / 100, 4 / 400, 0]),
        ({"metric": "gower"}, [1 / 10, 2 / 20, 0]),
        ({"metric": "gower", "metric_params": {"categorical": [1]}}, [1 / 10, 1, 0]),
        ({"metric": "inner_product"}, [12, 23, 0]),
    ],
    ids=str,
)
def test_feature_shares_of_other_sums(options, terms):
    shares = compute_feature_shares([(2, 3, 0), (12, 23, 1)], (1, 1, 0), **options)
    np.testing.assert_allclose(shares, [np.divide(terms, sum(terms))])


def test_a_missing_value_and_an_exact_match_have_no_share():
    assert compute_feature_shares([(1, np.nan)], (2, 5), metric="nan_euclidean").tolist() == [
        [1, 0]
    ]
    assert compute_feature_shares([(1, 2)], (1, 2)).tolist() == [[0, 0]]


@pytest.mark.parametrize("metric", ["chebyshev", "jaccard", lambda a, b: 1.0])
def test_other_metrics_have_no_feature_shares(metric):
    assert compute_feature_shares([(1, 0)], (0, 1), metric=metric) is None


def test_explanations_print_as_tables_and_convert_to_frames():
    model = KNeighborsClassifier(2).fit(
        [[0], [1], [9]], ["<a>", "<a>", "b"], row_ids=["p", "q", "r"]
    )
    explanations = model.explain([[0], [1]])
    assert repr(explanations[0]).splitlines()[:5] == [
        "Predicted  <a>",
        "",
        "Row id  Label  Distance   Vote",
        "p       <a>           0  50.0%",
        "q       <a>           1  50.0%",
    ]
    assert explanations._repr_html_().count("&lt;a&gt;") == 6
    assert explanations.to_frame().row(-1) == (1, "<a>", 0, "p", "<a>", 1, 0.5)
