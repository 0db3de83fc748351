"""Free text beside other columns."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import nearkin
from nearkin import AutoKNNClassifier

DATA = Path(__file__).parent / "inputs" / "text_and_numbers.csv"


def test_evaluate_uses_a_comment_with_the_numbers(shell):
    result = shell.evaluate(DATA)
    assert result["features"] == ["comment", "price", "days"]
    assert result["accuracy"] > 0.93


def test_a_saved_model_reads_new_text_and_explains_by_its_column(tmp_path):
    table = pl.read_csv(DATA)
    X, y = table.drop("returned"), table["returned"]
    nearkin.save(AutoKNNClassifier().fit(X[50:], y[50:]), tmp_path / "model")
    model = nearkin.load(tmp_path / "model")
    assert model.score(X[:50].with_columns(pl.col("comment").str.to_uppercase()), y[:50]) > 0.9
    assert model.feature_ranking_[0][0] == "comment"
    assert len(model.predict(X[:2].with_columns(comment=pl.Series([None, "unseen"])))) == 2
    (why,) = model.explain(X[:1])
    assert model.training_rows(why.indices)["comment"] == X[50:]["comment"][why.indices].to_list()


@pytest.mark.parametrize("template", ["Doe, Mr. John {} Smith", "a.b.{}@mail.example.org", "{} x"])
def test_names_and_codes_are_still_set_aside(template):
    rng = np.random.default_rng(0)
    names = [template.format("".join(rng.choice(list("ABCDEFGH"), 6))) for _ in range(60)]
    X = pl.DataFrame({"who": names, "size": rng.normal(size=60)})
    assert list(AutoKNNClassifier().fit(X, X["size"] > 0).set_aside_) == ["who"]
