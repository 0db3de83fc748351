import itertools
import math
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal
from scipy.spatial.distance import cdist

from nearkin import audit_dataset, read_table
from nearkin.learn.audit import dataset

COLUMNS = [
    *("row", "label_error_score", "suggested_label"),
    *("novelty_score", "duplicate_of", "shapley_value"),
]


def make_noisy_blobs(row_count, noise_column_count=0):
    """Return rows, their true labels, and labels of which every twentieth is wrong."""
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=row_count)
    X = rng.normal(size=(row_count, 2 + noise_column_count))
    X[:, :2] += 6 * np.c_[truth % 2, truth // 2]
    return X, truth, np.where(np.arange(row_count) % 20 == 0, (truth + 1) % 4, truth)


def measure_precision(audit, is_wrong):
    return is_wrong[np.argsort(-audit["label_error_score"].to_numpy())[: is_wrong.sum()]].mean()


def enumerate_shapley_values(X, y, k, is_regression):
    row_count = len(X)
    distances = cdist(X / X.std(axis=0), X / X.std(axis=0))
    y = (y - y.mean()) / y.std() if is_regression else y

    def compute_utility(subset, query):
        nearest = y[sorted(subset, key=lambda row: (distances[query, row], row))[:k]]
        return (
            -((nearest.sum() / k - y[query]) ** 2)
            if is_regression
            else sum(nearest == y[query]) / k
        )

    values = np.zeros(row_count)
    for query, row in itertools.permutations(range(row_count), 2):
        others = set(range(row_count)) - {query, row}
        for size in range(len(others) + 1):
            for subset in itertools.combinations(others, size):
                gain = compute_utility((*subset, row), query) - compute_utility(subset, query)
                values[row] += gain / math.comb(len(others), size) / (len(others) + 1)
    return values / row_count


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(("row_count", "k"), [(2, 1), (4, 5), (7, 1), (7, 2), (8, 3), (7, 6)])
def test_shapley_values_equal_an_enumeration(task, row_count, k):
    rng = np.random.default_rng(row_count + k)
    X, y = rng.normal(size=(row_count, 2)), rng.permutation(row_count) % 3
    actual = audit_dataset(X, y, task=task, n_neighbors=k)["shapley_value"]
    assert_allclose(actual, enumerate_shapley_values(X, y, k, task == "regression"), atol=1e-12)


@pytest.mark.parametrize("noise_column_count", [0, 20])
def test_wrong_labels_rank_first_with_the_true_one_suggested(noise_column_count):
    X, truth, y = make_noisy_blobs(1000, noise_column_count)
    names = np.array(list("abcd"))
    audit = audit_dataset(X, names[y])
    assert audit.columns == COLUMNS
    assert measure_precision(audit, y != truth) >= 0.9
    assert (audit["label_error_score"] > 0.5).sum() == pytest.approx(50, rel=0.25)
    assert np.mean(audit["suggested_label"].to_numpy() == names[truth]) > 0.98
    assert np.mean((audit["shapley_value"].to_numpy() < 0) == (y != truth)) > 0.97
    assert (audit_dataset(X, truth)["label_error_score"] > 0.5).sum() <= 4
    assert_frame_equal(audit_dataset(X, names[y], n_jobs=1), audit, check_exact=True)


def test_one_wrong_label_in_a_small_table():
    X, truth, y = make_noisy_blobs(20)
    audit = audit_dataset(X[:, :1], (y % 2).astype(bool))
    assert audit.filter(pl.col("label_error_score") > 0.5)["row"].to_list() == [0]
    assert audit["suggested_label"][0] == truth[0] % 2


def test_copies_do_not_vouch_for_a_wrong_label_or_hide_an_outlier():
    X, truth, y = make_noisy_blobs(400)
    X[1] = 40
    repeated = np.r_[0:400, np.tile([0, 1], 40)]
    audit = audit_dataset(X[repeated], y[repeated])
    assert audit["duplicate_of"].to_list() == [None] * 400 + [0, 1] * 40
    assert audit["label_error_score"][0] > 0.5
    assert audit["suggested_label"][0] == truth[0]
    assert audit["novelty_score"][1] == audit["novelty_score"].max()


def test_wrong_values_of_a_numeric_target():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    truth = 50 + 10 * X[:, 0] + rng.normal(size=600)
    is_wrong = np.arange(600) % 100 == 0
    audit = audit_dataset(X, np.where(is_wrong, 10 * truth, truth))
    assert_array_equal(audit["label_error_score"] > 0.9, is_wrong)
    assert_allclose(audit["suggested_label"].filter(is_wrong), truth[is_wrong], atol=5)


def test_a_raw_frame_without_labels():
    X, _, _ = make_noisy_blobs(100)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "colour": ["red", "blue"] * 50})
    frame.loc[3, "a"], frame.loc[7, "b"] = 900, None
    frame = pd.concat([frame, frame[7:8]]).assign(id=range(101))
    audit = audit_dataset(frame)
    assert audit["novelty_score"].arg_max() == 3
    assert audit.drop_nulls("duplicate_of").select("row", "duplicate_of").rows() == [(100, 7)]
    assert audit.null_count().row(0) == (0, 101, 101, 0, 100, 101)


def test_passengers_who_match_by_chance_are_not_duplicates(data_file):
    table = read_table(data_file("titanic.csv"))
    assert audit_dataset(table.drop("survived"), table["survived"])["duplicate_of"].count() == 0


def test_documents_and_sparse_rows():
    rng = np.random.default_rng(0)
    y = np.arange(120) % 3
    words = rng.integers(12, size=(120, 5)) + 12 * y[:, None]
    documents = [" ".join(f"w{word}x" for word in row) for row in words]
    matrix = sp.csr_array((np.ones(600), words.ravel() * 50, np.arange(0, 601, 5)), (120, 2000))
    y[5] = 0
    for X in documents, pl.Series(documents), matrix:
        audit = audit_dataset(X, y)
        assert audit["label_error_score"].arg_max() == 5
        assert audit["suggested_label"][5] == 2
    assert audit_dataset([*documents, "zebra"])["novelty_score"].arg_max() == 120


def test_an_outlier_outside_the_leading_components_of_wide_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 10)) @ rng.normal(size=(10, 400))
    X[9] += 4 * rng.normal(size=400)
    assert audit_dataset(X)["novelty_score"].arg_max() == 9


def test_a_sample_is_searched_in_a_large_table_and_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr(dataset, "MAX_SEARCHED_ROWS", 1000)
    X, truth, y = make_noisy_blobs(20_000)
    X[1:15] += 30
    y[1:15] = truth[1:15] = 9
    tracemalloc.start()
    audit = audit_dataset(X, y, task="classification", n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # 1,000 x 20,000 distances would take 160 MB
    assert measure_precision(audit, y != truth) > 0.97
    assert audit["label_error_score"][1:15].max() < 0.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("feature_count", [2, 200])
@pytest.mark.parametrize("y", [[0, 0, 0, 0], [0, 1, 2, 3], [0.5] * 4, ["a", "a", "a", "b"]])
def test_degenerate_tables_give_finite_scores(feature_count, y):
    for X in np.ones((4, feature_count)), np.eye(4, feature_count)[[0, 0, 1, 2]]:
        scores = audit_dataset(X, y).select("label_error_score", "novelty_score", "shapley_value")
        assert np.isfinite(scores.to_numpy()).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": [[1.0]]}, "only 1"),
        ({"y": [0, 1]}, "inconsistent numbers"),
        ({"y": ["a", None, "b"]}, "row 1 holds None"),
        ({"task": "ranking"}, "task must be"),
        ({"n_neighbors": 0}, "n_neighbors must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        audit_dataset(**{"X": np.eye(3)} | arguments)


def test_redrawn_intents_are_found(data_file):
    data, rng = np.load(data_file("banking77_minilm.npz")), np.random.default_rng(0)
    truth = np.unique(data["y"], return_inverse=True)[1]
    is_wrong = rng.permutation(len(truth)) < len(truth) // 20
    y = np.where(is_wrong, (truth + rng.integers(1, 77, len(truth))) % 77, truth)
    assert measure_precision(audit_dataset(data["X"], y), is_wrong) > 0.93


def test_a_column_name_in_place_of_the_targets_is_refused():
    with pytest.raises(ValueError, match="not the name 'label'"):
        audit_dataset(np.eye(9), "label")
