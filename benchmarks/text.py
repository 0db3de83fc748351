"""Text: accuracy beside the peers, search and prediction speed, and 200,000 documents.

Run `python -m benchmarks.text [accuracy] [speed] [scale]`.
"""

import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import nearkin
from benchmarks.corpora import CORPORA, Corpus
from benchmarks.harness import measure_best_time, print_table

Line = list[object]


def create_tf_idf(name: str) -> TfidfVectorizer:
    """Return the peers' vectoriser, which must be told about Chinese."""
    settings = {"analyzer": "char", "ngram_range": (1, 2)} if name == "waimai" else {}
    return TfidfVectorizer(sublinear_tf=True, **settings)


def create_cosine_pipeline(name: str) -> Any:
    voter = neighbors.KNeighborsClassifier(15, weights="distance", metric="cosine")
    return make_pipeline(create_tf_idf(name), voter)


def measure_accuracy(name: str, corpus: Corpus) -> Line:
    models = (
        make_pipeline(TfidfVectorizer(), neighbors.KNeighborsClassifier()),
        create_cosine_pipeline(name),
        make_pipeline(create_tf_idf(name), LinearSVC()),
        nearkin.TextClassifier(centre_share=0),
        ours := nearkin.TextClassifier(),
    )
    scores = [model.fit(*corpus[:2]).score(*corpus[2:]) for model in models]
    chosen = f"k = {ours.n_neighbors_}, centres {ours.centre_share_:.0%}"
    return [name, *(f"{100 * score:.1f}" for score in scores), chosen]


def measure_speed(name: str, corpus: Corpus) -> Iterator[Line]:
    vectoriser = create_tf_idf(name)
    rows, queries = vectoriser.fit_transform(corpus.train), vectoriser.transform(corpus.test)

    def search(library: Any, n_jobs: int | None = None) -> np.ndarray:
        model = library.NearestNeighbors(n_neighbors=10, metric="cosine", n_jobs=n_jobs)
        return model.fit(rows).kneighbors(queries)[0]

    np.testing.assert_allclose(search(nearkin), search(neighbors), atol=1e-9)
    peers = [partial(search, neighbors, n_jobs) for n_jobs in (1, -1)]
    yield _compare_times(f"{name}: search", peers, partial(search, nearkin))
    peer, ours = (
        create_cosine_pipeline(name).fit(*corpus[:2]),
        nearkin.TextClassifier().fit(*corpus[:2]),
    )
    for job, texts in ("predict", corpus.test), ("predict one", corpus.test[:1]):
        peers = [partial(peer.predict, texts)]
        yield _compare_times(f"{name}: {job}", peers, partial(ours.predict, texts))
    fit = partial(nearkin.TextClassifier().fit, *corpus[:2])
    yield _compare_times(f"{name}: fit", [partial(peer.fit, *corpus[:2])], fit)
    grid = GridSearchCV(peer[-1], {"n_neighbors": [1, 5, 15, 50]}, n_jobs=-1)
    tuned = partial(make_pipeline(create_tf_idf(name), grid).fit, *corpus[:2])
    yield _compare_times(f"{name}: fit, against a search over four k", [tuned], fit)


def _compare_times(job: str, peers: list[Any], ours: Any) -> Line:
    peer_seconds, own_seconds = (
        min(measure_best_time(peer)[0] for peer in peers),
        measure_best_time(ours)[0],
    )
    return [
        job,
        f"{1000 * peer_seconds:,.1f}",
        f"{1000 * own_seconds:,.1f}",
        f"{peer_seconds / own_seconds:.2g}",
    ]


def make_synthetic_corpus(n_documents: int, n_classes: int = 20) -> tuple[list[str], np.ndarray]:
    """Return documents of 100 words from a Zipf law, a few of which follow their class's own."""
    rng = np.random.default_rng(0)
    words = np.array([f"w{number:x}" for number in range(300_000)], object)
    labels, documents = rng.integers(n_classes, size=n_documents), []
    for label in labels:
        ranks = (len(words) ** rng.random(100)).astype(int)
        ranks[:8] += 5_000 * (label + 1)
        documents.append(" ".join(words[ranks % len(words)]))
    return documents, labels


def measure_scaling(n_documents: int, n_queries: int = 10_000) -> Line:
    documents, labels = make_synthetic_corpus(n_documents + n_queries)
    started = time.perf_counter()
    model = nearkin.TextClassifier().fit(documents[n_queries:], labels[n_queries:])
    fitted = time.perf_counter()
    score = model.score(documents[:n_queries], labels[:n_queries])
    seconds = fitted - started, time.perf_counter() - fitted
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    counts = f"{n_documents:,}", f"{len(model.terms_):,}"
    return [*counts, *(f"{part:.1f}" for part in seconds), f"{megabytes:,.0f}", f"{score:.1%}"]


def main(parts: list[str]) -> None:
    if "scale" in parts:  # first, since a child's peak memory starts from its parent's
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            header = "Documents", "Terms", "Fit, s", "Predict 10,000, s", "Peak MB", "Accuracy"
            print_table(header, pool.map(measure_scaling, (20_000, 200_000)))
    if "accuracy" in parts:
        peers = "Default TF-IDF and kNN", "Cosine, k = 15", "Linear SVM"
        header = "Set", *peers, "nearkin, documents alone", "nearkin", "It chose"
        print_table(header, (measure_accuracy(name, read()) for name, read in CORPORA.items()))
    if "speed" in parts:
        lines = (line for name, read in CORPORA.items() for line in measure_speed(name, read()))
        print_table(("Job", "scikit-learn, ms", "nearkin, ms", "Ratio"), lines)


if __name__ == "__main__":
    main(sys.argv[1:] or ["accuracy", "speed", "scale"])
