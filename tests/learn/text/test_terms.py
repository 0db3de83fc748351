from collections import Counter

import numpy as np
import pytest

from nearkin import TextClassifier
from nearkin.learn.text import terms as terms_module
from nearkin.learn.text.terms import Vocabulary, tokenize


def list_terms(text):
    tokens = tokenize([text])
    return tokens.get_strings(np.arange(len(tokens.hashes)))


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("Hello, big_world!", ["hello", "big", "world"]),
        ("好吃的", ["好", "好吃", "吃", "吃的", "的"]),
        ("好，吃", ["好", "吃"]),
        ("新iPhone很好", ["新", "iphone", "很", "很好", "好"]),
        ("すし・寿", ["す", "すし", "し", "寿"]),
        ("ดี", ["ด", "ดี", "ี"]),
        ("𠮷野", ["𠮷", "𠮷野", "野"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("£250 mp3 3d", ["£", "250", "###", "mp3", "3d"]),
        ("ok❤️👍", ["ok", "❤", "👍"]),
        ("a\x00b\ud800c", ["a", "b", "c"]),
        ("C++, C# a+b #1", ["c++", "c#", "a", "b", "1", "#"]),
        ("ok:) :-( ;D", ["ok", ":)", ":-(", ";d"]),
        ("http://a x:done :", ["http", "a", "x", "done"]),
        (" ?! ", []),
        ("", []),
    ],
)
def test_text_is_tokenized_into_terms(text, terms):
    assert list_terms(text) == terms


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("ＷｉＦｉ　５Ｇ", "wifi 5g"),
        ("ｶﾀｶﾅ", "カタカナ"),
        ("İzmir ISPARTA", "izmir \u0131sparta"),
        ("STRASSE", "Straße"),
        ("cafe\u0301", "café"),
    ],
)
def test_width_case_and_composition_do_not_matter(one, other):
    assert tokenize([one]).hashes.tolist() == tokenize([other]).hashes.tolist() != []


def test_version_1_keeps_its_rules():
    tokens = tokenize(["C++ :) İz"], version=1)
    assert tokens.get_strings(np.arange(len(tokens.hashes))) == ["c", "i\u0307z"]


def test_small_classes_match_on_word_prefixes():
    texts = [f"{word} {number}" for number in range(20) for word in ("refunded", "delivery")]
    model = TextClassifier().fit(texts, ["money", "parcel"] * 20)
    assert {"ref*", "refun*", "refunded"} <= set(model.terms_)
    assert model.predict(["refunds", "delivered"]).tolist() == ["money", "parcel"]


def test_a_term_never_spans_two_documents():
    tokens = tokenize(["ab", "cd", "", "好", "吃"])
    assert tokens.offsets.tolist() == [0, 1, 2, 2, 3, 4]
    assert tokens.get_strings(np.arange(4)) == ["ab", "cd", "好", "吃"]


@pytest.mark.parametrize("batch", [50, 1 << 18])
def test_frequencies_match_a_reference_count(monkeypatch, batch):
    monkeypatch.setattr(terms_module, "_BATCH_CHARACTERS", batch)
    rng = np.random.default_rng(0)
    letters = list("abc12 好吃，€")
    texts = ["".join(rng.choice(letters, rng.integers(80))) for _ in range(200)]
    known = Vocabulary.build(texts[:100])
    assert sorted(known.terms) == sorted({t for text in texts[:100] for t in list_terms(text)})
    expected = np.zeros((len(texts), len(known.terms)))
    for row, text in enumerate(texts):
        for term, count in Counter(list_terms(text)).items():
            if term in known.terms:
                expected[row, known.terms.index(term)] = 1 + np.log(count)
    np.testing.assert_allclose(known.compute_frequencies(texts, 2).toarray(), expected, rtol=1e-6)


def test_the_order_of_documents_does_not_change_the_columns(corpus):
    assert Vocabulary.build(corpus[0]).terms == Vocabulary.build(corpus[0][::-1]).terms
