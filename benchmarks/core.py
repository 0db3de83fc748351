"""The core cases beside five peers: Euclidean, k = 10, float32, `fit` plus `kneighbors`.

The ratio is that of nearkin's default, which copies the training rows.
"""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks import peers
from benchmarks.cases import CORE, load_patches, select_available
from benchmarks.harness import measure_best_time, print_table, use_best_blas
from benchmarks.peak import measure_peak_rate
from nearkin.simd.target import TARGET
from tests import oracle

K = 10
PEERS = ("scikit-learn", "intelex", "FAISS", "cKDTree", "pykdtree")
EXTRA = {
    "News embeddings, k = 100": CORE["News embeddings"],
    "Patches": partial(load_patches, query_count=4000, file="fashion_mnist.npz"),
}
_OTHER_KS = {"News embeddings, k = 100": 100}


def time_nearkin(
    rows: np.ndarray, queries: np.ndarray, k: int, budget: float = 2.0, copy: bool = True
) -> float:
    """Return the best seconds, having checked a spread of the answers against the oracle."""
    search = partial(peers.search_with_estimator, "nearkin", rows, queries, k, copy=copy)
    search()
    seconds, neighbors = measure_best_time(search, runs=15, budget=budget)
    every = max(1, len(queries) // min(12, 1 + 50_000_000 // rows.size))
    if not np.array_equal(neighbors[::every], oracle.kneighbors(rows, queries[::every], k)[1]):
        raise SystemExit("nearkin's neighbours differ from the oracle's.")
    return seconds


def time_peers(rows: np.ndarray, queries: np.ndarray, k: int) -> dict[str, float]:
    """Return each peer's best seconds, over its algorithms."""
    times: dict[str, float] = {}
    for name, search in peers.iter_searches(rows, queries):
        search(rows[: 2 * k + 100], queries[:100], k)
        seconds, _ = measure_best_time(partial(search, rows, queries, k), runs=15, budget=1.0)
        times[name] = min(seconds, times.get(name, np.inf))
    return times


def _iter_lines(
    names: tuple[str, ...], peak: float, ratios: dict[str, float]
) -> Iterator[list[str]]:
    for name, make in select_available(CORE | EXTRA).items():
        if not name.startswith(names):
            continue
        rows, queries = make()
        k = _OTHER_KS.get(name, K)
        own_seconds, peer_seconds = time_nearkin(rows, queries, k), time_peers(rows, queries, k)
        borrowing = time_nearkin(rows, queries, k, copy=False)
        ratios[name] = min(peer_seconds.values()) / own_seconds
        # Only isotropic wide rows leave nothing to skip, so that the scan does all this work.
        full_scan = name.startswith("Gaussian") and rows.shape[1] >= 32
        yield [
            name,
            f"{len(rows):,} x {rows.shape[1]}",
            f"{len(queries):,}",
            *(f"{peer_seconds[peer] * 1e3:,.0f}" if peer in peer_seconds else "" for peer in PEERS),
            f"{own_seconds * 1e3:,.1f}",
            f"{borrowing * 1e3:,.1f}",
            f"**{ratios[name]:.1f}**",
            f"{rows.size * len(queries) / own_seconds / peak:.0%}" if full_scan else "",
        ]


def _plot(ratios: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Times faster than the fastest peer (the line is the peer)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[""], help="beginnings of the cases' names")
    parser.add_argument("--plot", metavar="PNG", help="draw the ratios")
    options = parser.parse_args()
    use_best_blas()
    peak, ratios = measure_peak_rate(), {}
    header = [
        "Case",
        "Rows",
        "Queries",
        *PEERS,
        "nearkin",
        "With copy=False",
        "Ratio",
        "Share of peak",
    ]
    print_table(header, _iter_lines(tuple(options.cases), peak, ratios))
    core = [ratio for name, ratio in ratios.items() if name in CORE] or [np.nan]
    print(f"\nTimes in ms. Geometric mean of the core cases: {statistics.geometric_mean(core):.1f}")
    print(f"{TARGET.name}, peak {peak / 1e9:,.0f} billion byte multiply-adds a second")
    kernels = {pool["architecture"] for pool in threadpool_info() if "architecture" in pool}
    print("OpenBLAS kernels:", ", ".join(sorted(kernels)))
    if options.plot:
        _plot(ratios, options.plot)


if __name__ == "__main__":
    main()
