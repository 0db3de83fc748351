"""Labels come back in the type that they were given in."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import nearkin

ROWS = np.array([[0.0], [0.1], [0.2], [5.0], [5.1], [5.2]])
CODES = np.repeat([0, 1], 3)


@pytest.mark.parametrize(
    "name",
    [
        "AutoKNNClassifier",
        "KNeighborsClassifier",
        "RadiusNeighborsClassifier",
        "NearestCentroid",
        "PrototypeClassifier",
        "TextClassifier",
    ],
)
@pytest.mark.parametrize(
    ("labels", "dtype"),
    [(CODES + 2**53, "Int64"), (CODES > 0, "boolean"), (CODES > 0, "category"), (CODES > 0, bool)],
)
def test_pandas_labels_keep_their_type(name, labels, dtype):
    X = ["red apple"] * 3 + ["blue sky"] * 3 if name == "TextClassifier" else ROWS
    model = getattr(nearkin, name)().fit(X, pd.Series(labels, dtype=dtype))
    assert_array_equal(model.predict(X), labels, strict=True)


def test_a_frame_of_nullable_labels_keeps_its_type():
    labels = np.column_stack([CODES, 7 - CODES])
    model = nearkin.KNeighborsClassifier(1).fit(ROWS, pd.DataFrame(labels, dtype="Int64"))
    assert_array_equal(model.predict(ROWS), labels, strict=True)


@pytest.mark.parametrize("dtype", ["Int64", "boolean"])
def test_a_missing_nullable_label_is_refused(dtype):
    with pytest.raises(ValueError, match="NaN"):
        nearkin.KNeighborsClassifier().fit(ROWS, pd.Series([0, 0, 0, 1, 1, None], dtype=dtype))


CLASSIFIERS = [
    "AutoKNNClassifier",
    "KNeighborsClassifier",
    "NearestCentroid",
    "PrototypeClassifier",
]


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize(
    "labels",
    [pd.Series(CODES + 5, dtype=object), pd.cut(pd.Series(ROWS[:, 0]), 2)],
    ids=["int", "cut"],
)
def test_whole_numbers_as_objects_and_bins_are_labels(name, labels, tmp_path):
    nearkin.save(getattr(nearkin, name)().fit(ROWS, labels), tmp_path / "model")
    model = nearkin.load(tmp_path / "model")
    assert model.predict(ROWS).tolist() == labels.tolist()
    assert model.score(ROWS, labels) == 1


@pytest.mark.parametrize("name", [*CLASSIFIERS, "RadiusNeighborsClassifier", "TextClassifier"])
@pytest.mark.parametrize("labels", [["a", np.nan, "b"] * 2, [1, "1"] * 3, ("a", None, "b") * 2])
def test_missing_or_mixed_labels_in_a_list_are_refused(name, labels):
    X = ["red apple"] * 3 + ["blue sky"] * 3 if name == "TextClassifier" else ROWS
    with pytest.raises(ValueError, match="row 1 holds"):
        getattr(nearkin, name)().fit(X, labels)


@pytest.mark.parametrize("make_labels", [list, pl.Series])
def test_one_long_label_does_not_widen_the_others(make_labels):
    labels = make_labels(["a"] * 5 + ["b" * 3000])
    predicted = nearkin.KNeighborsClassifier(1).fit(ROWS, labels).predict(ROWS)
    assert predicted.tolist() == list(labels)
    assert predicted.nbytes < 100
