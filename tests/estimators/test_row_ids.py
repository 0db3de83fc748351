"""Row ids, row filters and empty models."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from sklearn.base import clone

import nearkin
from tests import oracle

rng = np.random.default_rng(0)
X, QUERIES = rng.integers(6, size=(80, 3)).astype(float), rng.integers(6, size=(15, 3))
y = rng.integers(3, size=80)
IDS = np.array([f"row {n}" for n in range(80)])
MASK = rng.random(80) < 0.3
VOTING_MODELS = [
    nearkin.KNeighborsClassifier(weights="triangular"),
    nearkin.KNeighborsClassifier(weights=lambda distances: 1 / (1 + distances)),
    nearkin.KNeighborsRegressor(metric="manhattan", average="median"),
    nearkin.RadiusNeighborsClassifier(3, outlier_label=0),
    nearkin.RadiusNeighborsRegressor(9),
]


def save_and_load(model):
    file = io.BytesIO()
    nearkin.save(model, file)
    return nearkin.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "format_id",
    # The last two share their low 63 bits in pairs, and one does not fit in int64.
    [int, str, lambda n: n // 2 - (n % 2 << 63), lambda n: n // 2 + (n % 2 << 63)],
    ids=["integers", "strings", "negative", "unsigned"],
)
def test_random_updates_by_id_match_a_dict(format_id):
    rng = np.random.default_rng(1)
    model = nearkin.KNeighborsRegressor(1)
    expected = {}  # id: value, in row order
    for step in range(200):
        count = 150 if step == 0 else rng.integers(1, 5)
        if expected and rng.random() < 0.4:
            ids = [list(expected)[n] for n in rng.permutation(len(expected))[:count]]
            model.remove(row_ids=ids)
            expected = {key: value for key, value in expected.items() if key not in ids}
        else:
            ids = [format_id(n) for n in rng.permutation(300)[:count].tolist()]
            values = rng.random(count)
            model.partial_fit(values[:, None], values, row_ids=ids)
            expected = {key: value for key, value in expected.items() if key not in ids}
            expected |= dict(zip(ids, values, strict=True))
        if step % 50 == 49:
            model = pickle.loads(pickle.dumps(save_and_load(model)))
        assert model.row_ids_.tolist() == list(expected)
        row_id = list(expected)[rng.integers(len(expected))]
        (explanation,) = model.explain([[0.5]], row_ids=[row_id])
        assert (explanation.row_ids.tolist(), explanation.prediction) == (
            [row_id],
            expected[row_id],
        )


def test_default_ids_are_the_order_of_arrival_and_are_never_reused():
    model = nearkin.KNeighborsClassifier(1).fit(X[:40], y[:40]).remove([0, 39]).remove(row_ids=5)
    model = save_and_load(model).partial_fit([[9, 9, 9]], [1])
    assert model.row_ids_.tolist() == [*range(1, 5), *range(6, 39), 40]
    (explanation,) = model.explain([[9, 9, 9]])
    assert (explanation.indices.tolist(), explanation.row_ids.tolist()) == ([37], [40])
    for absent in 0, 5, 39, 41, -1, "1", 2**70:
        with pytest.raises(ValueError, match=f"No training row has the id {absent!r}"):
            model.remove(row_ids=[1, absent] if type(absent) is int else [absent])


@pytest.mark.parametrize("container", [list, tuple, iter, np.array, pd.Series, pd.Index, pl.Series])
@pytest.mark.parametrize("ids", [[7, 3], ["b", "a"]])
def test_ids_may_come_in_any_container(container, ids):
    model = nearkin.NearestNeighbors().fit([[0], [1]], row_ids=container(ids))
    assert model.remove(row_ids=container(ids[:1])).row_ids_.tolist() == ids[1:]
    assert model.kneighbors([[0]], 1, row_ids=set(ids[1:]))[0].item() == 1


@pytest.mark.parametrize(
    ("held", "added", "message"),
    [
        (None, [5, 6], "default ids"),
        ([1, 2], None, "needs one too"),
        ([1, 2], ["a", "b"], "strings and integers"),
        ([1, 2], [3, "b"], "all integers or all strings"),
        ([1, 2], [3.0, 4.0], "all integers or all strings"),
        ([1, 2], [True, False], "all integers or all strings"),
        (["a", "b"], ["c", None], "none missing"),
        (["a", "b"], ["c", "c"], "'c' is repeated"),
        ([1, 2], [3], "1 ids, but X has 2"),
        ([1, 2], {3, 4}, "no order"),
    ],
)
def test_invalid_ids_are_refused_and_change_nothing(held, added, message):
    model = nearkin.NearestNeighbors().fit([[0], [1]], row_ids=held)
    with pytest.raises(ValueError, match=message):
        model.partial_fit([[2], [3]], row_ids=added)
    assert model.row_ids_.tolist() == (held or [0, 1])
    assert model.n_samples_fit_ == 2


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("options", [{"row_filter": MASK}, {"row_ids": IDS[MASK][::-1]}])
def test_filtered_searches_match_the_oracle(container, options):
    model = nearkin.NearestNeighbors().fit(container(X), row_ids=IDS)
    allowed = np.flatnonzero(MASK)
    distances, indices = oracle.kneighbors(X[MASK], QUERIES, 5)
    np.testing.assert_equal(model.kneighbors(QUERIES, **options), (distances, allowed[indices]))
    lists = model.radius_neighbors(QUERIES, np.full(15, 2.0), False, **options)
    for query, actual in zip(QUERIES, lists, strict=True):
        assert actual.tolist() == np.flatnonzero(MASK & (oracle.euclidean(X, query) <= 2)).tolist()
    for row, actual in enumerate(model.kneighbors(None, 3, False, **options)):
        others = allowed[allowed != row]
        assert actual.tolist() == others[oracle.find_neighbors(X[others], X[row], 3)[1]].tolist()


@pytest.mark.parametrize("model", VOTING_MODELS, ids=lambda model: type(model).__name__)
def test_filtered_votes_equal_those_of_a_model_of_the_allowed_rows(model):
    weights = np.linspace(1, 2, 80)
    full = clone(model).fit(X, y, weights, row_ids=IDS)
    subset = clone(model).fit(X[MASK], y[MASK], weights[MASK], row_ids=IDS[MASK])
    for method in {"predict", "predict_proba"} & set(dir(model)):
        actual = getattr(full, method)(QUERIES, row_filter=MASK)
        np.testing.assert_equal(actual, getattr(subset, method)(QUERIES))
    pairs = zip(full.explain(QUERIES, row_ids=IDS[MASK]), subset.explain(QUERIES), strict=True)
    for actual, expected in pairs:
        assert actual.row_ids.tolist() == expected.row_ids.tolist() == IDS[actual.indices].tolist()


def test_a_filter_keeps_the_parameters_estimated_from_all_rows():
    model = nearkin.NearestNeighbors(metric="seuclidean").fit(X)
    scale = X.std(axis=0, ddof=1)
    expected, _ = oracle.kneighbors(X[MASK] / scale, QUERIES / scale, 5)
    np.testing.assert_allclose(model.kneighbors(QUERIES, row_filter=MASK)[0], expected)


def test_with_fewer_than_k_allowed_rows_all_vote_and_kneighbors_refuses():
    model = nearkin.KNeighborsClassifier(100).fit([[0], [1], [2], [3]], list("abbc"))
    assert model.predict_proba([[0]], row_ids=[0, 3]).tolist() == [[0.5, 0, 0.5]]
    with pytest.raises(ValueError, match="Only 2 training rows pass"):
        model.kneighbors([[0]], 3, row_ids=[0, 3])
    with pytest.raises(ValueError, match="Only 0 training rows pass"):
        model.predict([[0]], row_filter=[False] * 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row_filter": MASK[1:]}, "mask over the 80"),
        ({"row_filter": MASK.astype(int)}, "boolean mask"),
        ({"row_ids": [80]}, "has the id 80"),
        ({"row_filter": MASK, "row_ids": [1]}, "not both"),
    ],
)
def test_invalid_filters_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nearkin.KNeighborsClassifier().fit(X, y).predict(QUERIES, **options)


@pytest.mark.parametrize(
    "model",
    [
        nearkin.KNeighborsClassifier(class_weight="balanced"),
        nearkin.KNeighborsRegressor(metric="seuclidean"),
        nearkin.RadiusNeighborsClassifier(3, outlier_label="most_frequent"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_model_may_start_empty_and_lose_its_last_row(model):
    expected = clone(model).fit(X, y).predict(QUERIES)
    model = clone(model).partial_fit(np.empty((0, 3)), [])
    for _ in range(2):
        model = save_and_load(model)
        assert (model.n_samples_fit_, model.n_features_in_) == (0, 3)
        with pytest.raises(ValueError, match=r"model is empty|No neighbors"):
            model.predict(QUERIES)
        model.partial_fit(X, y, row_ids=IDS).partial_fit([], [])
        assert model.predict(QUERIES).dtype == expected.dtype
        np.testing.assert_equal(model.predict(QUERIES), expected)
        model.remove(row_ids=IDS)


def test_an_empty_model_has_no_rows_within_a_radius_and_takes_the_format_of_its_first_rows():
    model = nearkin.NearestNeighbors().fit(np.empty((0, 3)), row_ids=[])
    assert [len(row) for row in model.radius_neighbors(QUERIES[:2], return_distance=False)] == [
        0,
        0,
    ]
    rows = model.partial_fit(sp.csr_array(X, dtype=np.float32))._fit_X
    assert (sp.issparse(rows), rows.dtype) == (True, np.float32)
    classifier = nearkin.RadiusNeighborsClassifier(outlier_label="none").partial_fit(X[:0], [])
    with pytest.warns(UserWarning, match="not in training classes"):
        assert classifier.predict(QUERIES[:1]).tolist() == ["none"]
