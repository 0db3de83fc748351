import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from scipy.stats import rankdata
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin.columns import SCALES, ColumnEncoder, as_table
from nearkin.columns.table import conform_table

DAYS = [datetime.datetime(1970, 1, day) for day in (2, 3, 5)]
MIXED = {
    "colour": ["red", "blue", None, "red"],
    "size": [1, None, 3, 8],
    "ripe": [True, False, None, True],
    "picked": [DAYS[0], None, *DAYS[1:]],
}
ENCODED = [[1, 1, 1, 0, 1, 0], [3, 0, 2, 1, 0, 0], [3, 1, 2, 0, 0, 1], [8, 1, 4, 0, 1, 0]]


@parametrize_with_checks([ColumnEncoder()])
def test_follows_the_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "make",
    [
        pl.DataFrame,
        pd.DataFrame,
        lambda data: pl.DataFrame(data).cast({"picked": pl.Date, "colour": pl.Categorical}),
        lambda data: pd.DataFrame(data).convert_dtypes(),
        lambda data: pd.DataFrame(data).astype({"colour": "category"}),
        lambda data: pd.DataFrame(data).astype(object),
        lambda data: pd.DataFrame(data).convert_dtypes().to_numpy(),
        lambda data: [list(row) for row in zip(*data.values(), strict=True)],
    ],
)
def test_every_container_gives_the_same_rows(make):
    encoder = ColumnEncoder("none")
    assert_array_equal(encoder.fit_transform(make(MIXED)), ENCODED)
    assert encoder.type_names_ == ["categorical", "numeric", "boolean", "date"]
    assert encoder.get_source_indices().tolist() == [1, 2, 3, 0, 0, 0]


def test_columns_match_by_name_and_extras_are_ignored():
    encoder = ColumnEncoder("none").fit(pl.DataFrame(MIXED))
    shuffled = pd.DataFrame({"extra": [[1]] * 4} | dict(reversed(MIXED.items())))
    assert_array_equal(encoder.transform(shuffled), ENCODED)
    with pytest.raises(ValueError, match='lacks: "size"'):
        encoder.transform(shuffled.drop(columns="size"))


def test_a_few_rows_may_hide_a_columns_type():
    train = pl.DataFrame(MIXED | {"colour": ["1", "b", "b", "1"]})
    encoder = ColumnEncoder("none").fit(train)
    row = pl.DataFrame({"colour": [1.0], "size": [None], "ripe": ["false"], "picked": "1970-01-11"})
    assert encoder.transform(row).tolist() == [[3, 0, 10, 1, 0]]
    with pytest.raises(ValueError, match=r'"size" was numeric.*"4o" is not a number'):
        encoder.transform(row.with_columns(size=pl.lit("4o")))


def test_an_unseen_category_is_equally_far_from_all():
    encoder = ColumnEncoder().fit(pl.DataFrame({"a": ["x", "y", "x"]}))
    assert not encoder.transform(pl.DataFrame({"a": ["z", None]})).any()


def test_only_common_categories_get_a_column(caplog):
    cells = [f"c{number}" for number in range(300)] * 3 + ["c299"]
    encoder = ColumnEncoder().fit(pl.DataFrame({"a": cells}))
    assert len(encoder.categories_[0]) == 200
    assert "c299" in encoder.categories_[0]
    assert "300 categories" in caplog.text


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ("none", lambda X: X),
        ("standard", StandardScaler().fit_transform),
        ("minmax", MinMaxScaler().fit_transform),
        ("rank", lambda X: (rankdata(X, axis=0) - 0.5) / len(X)),
    ],
)
def test_scalings(scale, expected):
    X = np.random.default_rng(0).exponential(size=(90, 3)).round(1)
    X[:, 1] = 0.1
    X.flags.writeable = False
    assert_allclose(ColumnEncoder(scale).fit_transform(X), expected(X), atol=1e-12)


@pytest.mark.parametrize("scale", ["standard", "minmax", "rank", "blend"])
@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_scaling_ignores_the_unit(scale, unit):
    X = np.random.default_rng(0).exponential(size=(50, 2))
    encoder = ColumnEncoder(scale)
    assert_allclose(encoder.fit_transform(X * unit), encoder.fit_transform(X))


@pytest.mark.parametrize("scale", SCALES)
def test_wide_sparse_rows_stay_sparse_at_the_same_distances(scale):
    X = sp.random(30, 1100, density=0.05, format="csr", random_state=0)
    rows = ColumnEncoder(scale).fit_transform(X)
    assert rows.nnz == X.nnz
    assert_allclose(pdist(rows.toarray()), pdist(ColumnEncoder(scale).fit_transform(X.toarray())))


def test_columns_set_aside_are_neither_stored_nor_needed(caplog):
    frame = pl.DataFrame(
        {"name": [f"secret{n}" for n in range(30)], "none": [None] * 30, "x": np.arange(30) / 7}
    )
    encoder = ColumnEncoder().fit(frame)
    assert list(encoder.set_aside_) == ["name", "none"]
    assert 'Setting aside column "name"' in caplog.text
    assert "secret" not in repr(vars(encoder))
    assert_array_equal(encoder.transform(frame.select("x")), encoder.transform(frame))


def test_a_restricted_encoder_gives_the_same_columns():
    frame = pl.DataFrame(MIXED)
    encoder = ColumnEncoder("rank").fit(frame)
    fewer = encoder.select_columns(np.array([True, False, True, False]))
    rows = fewer.transform(frame.select("ripe", "colour"))
    assert_array_equal(rows, encoder.transform(frame)[:, [1, 3, 4, 5]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1.0, 2.0], "b": [0.0, np.inf]}, '"b" holds infinity, first at row index 1'),
        ({"a": [None, None]}, "No column is left"),
        ({"a": [[1], [2, 3]]}, "not numeric vectors of one length"),
        ({"a": [{"b": 1}]}, "holds records"),
        ({"a": []}, "empty"),
    ],
)
def test_bad_input_names_its_cause(data, message):
    with pytest.raises(ValueError, match=message):
        ColumnEncoder().fit(pl.DataFrame(data))


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_a_long_column_of_text_is_read_like_a_short_one(dtype):
    short = pl.DataFrame({"a": ["y", None, "x", "", "y"]}, {"a": dtype})
    encoder = ColumnEncoder().fit(short)
    assert_allclose(
        encoder.transform(pl.concat([short] * 500)), np.tile(encoder.transform(short), (500, 1))
    )


def test_a_table_of_many_blocks_is_standardised_as_a_whole():
    X = np.sort(np.random.default_rng(0).lognormal(size=(150_000, 3)), axis=0)
    assert_allclose(ColumnEncoder().fit_transform(X), (X - X.mean(0)) / X.std(0), atol=1e-9)


def test_numbers_of_any_width_and_their_missing_values_are_read_together():
    types = {"a": "Int8", "b": "Float32", "c": "UInt64", "d": "Int64"}
    cells = {"a": [1, None], "b": [None, 0.5], "c": [2**63, None], "d": [2**40 + 1, -1]}
    expected = np.array(list(cells.values()), float).T
    for frame in (
        pl.DataFrame(cells, {name: getattr(pl, kind) for name, kind in types.items()}),
        pd.DataFrame({name: pd.array(cells[name], kind) for name, kind in types.items()}),
    ):
        np.testing.assert_array_equal(as_table(frame).values, expected)
        np.testing.assert_array_equal(
            conform_table(frame, [None] * 2, ["d", "c"]).values, expected[:, :1:-1]
        )
