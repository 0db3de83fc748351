import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from benchmarks.corpora import CORPORA
from nearkin import TextClassifier
from nearkin.learn.text import space


@pytest.mark.parametrize(
    ("name", "file", "min_accuracy"),
    [
        ("R8", "r8-train-all-terms.txt", 0.965),
        ("SMS", "SMSSpamCollection.tsv", 0.983),
        ("waimai", "waimai_10k.csv", 0.89),
    ],
)
def test_defaults_are_accurate_on_public_corpora(data_file, name, file, min_accuracy):
    data_file(file)
    corpus = CORPORA[name]()
    assert TextClassifier().fit(*corpus[:2]).score(*corpus[2:]) >= min_accuracy


def test_a_given_k_is_plain_knn_on_the_transformed_rows(corpus):
    train, labels, test, _ = corpus
    model = TextClassifier(7, weights="uniform").fit(train, labels)
    assert (model.n_neighbors_, model.centre_share_, model.curve_) == (7, 0, None)
    rows, queries = (model.transform(texts).toarray().astype(float) for texts in (train, test))
    for query, shares in zip(queries, model.predict_proba(test), strict=True):
        nearest = np.argsort(-rows @ query)[:7]
        np.testing.assert_allclose(shares, (labels[nearest, None] == model.classes_).mean(axis=0))


def test_predict_is_the_top_probability(text_model, corpus):
    shares = text_model.predict_proba(corpus[2])
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    assert (text_model.predict(corpus[2]) == text_model.classes_[shares.argmax(axis=1)]).all()
    assert text_model.score(*corpus[2:]) > 0.85


def test_threads_and_batches_do_not_change_the_answers(text_model, corpus):
    expected = text_model.predict_proba(corpus[2])
    alone = clone(text_model).set_params(n_jobs=3).fit(*corpus[:2])
    np.testing.assert_array_equal(alone.predict_proba(corpus[2]), expected)
    np.testing.assert_array_equal(text_model.predict_proba(corpus[2][5:6])[0], expected[5])


@pytest.mark.parametrize("settings", [{}, {"n_neighbors": 1}, {"centre_share": 1}])
def test_no_known_term_gives_the_priors(corpus, settings):
    model = TextClassifier(**settings).fit(*corpus[:2])
    priors = np.unique(corpus[1], return_counts=True)[1] / len(corpus[1])
    texts = ["", "art1", None, "unheard 未见", "?!"]
    np.testing.assert_allclose(model.predict_proba(texts)[[0, 2, 3, 4]], [priors] * 4)
    assert model.predict(texts).tolist() == ["sport", "art", "sport", "sport", "sport"]
    assert model.predict([""]).tolist() == ["sport"]


def test_documents_that_share_no_term_have_no_vote():
    model = TextClassifier(4, weights="uniform").fit(["red", "b", "c", ""], [0, 1, 1, 1])
    assert model.predict_proba(["red"]).tolist() == [[1, 0]]


def test_tied_documents_share_the_vote_in_any_order():
    for labels in ("aaabbbbb", "bbbbbaaa"):
        model = TextClassifier(1).fit(["same words"] * 8, list(labels))
        np.testing.assert_allclose(model.predict_proba(["same"]), [[3 / 8, 5 / 8]])


@pytest.mark.parametrize(("tie_break", "winner"), [("nearest", "b"), ("lowest", "a")])
def test_split_votes_follow_tie_break(tie_break, winner):
    model = TextClassifier(2, weights="uniform", tie_break=tie_break)
    assert model.fit(["cat", "cat dog owl"], ["b", "a"]).predict(["cat"])[0] == winner


def test_terms_that_tell_the_classes_apart_weigh_more():
    texts = [f"{'yes' if n % 2 else 'no'} {'left' if n % 4 < 2 else 'right'}" for n in range(40)]
    model = TextClassifier().fit(texts, np.arange(40) % 2)
    weights = dict(zip(model.terms_, model.term_weights_, strict=True))
    assert weights["yes"] > 3 * weights["left"] > 0
    assert {label: top[0][0] for label, top in model.top_terms(1).items()} == {0: "no", 1: "yes"}


def test_a_few_documents_in_mixed_scripts():
    texts = [
        "很好吃，送餐快",
        "太难吃了",
        "Great pizza",
        "awful pizza",
        "おいしいです",
        "まずいです",
    ]
    model = TextClassifier().fit(texts, ["good", "bad"] * 3)
    queries = ["真好吃", "有点难吃", "ＧＲＥＡＴ", "Awful!", "とてもおいしい", "まずかった"]
    assert model.predict(queries).tolist() == ["good", "bad"] * 3


def test_one_document_or_one_class(corpus):
    assert TextClassifier().fit(["hello"], ["x"]).predict(["hello", "?"]).tolist() == ["x", "x"]
    model = TextClassifier().fit(corpus[0], ["x"] * len(corpus[0]))
    assert model.predict_proba(["art1"]).tolist() == [[1]]


def test_a_corpus_of_mostly_empty_documents():
    model = TextClassifier().fit(["word"] + [""] * 49, [1] + [0] * 49)
    assert model.predict(["word", ""]).tolist() == [1, 0]


def test_held_out_scores_do_not_see_their_own_labels(corpus):
    noise = np.random.default_rng(0).integers(2, size=len(corpus[0]))
    assert TextClassifier().fit(corpus[0], noise).curve_.plain.max() < 0.62


def test_a_group_is_held_out_whole(corpus):
    texts, groups = np.repeat(corpus[0][:100], 3), np.repeat(np.arange(100), 3)
    texts = [f"{text} part{index % 3}" for index, text in enumerate(texts)]
    noise = np.random.default_rng(0).integers(2, size=100)[groups]
    assert TextClassifier().fit(texts, noise).curve_.plain.max() > 0.9
    assert TextClassifier().fit(texts, noise, groups).curve_.plain.max() < 0.68


def test_class_weights_reach_the_votes_and_the_priors(text_model, corpus):
    balanced = clone(text_model).set_params(class_weight="balanced").fit(*corpus[:2])
    np.testing.assert_allclose(balanced.predict_proba([""]), 1 / 3)
    assert balanced.predict_proba(["w1 w2"])[0, 0] > text_model.predict_proba(["w1 w2"])[0, 0]
    muted = clone(text_model).set_params(class_weight={"art": 0}).fit(*corpus[:2])
    assert not muted.predict_proba([*corpus[2], "art1"])[:, 0].any()


def test_centroids_leave_out_low_energy_terms_of_a_large_table(monkeypatch, corpus):
    monkeypatch.setattr(space, "_MAX_COEFFICIENTS", 3 * 60)
    model = TextClassifier(centre_share=1).fit(*corpus[:2])
    assert model._space.centroids.coefficients.shape == (61, 3)
    assert model.score(*corpus[2:]) > 0.85
    assert model.term_weights_.min() > 0


@pytest.mark.parametrize("label", ["art", "magic"])
def test_partial_fit_makes_new_terms_count(corpus, label):
    model = TextClassifier(centre_share=0.9).fit(*corpus[:2])
    assert model.predict(["quidditch"])[0] == "sport"
    model.partial_fit(["w1 w2 quidditch broom art3"], [label])
    assert model.predict(["quidditch"])[0] == label
    assert model.explain(["broom"])[0].indices.tolist() == [300]


def test_partial_fit_equals_one_fit_with_the_same_settings(corpus):
    train, labels, test, _ = corpus
    whole = TextClassifier(5, weights="distance").fit(train, labels)
    parts = clone(whole).partial_fit(train[:200], labels[:200])
    parts.partial_fit(train[200:], labels[200:])
    np.testing.assert_array_equal(parts.predict_proba(test), whole.predict_proba(test))


def test_partial_fit_chooses_again_once_the_documents_have_doubled(corpus):
    train, labels = corpus[:2]
    model = TextClassifier().fit(train[:20], labels[:20], groups=np.arange(20) // 2)
    assert model.partial_fit(train[20:35], labels[20:35]).curve_ is None
    assert model.partial_fit(train[35:], labels[35:]).curve_ is not None


def test_a_declared_class_keeps_an_empty_column():
    model = TextClassifier().partial_fit(["red", "blue"], ["a", "c"], classes=["a", "b", "c"])
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert not model.predict_proba(["red", ""])[:, 1].any()


def test_a_refused_batch_leaves_the_model_as_it_was():
    model = TextClassifier().fit(["red", "blue"], ["a", "b"])
    with pytest.raises(ValueError, match="Cannot mix text and numbers"):
        model.partial_fit(["green"], [3])
    assert model.documents_ == ["red", "blue"]
    assert model.predict(["blue"])[0] == "b"


@pytest.mark.parametrize(
    ("settings", "texts", "labels", "message"),
    [
        ({}, ["", "?"], [0, 1], "No document holds a word"),
        ({}, ["a", "b"], [0], "inconsistent numbers"),
        ({}, ["a", "b"], [0.5, 1.5], "Unknown label type"),
        ({}, ["a", "b"], [[0, 1], [1, 0]], "1d array"),
        ({"n_neighbors": 0}, ["a", "b"], [0, 1], "n_neighbors"),
        ({"centre_share": 2}, ["a", "b"], [0, 1], "centre_share"),
        ({"class_weight": {0: 0, 1: 0}}, ["a", "b"], [0, 1], "0 for every document"),
    ],
)
def test_bad_training_input_is_refused(settings, texts, labels, message):
    with pytest.raises(ValueError, match=message):
        TextClassifier(**settings).fit(texts, labels)


def test_more_neighbours_than_documents_is_refused():
    with pytest.raises(ValueError, match="n_neighbors = 3, n_samples_fit = 2"):
        TextClassifier(3).fit(["a", "b"], [0, 1]).predict(["a"])


@pytest.mark.parametrize("method", ["predict", "predict_proba", "explain", "transform"])
def test_an_unfitted_model_says_so(method):
    with pytest.raises(NotFittedError):
        getattr(TextClassifier(), method)(["a"])


def test_it_works_in_scikit_learns_tools(text_model, corpus):
    pipeline = make_pipeline(TextClassifier(weights="uniform"))
    search = GridSearchCV(pipeline, {"textclassifier__n_neighbors": np.array([1, 9])}, cv=2)
    assert search.fit(*corpus[:2]).score(*corpus[2:]) > 0.8
    copy = pickle.loads(pickle.dumps(text_model))
    np.testing.assert_array_equal(
        copy.predict_proba(corpus[2]), text_model.predict_proba(corpus[2])
    )
