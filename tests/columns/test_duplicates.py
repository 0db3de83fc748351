import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp

from nearkin.columns.duplicates import find_copies


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("feature_count", [1, 5, 300])
def test_repeated_measurements_are_copies(feature_count, convert):
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(size=(200, feature_count)), rng.integers(2, size=200)
    indices = np.append(np.arange(200), [5, 7, 7])
    assert find_copies(convert(rows), labels) is None
    assert find_copies(convert(rows[indices]), labels[indices]).tolist() == indices.tolist()


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("row_count", [300, 3000, 30_000])
def test_equal_rows_of_discrete_columns_are_independent(row_count, one_hot):
    rows = np.random.default_rng(0).integers(4, size=(row_count, 5))
    labels = (rows.sum(axis=1) > 7).astype(int)
    rows = np.eye(4)[rows].reshape(row_count, -1) if one_hot else rows.astype(float)
    assert find_copies(rows, labels) is None


def test_an_oversampled_class_is_found_in_a_discrete_table():
    rng = np.random.default_rng(0)
    rows, labels = rng.integers(6, size=(2000, 5)).astype(float), np.arange(2000) < 100
    indices = np.append(np.arange(2000), np.repeat(np.arange(100), 7))
    assert find_copies(rows, labels.astype(int)) is None
    assert find_copies(rows[indices], labels[indices].astype(int)) is not None


@pytest.mark.parametrize("step", [1, 5, 50])
def test_equal_pixels_of_the_skin_table_are_independent(data_file, step):
    table = pl.read_csv(data_file("skin.csv.gz")).to_numpy()[::step]
    assert find_copies(table[:, :3].astype(float), table[:, 3]) is None


def test_repeats_of_the_most_common_values_are_independent_despite_derived_columns():
    rng = np.random.default_rng(0)
    a, b = rng.lognormal(3, 1.2, (2, 2000)).round()
    rows = np.column_stack([a, b, a + b, a * b])
    assert find_copies(rows, np.zeros(2000, int)) is None
