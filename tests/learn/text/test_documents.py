import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp

from nearkin.learn.text.classifier import check_documents

CELLS = ["one", None, "三"]


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        iter,
        lambda values: np.array(values, object),
        lambda values: np.array(values, object)[:, None],
        lambda values: np.array([value or "" for value in values]),
        lambda values: [value or np.nan for value in values],
        lambda values: pd.Series(values, index=[7, 3, 5]),
        lambda values: pd.Series(values, dtype="string"),
        lambda values: pd.Series(values, dtype="category"),
        lambda values: pd.DataFrame({"text": values}),
        lambda values: pd.DataFrame(values),
        pl.Series,
        lambda values: pl.DataFrame({"text": values}),
    ],
)
def test_any_container_of_strings_gives_plain_strings(make):
    documents = check_documents(make(CELLS))
    assert documents == ["one", "", "三"]
    assert set(map(type, documents)) == {str}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("one string", "not one str"),
        (None, "not one NoneType"),
        ({"a", "b"}, "not one set"),
        ([], "no documents"),
        (["a", b"b"], "Document 1 is of type bytes"),
        ([["a", "b"]], "Document 0 is of type list"),
        (np.zeros(3), "Document 0 is of type float64"),
        (pl.DataFrame({"a": ["x"], "b": ["y"]}), "2 columns"),
        (sp.eye_array(3, format="csr"), "3 columns"),
    ],
)
def test_other_input_is_refused_with_the_cause(given, message):
    with pytest.raises(ValueError, match=message):
        check_documents(given)
