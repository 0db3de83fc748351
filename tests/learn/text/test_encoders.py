import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nearkin
from nearkin import TextClassifier
from nearkin.learn.text.encoders import embed_documents

NAME = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    *("The striker scored a late goal", "Our team won the championship", "A tennis match in Paris"),
    *("Simmer the onions in butter", "Bake the bread for an hour", "A spicy noodle soup"),
]
LABELS = ["sport"] * 3 + ["food"] * 3
QUERIES = ["basketball playoffs", "roasted garlic recipe"]  # no word in common with TEXTS


def count_topics(texts):
    return [[text.count(topic) for topic in ("art", "food", "sport", " ")] for text in texts]


@pytest.fixture(scope="module")
def directory():
    """The real model's directory in the Hub's cache."""
    onnx_encoder = pytest.importorskip("nearkin.learn.text.onnx_encoder", exc_type=ImportError)
    try:
        return onnx_encoder._fetch_from_hub(NAME)
    except ValueError as error:
        pytest.skip(f"{NAME} cannot be had here: {error}")


@pytest.fixture
def offline(monkeypatch):
    """Stand in for the Hub, and return the names that were asked of it."""
    onnx_encoder = pytest.importorskip("nearkin.learn.text.onnx_encoder", exc_type=ImportError)
    asked = []

    def refuse(name, **_):
        asked.append(name)
        raise OSError("no connection")

    monkeypatch.setattr(onnx_encoder.huggingface_hub, "snapshot_download", refuse)
    onnx_encoder.open_encoder.cache_clear()
    return asked


def link_encoder_files(directory, target):
    target.mkdir()
    (target / "model.onnx").symlink_to(directory / "onnx" / "model.onnx")
    (target / "tokenizer.json").symlink_to(directory / "tokenizer.json")
    return target


def test_a_callable_encoder(corpus):
    model = TextClassifier(encoder=count_topics).fit(*corpus[:2])
    assert model.score(*corpus[2:]) > 0.85
    np.testing.assert_allclose(np.linalg.norm(model.transform(corpus[2]), axis=1), 1, rtol=1e-6)
    explanation, blank = model.explain([corpus[2][0], " "])
    assert explanation.vote_shares.sum() + explanation.centre_shares.sum() == pytest.approx(1)
    assert explanation.matched_terms == [[]] * len(explanation.documents) != []
    assert blank.from_priors
    assert model.predict([""])[0] == "sport"
    assert model.top_terms() == {"art": [], "food": [], "sport": []}


def test_partial_fit_encodes_only_the_new_documents():
    seen = []
    model = TextClassifier(1, encoder=lambda texts: seen.extend(texts) or count_topics(texts))
    model.fit(["art", "food"], ["a", "f"]).partial_fit(["sport", ""], ["s", "a"])
    assert seen == ["art", "food", "sport"]
    assert model.predict(["sport sport"])[0] == "s"


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda texts: [[1.0]], "a row of numbers for each of 2"),
        (lambda texts: [[text] for text in texts], "a row of numbers"),
        (lambda texts: [[np.nan]] * len(texts), "NaN"),
        (lambda texts: np.eye(len(texts)), "returned 1 dimensions"),
    ],
)
def test_bad_embeddings_are_refused(encoder, message):
    with pytest.raises(ValueError, match=message):
        TextClassifier(encoder=encoder).fit(["a", "b"], [0, 1]).predict(["a"])


def test_without_an_encoder_no_hub_client_is_even_imported():
    script = (
        "import sys, nearkin; nearkin.TextClassifier(encoder='some/name');"
        "nearkin.TextClassifier().fit(['a', 'b'], [0, 1]).predict(['a']);"
        "assert not {'huggingface_hub', 'onnxruntime'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.onnxruntime
def test_the_real_model_knows_meaning_beyond_shared_words(directory, offline):
    model = TextClassifier(encoder=NAME).fit(TEXTS, LABELS)
    assert model.predict(QUERIES).tolist() == ["sport", "food"]
    assert model.transform(QUERIES).shape == (2, 384)
    assert offline == []  # it is in the cache


@pytest.mark.onnxruntime
def test_an_embedding_does_not_depend_on_its_batch(directory):
    texts = [*TEXTS, "", "very long " * 2000, "half a pair \ud800"]
    alone = np.vstack([embed_documents(NAME, [text], 1, 384) for text in texts])
    np.testing.assert_allclose(embed_documents(NAME, texts, 2), alone, atol=1e-5)


@pytest.mark.onnxruntime
def test_a_relative_directory_is_found_after_saving_and_moving(
    directory, offline, tmp_path, monkeypatch
):
    link_encoder_files(directory, tmp_path / "mini")
    monkeypatch.chdir(tmp_path)
    nearkin.save(TextClassifier(encoder="mini").fit(TEXTS, LABELS), tmp_path / "model")
    monkeypatch.chdir(tmp_path.parent)
    assert nearkin.load(tmp_path / "model").predict(QUERIES).tolist() == ["sport", "food"]
    assert offline == []


@pytest.mark.onnxruntime
def test_a_directory_may_ask_for_first_token_pooling(directory, tmp_path):
    copy = link_encoder_files(directory, tmp_path / "first")
    (copy / "1_Pooling").mkdir()
    (copy / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    assert (embed_documents(copy, TEXTS, 1) * embed_documents(directory, TEXTS, 1)).sum(
        axis=1
    ).max() < 0.9


@pytest.mark.onnxruntime
def test_loading_fetches_nothing_and_a_missing_model_is_named(offline, tmp_path):
    model = TextClassifier(encoder=count_topics).fit(["art", "food"], [0, 1])
    model.encoder = model.encoder_ = "example/absent"
    nearkin.save(model, tmp_path / "model")
    loaded = nearkin.load(tmp_path / "model")
    assert offline == []
    with pytest.raises(
        ValueError, match="'example/absent' is not a directory, and cannot be fetched"
    ):
        loaded.predict(["art"])


@pytest.mark.onnxruntime
def test_a_directory_without_a_working_model_is_refused(offline, tmp_path):
    for encoder in tmp_path, Path("absent"):
        with pytest.raises(ValueError, match="not a sentence encoder in ONNX form"):
            TextClassifier(encoder=encoder).fit(TEXTS, LABELS)
    for name in "model.onnx", "tokenizer.json":
        (tmp_path / name).write_text("cut short")
    with pytest.raises(ValueError, match="Cannot open the sentence encoder"):
        TextClassifier(encoder=tmp_path).fit(TEXTS, LABELS)
    assert offline == []


def test_a_missing_onnxruntime_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "nearkin.learn.text.onnx_encoder", raising=False)
    with pytest.raises(ImportError, match=r"needs onnxruntime.*nearkin\[embed\].*Python 3\.14"):
        TextClassifier(encoder=NAME).fit(TEXTS, LABELS)


@pytest.mark.onnxruntime
def test_a_saved_model_keeps_the_encoder_settings_of_its_fit(directory, offline, tmp_path):
    copy = link_encoder_files(directory, tmp_path / "mini")
    model = TextClassifier(encoder=copy).fit(TEXTS, LABELS)
    expected = model.transform(QUERIES)
    nearkin.save(model, tmp_path / "model")
    (copy / "1_Pooling").mkdir()
    (copy / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    sys.modules["nearkin.learn.text.onnx_encoder"].open_encoder.cache_clear()
    np.testing.assert_array_equal(nearkin.load(tmp_path / "model").transform(QUERIES), expected)


def configure_encoder(directory, target, files):
    link_encoder_files(directory, target)
    for name, content in files.items():
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_text(json.dumps(content))
    return target


def encode_with(encoder, texts):
    return TextClassifier(encoder=encoder).fit(TEXTS, LABELS).transform(texts)


@pytest.mark.onnxruntime
def test_documents_are_cut_at_the_configured_length(directory, tmp_path):
    files = {"sentence_bert_config.json": {"max_seq_length": 256}}
    texts = ["word " * count + ending for count in (130, 260) for ending in ("goal", "soup")]
    rows = encode_with(configure_encoder(directory, tmp_path / "model", files), texts)
    assert [np.array_equal(*rows[:2]), np.array_equal(*rows[2:])] == [False, True]


@pytest.mark.onnxruntime
def test_each_pooling_mode_gives_its_own_vector(directory, tmp_path):
    configs = [
        {"pooling_mode": mode} for mode in ("mean", "max", "lasttoken", "weightedmean", "cls")
    ]
    rows = [
        encode_with(configure_encoder(directory, tmp_path / str(number), files), QUERIES[:1])
        for number, config in enumerate([*configs, {"pooling_mode_cls_token": True}])
        for files in [{"1_Pooling/config.json": config}]
    ]
    assert len({row.tobytes() for row in rows}) == len(configs)
    np.testing.assert_array_equal(rows[-1], rows[-2])


@pytest.mark.onnxruntime
def test_the_default_prompt_precedes_each_document(directory, tmp_path):
    config = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    copy = configure_encoder(
        directory, tmp_path / "model", {"config_sentence_transformers.json": config}
    )
    np.testing.assert_array_equal(
        encode_with(copy, ["soup"]), encode_with(directory, ["query: soup"])
    )


@pytest.mark.onnxruntime
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": [{"type": "sentence_transformers.models.Dense"}]}, "a Dense module"),
        ({"1_Pooling/config.json": {"pooling_mode": ["cls", "max"]}}, "cls.max"),
    ],
)
def test_unsupported_modules_are_refused(directory, tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        encode_with(configure_encoder(directory, tmp_path / "model", files), QUERIES)
