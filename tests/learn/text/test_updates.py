"""Removing, replacing, filtering and searching documents."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearkin
from nearkin import TextClassifier
from tests import oracle
from tests.io.saved_models import SAMPLE_DIRECTORY


def count_topics(texts):
    return [[text.count(topic) for topic in ("art", "food", "sport", "w1")] for text in texts]


@pytest.mark.parametrize("encoder", [None, count_topics])
def test_removing_and_replacing_equal_a_fresh_fit(corpus, encoder):
    texts, labels, queries, _ = corpus
    params = {"n_neighbors": 3, "weights": "distance", "centre_share": 0, "encoder": encoder}
    model = TextClassifier(**params).partial_fit([], []).partial_fit([""], ["art"], row_ids=[0])
    model.partial_fit([*texts[:49], "secret"], [*labels[:49], "other"], row_ids=range(50))
    model.partial_fit(texts[49:60], labels[49:60], row_ids=range(49, 60)).remove(row_ids=range(10))
    expected = TextClassifier(**params).fit(texts[10:60], labels[10:60])
    assert (model.documents_, model.terms_) == (expected.documents_, expected.terms_)
    assert_array_equal(model.classes_, expected.classes_)
    assert_array_equal(model.predict_proba(queries), expected.predict_proba(queries))
    (explanation,) = model.explain(queries[:1])
    assert_array_equal(explanation.row_ids, explanation.indices + 10)


def test_a_model_may_lose_its_last_document_and_learn_again(corpus):
    texts, labels, queries, _ = corpus
    model = TextClassifier().fit(texts[:60], labels[:60], groups=np.arange(60) // 2)
    assert set(model.remove(range(1, 60)).predict(queries)) == {labels[0]}
    file = io.BytesIO()
    nearkin.save(model.remove([0]), file)
    model = nearkin.load(io.BytesIO(file.getvalue()))
    with pytest.raises(ValueError, match="holds no document"):
        model.predict(queries)
    assert model.partial_fit(texts, labels).score(*corpus[2:]) > 0.85
    assert model.row_ids_[0] == 60


def test_kneighbors_matches_the_oracle(text_model, corpus):
    rows, queries = (text_model.transform(texts).toarray() for texts in (corpus[0], corpus[2][:20]))
    mask = np.arange(300) % 3 == 0
    for options, allowed in ({}, np.arange(300)), ({"row_filter": mask}, np.flatnonzero(mask)):
        distances, indices = text_model.kneighbors(corpus[2][:20], 4, **options)
        expected = oracle.kneighbors(rows[allowed], queries, 4, oracle.cosine)
        assert_allclose(distances, expected[0], atol=1e-12)
        assert_array_equal(indices, allowed[expected[1]])
    assert (text_model.kneighbors(return_distance=False) != np.arange(300)[:, None]).all()
    with pytest.raises(ValueError, match="Only 0 training rows pass"):
        text_model.kneighbors(["art"], 1, row_ids=[])


def test_a_filter_gives_no_vote_to_other_documents_or_classes(text_model, corpus):
    mask = corpus[1] != "sport"
    queries = [*corpus[2], ""]
    probabilities = text_model.predict_proba(queries, row_filter=mask)
    assert not probabilities[:, 2].any()
    assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities[-1, 0] == pytest.approx(np.mean(corpus[1][mask] == "art"))
    explanations = text_model.explain(queries, row_ids=np.flatnonzero(mask))
    assert all(mask[explanation.indices].all() for explanation in explanations)
    assert_array_equal([one.probabilities for one in explanations], probabilities)
    assert set(text_model.predict(queries, row_ids=[0])) == {corpus[1][0]}


def test_a_model_of_format_1_keeps_learning():
    model = nearkin.load(SAMPLE_DIRECTORY / "format-1" / "text-grouped.nearkin")
    model.remove([0]).partial_fit(["an ocean"], ["wet"])
    assert model.explain(["ocean"])[0].row_ids.tolist() == [72]
