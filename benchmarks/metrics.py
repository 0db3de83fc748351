"""Metrics, sparse rows and other requests beside the fastest peer, `fit` included.

Arguments, if any, name the tables to print: tuned, names, sparse, requests.
"""

import importlib
import statistics
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.neighbors import VALID_METRICS

import nearkin
from benchmarks import peers
from benchmarks.cases import CORE, create_gaussian, select_available
from benchmarks.corpora import CORPORA
from benchmarks.harness import DATA, measure_best_time, print_table, run_sections
from nearkin.search.metrics.registry import METRICS
from tests import oracle

K = 10
Job = Callable[[], Any]
PeerJobs = Iterable[tuple[str, Job]]
Line = list[str]

PACKAGES = {"scikit-learn": "sklearn", "intelex": "sklearnex"}
TRUTHS = ("hamming", "jaccard", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule")


def time_against_peers(
    ours: Job, peer_jobs: PeerJobs, check: Callable[[Any], bool], budget: float = 0.15
) -> tuple[float, str, float]:
    """Return our best seconds, the fastest peer, and its best seconds."""
    if not check(ours()):
        raise SystemExit("nearkin's answer is wrong.")
    times = [(measure_best_time(job, budget=budget)[0], name) for name, job in peer_jobs]
    return measure_best_time(ours, runs=15, budget=2 * budget)[0], *min(times)[::-1]


def format_timings(ours: float, peer: str, theirs: float) -> Line:
    return [f"{theirs * 1e3:,.2f} {peer}", f"{ours * 1e3:,.2f}", f"**{theirs / ours:.1f}**"]


def fit_model(package: str, rows: Any, n_jobs: int = -1, **settings: Any) -> Any:
    module = nearkin if package == "nearkin" else importlib.import_module(f"{package}.neighbors")
    return module.NearestNeighbors(n_neighbors=K, n_jobs=n_jobs, **settings).fit(rows)


def search(package: str, rows: Any, queries: Any, **settings: Any) -> tuple[np.ndarray, np.ndarray]:
    return fit_model(package, rows, **settings).kneighbors(queries)


def find_installed_packages() -> dict[str, str]:
    return {name: package for name, package in PACKAGES.items() if find_spec(package)}


def build_faiss_index(rows: np.ndarray, metric: str) -> Any:
    import faiss

    kind = {"euclidean": faiss.METRIC_L2, "manhattan": faiss.METRIC_L1}
    index = faiss.IndexFlat(rows.shape[1], kind.get(metric, faiss.METRIC_INNER_PRODUCT))
    if metric == "cosine":
        rows = rows.copy()
        faiss.normalize_L2(rows)
    index.add(rows)
    return index


def create_oracle_check(rows: Any, queries: Any, metric: str, k: int = K) -> Callable[[Any], bool]:
    every = max(1, len(queries) // 4)
    expected = oracle.kneighbors(rows, queries[::every], k, getattr(oracle, metric))[1]
    return lambda result: np.array_equal(result[1][::every], expected)


def _time_tuned(metric: str, rows: np.ndarray, queries: np.ndarray) -> Line:
    peer_jobs: list[tuple[str, Job]] = []
    if find_spec("faiss"):
        peer_jobs.append(("FAISS", lambda: build_faiss_index(rows, metric).search(queries, K)))
    for name, package in find_installed_packages().items() if metric != "inner_product" else ():
        peer_jobs.append((name, partial(search, package, rows, queries, metric=metric)))
    ours = partial(search, "nearkin", rows, queries, metric=metric)
    return (
        format_timings(
            *time_against_peers(ours, peer_jobs, create_oracle_check(rows, queries, metric), 1.0)
        )
        if peer_jobs
        else []
    )


def _time_one_row(rows: np.ndarray, queries: np.ndarray) -> Line:
    """The models are fitted beforehand, and each call has one query."""
    asks = {
        name: fit_model(package, rows).kneighbors
        for name, package in find_installed_packages().items()
    }
    if find_spec("faiss"):
        asks["FAISS"] = partial(build_faiss_index(rows, "euclidean").search, k=K)

    def query_each_row(ask: Callable[[np.ndarray], Any]) -> list[np.ndarray]:
        return [np.vstack(part) for part in zip(*(ask(row[None]) for row in queries), strict=True)]

    ours, peer, theirs = time_against_peers(
        partial(query_each_row, fit_model("nearkin", rows).kneighbors),
        [(name, partial(query_each_row, ask)) for name, ask in asks.items()],
        create_oracle_check(rows, queries, "euclidean"),
    )
    return format_timings(ours / len(queries), peer, theirs / len(queries))


def compare_tuned() -> None:
    def iter_lines() -> Iterator[Line]:
        yield [
            "manhattan",
            "Gaussian 128",
            *_time_tuned("manhattan", *create_gaussian(100_000, 128, 1000)),
        ]
        for case, make in select_available(CORE).items():
            if case in ("Gaussian 128", "Gaussian 384", "News embeddings"):
                for metric in "cosine", "inner_product":
                    yield [metric, case, *_time_tuned(metric, *make())]
        yield ["one row", "Gaussian 128", *_time_one_row(*create_gaussian(100_000, 128, 50))]

    print_table(["Job", "Case", "Fastest peer, ms", "nearkin, ms", "Ratio"], iter_lines())


def _prepare_metric_input(metric: str, values: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """Turn Gaussian values into input for a metric, and give its settings."""
    if metric in TRUTHS:
        return values > 0, {}
    if metric == "haversine":
        return np.arctan(values[:, :2]) * [1, 2], {}
    if metric == "nan_euclidean":
        gaps = np.random.default_rng(0).random(values.shape) < 0.1
        gaps[:, 0] = False  # so that every pair of rows has a distance
        return np.where(gaps, np.nan, values), {}
    settings = {
        "minkowski": {"p": 2.5},
        "seuclidean": {"metric_params": {"V": values.var(axis=0)}},
        "mahalanobis": {"metric_params": {"VI": np.linalg.inv(np.cov(values.T))}},
    }
    return np.abs(values) if metric == "braycurtis" else values, settings.get(metric, {})


def _iter_scikit_learn_jobs(job: Callable[..., Any]) -> PeerJobs:
    """Its threads cost more than they save on short jobs, so it runs both with and without."""
    return [("scikit-learn", partial(job, "sklearn", n_jobs=n_jobs)) for n_jobs in (1, -1)]


def _time_metric(metric: str, count: int, width: int, n_queries: int) -> str:
    values, settings = _prepare_metric_input(
        metric, np.vstack(create_gaussian(count, width, n_queries)).astype(float)
    )
    job = partial(search, rows=values[:count], queries=values[count:], metric=metric, **settings)
    expected = search(
        "sklearn", values[:count], values[-4:], metric=metric, algorithm="brute", **settings
    )

    def check(result: tuple[np.ndarray, np.ndarray]) -> bool:
        return np.allclose(result[0][-4:], expected[0], atol=1e-6)

    ours, _, theirs = time_against_peers(
        partial(job, "nearkin"), _iter_scikit_learn_jobs(job), check
    )
    return f"{theirs / ours:,.1f}"


def compare_named_metrics() -> None:
    """Every name that scikit-learn has too, with its own choice of algorithm."""
    shapes = (500, 8, 100), (20_000, 3, 2000), (10_000, 12, 500), (10_000, 64, 200)
    shared = [name for name in METRICS if name in VALID_METRICS["brute"]]
    header = [f"{count:,} x {width}, {queries:,} queries" for count, width, queries in shapes]
    lines = ([name, *(_time_metric(name, *shape) for shape in shapes)] for name in shared)
    print_table(["Times faster than scikit-learn", *header], lines)


def make_documents(count: int, words: int = 120, vocabulary: int = 1_000_000) -> Any:
    """TF-IDF of made-up documents whose words follow Zipf's law."""
    columns = vocabulary ** np.random.default_rng(0).random(count * words, np.float32)
    entries = np.ones(len(columns)), columns.astype(np.int32) - 1, np.arange(count + 1) * words
    counts = sp.csr_matrix(entries, (count, vocabulary))
    counts.sum_duplicates()
    return TfidfTransformer().fit_transform(counts)


def _time_sparse(metric: str, rows: Any, queries: Any) -> Line:
    job = partial(search, rows=rows, queries=queries, metric=metric)
    # scikit-learn's Manhattan distance is only right for rows whose columns are in order.
    expected = search("sklearn", rows.sorted_indices(), queries[:8], metric=metric)[0]
    times = time_against_peers(
        partial(job, "nearkin"),
        _iter_scikit_learn_jobs(job),
        lambda result: np.allclose(result[0][:8], expected, atol=1e-6),
        1.0,
    )
    tracemalloc.start()
    job("nearkin")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [metric, *format_timings(*times), f"{peak / 1e6:,.0f}"]


def compare_sparse() -> None:
    def iter_lines() -> Iterator[Line]:
        if (DATA / "r8-train-all-terms.txt").exists():
            corpus, tfidf = CORPORA["R8"](), TfidfVectorizer()
            rows, queries = tfidf.fit_transform(corpus.train), tfidf.transform(corpus.test)
            for metric in "cosine", "euclidean", "manhattan":
                yield ["R8 TF-IDF", *_time_sparse(metric, rows, queries)]
        table = make_documents(200_500)
        yield ["200,000 x 1,000,000", *_time_sparse("cosine", table[:200_000], table[200_000:])]

    print_table(["Rows", "Metric", "Peer, ms", "nearkin, ms", "Ratio", "Peak MB"], iter_lines())


def _iter_peer_searches(rows: np.ndarray, queries: np.ndarray, k: int) -> PeerJobs:
    """scikit-learn is left out where its accelerated version, intelex, is installed."""
    searches = peers.iter_searches(rows, queries)
    skipped = "scikit-learn" if "intelex" in find_installed_packages() else None
    return [(name, partial(job, rows, queries, k)) for name, job in searches if name != skipped]


def _time_nearest(
    rows: np.ndarray, queries: np.ndarray, k: int, dtype: Any
) -> tuple[float, str, float]:
    rows, queries = rows.astype(dtype), queries.astype(dtype)
    check = create_oracle_check(rows, queries, "euclidean", k)
    ours = partial(peers.search_with_estimator, "nearkin", rows, queries, k)
    return time_against_peers(
        ours, _iter_peer_searches(rows, queries, k), lambda result: check((None, result))
    )


def _predict(rows: np.ndarray, queries: np.ndarray) -> tuple[float, str, float]:
    """The peers are only timed on their search, as if their voting were free."""
    labels = np.random.default_rng(0).integers(0, 10, len(rows))
    result = [oracle.find_neighbors(rows, query, K, ties=True)[1] for query in queries[:4]]
    votes = {at: np.bincount(labels[it]).argmax() for at, it in enumerate(result) if len(it) == K}
    return time_against_peers(
        lambda: nearkin.KNeighborsClassifier(K).fit(rows, labels).predict(queries),
        _iter_peer_searches(rows, queries, K),
        lambda predicted: all(predicted[at] == label for at, label in votes.items()),
    )


def _time_radius(rows: np.ndarray, queries: np.ndarray) -> tuple[float, str, float]:
    """The radius is the lower quartile of the distance to the tenth neighbour."""
    from scipy.spatial import cKDTree

    radius = float(np.quantile(search("nearkin", rows, queries[:200])[0][:, -1], 0.25))

    def search_radius(package: str) -> Any:
        return fit_model(package, rows, radius=radius).radius_neighbors(queries)

    peer_jobs: list[tuple[str, Job]] = [("scikit-learn", partial(search_radius, "sklearn"))]
    if rows.shape[1] <= 16:
        tree = partial(cKDTree, rows, balanced_tree=False)
        peer_jobs.append(("cKDTree", lambda: tree().query_ball_point(queries, radius, workers=-1)))
    if rows.shape[1] > 4 and find_spec("faiss"):
        flat = partial(build_faiss_index, rows, "euclidean")
        peer_jobs.append(("FAISS", lambda: flat().range_search(queries, radius**2)))
    expected = set(oracle.find_neighbors(rows, queries[0], radius=radius)[1])
    return time_against_peers(
        partial(search_radius, "nearkin"), peer_jobs, lambda result: set(result[1][0]) == expected
    )


REQUESTS = {
    "radius": _time_radius,
    "k = 1": partial(_time_nearest, k=1, dtype=np.float32),
    "k = 100": partial(_time_nearest, k=100, dtype=np.float32),
    "float64": partial(_time_nearest, k=K, dtype=np.float64),
    "`predict`": _predict,
}


def compare_requests() -> None:
    def iter_lines() -> Iterator[Line]:
        ratios = []
        for name, make in select_available(CORE).items():
            case = make()
            times = [request(*case) for request in REQUESTS.values()]
            ratios.append([theirs / ours for ours, _, theirs in times])
            yield [name, *(f"{theirs / ours:.1f} {peer}" for ours, peer, theirs in times)]
        means = map(statistics.geometric_mean, zip(*ratios, strict=True))
        yield ["Geometric mean", *(f"**{mean:.1f}**" for mean in means)]

    print_table(["Times faster than the fastest peer", *REQUESTS], iter_lines())


if __name__ == "__main__":
    run_sections(
        tuned=compare_tuned,
        names=compare_named_metrics,
        sparse=compare_sparse,
        requests=compare_requests,
    )
