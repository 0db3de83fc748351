"""Approximate search beside FAISS HNSW, FAISS IVF fast scan, ScaNN and SymphonyQG.

The peers' indexes take half an hour to build, so they are cached, with their build times, in
NEARKIN_INDEX_CACHE. ScaNN runs under SCANN_PYTHON, since it has no build for the latest Python.
NEARKIN_CASES names the cases to run, and NEARKIN_PLOT a file for the plot of `compare`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nearkin
from benchmarks import cases
from benchmarks.approximate_peers import (
    CONFIGURATIONS,
    RECALLS,
    K,
    measure_recall,
    time_single_queries,
)
from benchmarks.harness import measure_best_time, print_table, run_sections

CACHE = Path(os.environ.get("NEARKIN_INDEX_CACHE", Path(tempfile.gettempdir(), "nearkin-indexes")))
CASES = {
    "patches": cases.load_patches,
    "tokens": cases.load_tokens,
    "fashion": partial(cases.load_fashion, "fashion_mnist.npz", 10_000),
}
# The constants of the inverted file were not tuned on these.
HELD_OUT_CASES = {
    "Banking77 embeddings": (partial(cases.load_test_split, "banking77_minilm.npz"), "cosine"),
    "ElectricDevices": (partial(cases.load_test_split, "series/ElectricDevices.npz"), "euclidean"),
    "MPNet tokens": (
        partial(cases.load_tokens, "sentence-transformers/all-mpnet-base-v2", 3000, False),
        "inner_product",
    ),
}
PEERS = tuple(dict.fromkeys(peer.name for peer in CONFIGURATIONS.values()))
_ONLY_CASES = {"symphonyqg-64": "tokens", "ivf-2-4": "fashion"}  # the hardest, and the widest


def _iter_cases() -> Iterator[tuple[str, Path]]:
    for name in os.environ.get("NEARKIN_CASES", ",".join(CASES)).split(","):
        directory = CACHE / name
        if not (directory / "radii.npy").exists():
            directory.mkdir(parents=True, exist_ok=True)
            rows, queries = CASES[name]()
            distances = nearkin.NearestNeighbors(n_neighbors=K).fit(rows).kneighbors(queries)[0]
            for file, values in ("rows", rows), ("queries", queries), ("radii", distances[:, -1]):
                np.save(directory / f"{file}.npy", values)
        yield name, directory


def _load_case(directory: Path) -> cases.Case:
    return np.load(directory / "rows.npy"), np.load(directory / "queries.npy")


def _list_configurations(case: str) -> list[str]:
    return [name for name in CONFIGURATIONS if _ONLY_CASES.get(name, case) == case]


def _run_peer(action: str, directory: Path, configuration: str) -> Any:
    is_scann = CONFIGURATIONS[configuration].package == "scann"
    python = os.environ.get("SCANN_PYTHON", sys.executable) if is_scann else sys.executable
    command = [python, "-m", "benchmarks.approximate_peers", action, str(directory), configuration]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{configuration} failed on {directory.name}:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def tune() -> None:
    """Build each peer's indexes, and find their fastest settings for each recall."""

    def iter_lines() -> Iterator[list[object]]:
        for case, directory in _iter_cases():
            for name in _list_configurations(case):
                build = _run_peer("build", directory, name)
                tuned = _run_peer("tune", directory, name)
                (directory / f"{name}.tune.json").write_text(json.dumps(tuned))
                settings = [
                    f"{entry['settings']}: {entry['cpu'] * 1e6:.0f} µs" for entry in tuned.values()
                ]
                yield [case, name, f"{build['wall']:.1f}", f"{build['cpu']:.1f}", *settings]

    print_table(["Case", "Index", "Build, s", "Build, CPU s", *map(str, RECALLS)], iter_lines())


def _time_nearkin(directory: Path) -> dict[str, dict[str, float]]:
    rows, queries = _load_case(directory)
    results = {}
    nearkin.NearestNeighbors(target_recall=0.9).fit(rows[:60_000]).kneighbors(queries)  # compiles
    for target in RECALLS:
        model = nearkin.NearestNeighbors(n_neighbors=K, target_recall=target)
        started = time.perf_counter()
        model.fit(rows)
        build = time.perf_counter() - started
        seconds, (_, indices) = measure_best_time(partial(model.kneighbors, queries), 3, 1.0)
        results[str(target)] = {
            "build": build,
            "batch": seconds / len(queries),
            "single": time_single_queries(model.kneighbors, queries),
            "recall": measure_recall(directory, indices),
        }
    return results


def _time_peers(case: str, directory: Path) -> dict[str, list[dict[str, Any]]]:
    """Return, for each recall, an entry for every index that reaches it."""
    entries: dict[str, list[dict[str, Any]]] = {str(target): [] for target in RECALLS}
    for name in _list_configurations(case):
        # The lower of the two, in case the build shared its cores or left one idle.
        record = json.loads((directory / f"{name}.build.json").read_text())
        build = min(record["wall"], record["cpu"] / (os.process_cpu_count() or 1))
        for target, entry in _run_peer("time", directory, name).items():
            entries[target].append(entry | {"peer": CONFIGURATIONS[name].name, "build": build})
    return entries


def compare() -> None:
    """Time the tuned peers and nearkin, case by case."""
    results = {}
    for case, directory in _iter_cases():
        results[case] = {"nearkin": _time_nearkin(directory), "peers": _time_peers(case, directory)}
        (directory / "compare.json").write_text(json.dumps(results[case]))
    report()


def report() -> None:
    """Print the latest comparison of each case."""
    results = {
        case: json.loads((path / "compare.json").read_text()) for case, path in _iter_cases()
    }
    batch_lines, other_lines, ratios = [], [], []
    for case, result in results.items():
        for target in map(str, RECALLS[1:]):
            own, entries = result["nearkin"][target], result["peers"][target]
            rates = [_find_best_rate(entries, peer) for peer in PEERS]
            own_total, *totals = (one["build"] + 10_000 * one["batch"] for one in (own, *entries))
            ratios.append((max(rates) ** -1 / own["batch"], min(totals) / own_total))
            single = min((one["single"] for one in entries if "single" in one), default=np.nan)
            batch_ratio, total_ratio = (f"**{ratio:.1f}**" for ratio in ratios[-1])
            speeds = (f"{rate:,.0f}" if rate else "-" for rate in (*rates, 1 / own["batch"]))
            batch_lines.append([case, target, *speeds, f"{own['recall']:.3f}", batch_ratio])
            seconds = (f"{one:.2f}" for one in (own["build"], own_total, min(totals)))
            latencies = (f"{one * 1e6:,.0f}" for one in (own["single"], single))
            other_lines.append([case, target, *seconds, total_ratio, *latencies])
    print_table(["Case", "Target", *PEERS, "nearkin", "Its recall", "Ratio"], batch_lines)
    print()
    header = ["Case", "Target", "fit, s", "With 10,000 queries, s", "Best peer, s", "Ratio"]
    print_table([*header, "One query, µs", "FAISS HNSW, µs"], other_lines)
    batch_mean, total_mean = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\nGeometric means: {batch_mean:.1f} for queries, {total_mean:.1f} with the build")
    if path := os.environ.get("NEARKIN_PLOT"):
        _plot(results, path)


def _find_best_rate(entries: list[dict[str, Any]], peer: str) -> float:
    return max((1 / entry["batch"] for entry in entries if entry["peer"] == peer), default=0.0)


def _plot(results: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (case, result) in zip(all_axes, results.items(), strict=True):
        curves = {"nearkin": list(result["nearkin"].values())}
        for peer in PEERS:
            by_recall = (
                [e for e in each if e["peer"] == peer] for each in result["peers"].values()
            )
            curves[peer] = [min(each, key=lambda e: e["batch"]) for each in by_recall if each]
        for name, points in curves.items():
            recalls, rates = [e["recall"] for e in points], [1 / e["batch"] for e in points]
            axes.semilogy(recalls, rates, "o-", label=name, linewidth=1 + 1.5 * (name == "nearkin"))
        axes.set(title=case, xlabel="Measured recall, k = 10")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    all_axes[0].set_ylabel("Queries a second")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(path, dpi=110)


def recall() -> None:
    """Measure the recall on 3,000 unseen queries, for each k and target."""

    def iter_lines() -> Iterator[list[str]]:
        loaders = {case: (partial(_load_case, path), "euclidean") for case, path in _iter_cases()}
        for case, (load, metric) in (loaders | HELD_OUT_CASES).items():
            rows, queries = load()
            model = nearkin.NearestNeighbors(metric=metric, copy=False).fit(rows)
            exact, line = model.kneighbors(queries[:3000], 100)[0], [f"{case}, {metric}"]
            for k in 1, 10, 100:
                recalls = []
                for target in RECALLS:
                    found = model.set_params(target_recall=target).kneighbors(queries[:3000], k)[0]
                    recalls.append(f"{(found <= exact[:, k - 1 : k]).mean():.3f}")
                line.append(", ".join(recalls))
            yield line

    print_table(["Case", "k = 1", "k = 10", "k = 100"], iter_lines())


def large() -> None:
    """Build on ten million patches, padded to 128 columns."""
    rows, queries = (np.pad(part, ((0, 0), (0, 7))) for part in cases.load_patches(10_000_000))
    model = nearkin.NearestNeighbors(n_neighbors=K, target_recall=0.95, copy=False)
    model.fit(rows[:200_000]).kneighbors(queries)  # compiles
    tracemalloc.start()
    started = time.perf_counter()
    model.fit(rows)
    seconds = time.perf_counter() - started
    held, peak = (size / rows.size for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    rate = len(queries) / measure_best_time(partial(model.kneighbors, queries), 2)[0]
    print(f"{rows.shape}: fit in {seconds:.1f} s, {held:.2f} bytes a value, {peak:.2f} at the peak")
    print(f"{rate:,.0f} queries a second, recall {model.measure_recall(queries[:500]):.3f}")


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.argv += ["tune", "compare", "recall", "large"]
    run_sections(tune, compare, report, recall, large)
