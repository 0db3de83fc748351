import numpy as np
import pytest

from nearkin import TextClassifier


def test_the_votes_shown_add_up_to_the_answer(text_model, corpus):
    texts = corpus[2]
    answers = text_model.explain(texts), text_model.predict(texts), text_model.predict_proba(texts)
    for explanation, label, shares in zip(*answers, strict=True):
        assert explanation.prediction == label != explanation.rival
        by_documents = explanation.vote_shares @ (
            explanation.labels[:, None] == text_model.classes_
        )
        np.testing.assert_allclose(by_documents + explanation.centre_shares, shares)
        np.testing.assert_array_equal(explanation.probabilities, shares)
        assert explanation.centre_shares.sum() == pytest.approx(0.5)


def test_the_terms_shown_add_up_to_the_centroid_vote(text_model, corpus):
    for explanation in text_model.explain(corpus[2]):
        shares = dict(zip(text_model.classes_, explanation.centre_shares, strict=True))
        pulls = [pull for _, pull in explanation.centre_terms]
        ratio = shares[explanation.prediction] / shares[explanation.rival]
        assert sum(pulls) + explanation.centre_lean == pytest.approx(np.log(ratio), abs=1e-4)
        assert pulls == sorted(pulls, key=abs, reverse=True)


def test_neighbours_are_the_nearest_documents_with_their_shared_terms(text_model, corpus):
    train, labels, test, _ = corpus
    similarities = (text_model.transform(test) @ text_model.transform(train).T).toarray()
    for text, explanation, similarity_row in zip(
        test, text_model.explain(test), similarities, strict=True
    ):
        np.testing.assert_allclose(
            explanation.distances, 1 - similarity_row[explanation.indices], atol=1e-6
        )
        np.testing.assert_allclose(
            explanation.distances,
            np.sort(1 - similarity_row)[: len(explanation.indices)],
            atol=1e-6,
        )
        assert explanation.documents == [train[row] for row in explanation.indices]
        assert (explanation.labels == labels[explanation.indices]).all()
        for document, matched in zip(explanation.documents, explanation.matched_terms, strict=True):
            assert set(dict(matched)) == set(text.split()) & set(document.split())
            assert sum(dict(matched).values()) == pytest.approx(1, abs=1e-5)


def test_the_priors_are_named_as_the_reason(text_model):
    for explanation in text_model.explain(["", "unheard"]):
        assert explanation.from_priors
        assert (explanation.documents, explanation.matched_terms, explanation.centre_terms) == (
            [],
            [],
            [],
        )
        assert not explanation.centre_shares.any()
    assert [explanation.from_priors for explanation in text_model.explain(["", "art1"])] == [
        True,
        False,
    ]


def test_centroids_without_a_vote_are_not_shown():
    (explanation,) = TextClassifier(1).fit(["送餐很快", "太慢"], [1, 0]).explain(["很快啊"])
    assert set(dict(explanation.matched_terms[0])) == {"很", "很快", "快"}
    assert (
        explanation.vote_shares.tolist(),
        explanation.centre_terms,
        explanation.centre_lean,
    ) == ([1], [], 0)
