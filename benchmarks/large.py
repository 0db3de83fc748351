"""Data larger than memory, and larger than one machine.

python -m benchmarks.large workers     one and two Dask workers against the local engine
python -m benchmarks.large mapped      a 5 GB memory-mapped table, fitted, saved and loaded
python -m benchmarks.large streaming   the memory of `nearkin predict` on growing files

The last two need Linux, and up to 11 GB in the temporary directory.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import nearkin
from benchmarks.harness import measure_best_time, print_table, run_sections
from nearkin.search.threads import split_range

WIDTH, K = 128, 10
MAPPED_ROWS, MAPPED_QUERIES = 10_000_000, 1000
SHARDED_ROWS, SHARDED_QUERIES = 1_000_000, 8000


def make_gaussian(n_rows: int, seed: int, width: int = WIDTH) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((n_rows, width), np.float32)


def measure_workers() -> None:
    """Time repeated searches of a fitted model, checking each against the local answer."""
    import dask.array as da
    from distributed import Client

    from nearkin import distributed
    from nearkin.distributed.cluster import create_local_cluster

    rows = da.random.default_rng(0).standard_normal(
        (SHARDED_ROWS, WIDTH), dtype=np.float32, chunks=(SHARDED_ROWS // 4, WIDTH)
    )
    queries, rates, answers = make_gaussian(SHARDED_QUERIES, 1), [], []

    def measure(name: str, model: Any, table: Any) -> list[str]:
        model.fit(table).kneighbors(queries[:1000])  # builds the codes
        seconds, result = measure_best_time(lambda: model.kneighbors(queries), runs=3, budget=6)
        single, _ = measure_best_time(lambda: model.kneighbors(queries[:1]))
        answers.append(result)
        assert all(map(np.array_equal, result, answers[0]))
        rates.append(len(queries) / seconds)
        return [name, f"{rates[-1]:,.0f}", f"{single * 1000:.0f}"]

    def iter_lines() -> Iterator[list[str]]:
        for threads in 1, 2:
            model = nearkin.NearestNeighbors(n_neighbors=K, n_jobs=threads)
            yield measure(f"Local, {threads} thread(s)", model, rows.compute(scheduler="threads"))
        for count in 1, 2:
            with (
                create_local_cluster(n_workers=count, threads_per_worker=1) as cluster,
                Client(cluster),
            ):
                model = distributed.NearestNeighbors(n_neighbors=K)
                yield measure(f"{count} one-thread worker(s)", model, rows)

    print_table(["Search", "Queries a second", "One query (ms)"], iter_lines())
    _, two_threads, one_worker, two_workers = rates
    print(f"\nTwo workers over one: {two_workers / one_worker:.2f}")
    print(f"Two workers over two local threads: {two_workers / two_threads:.2f}")


def measure_peak_private_megabytes(pid: int, running: Callable[[], bool]) -> float:
    """Watch a process until it ends. Pages of mapped files are not private."""
    process, peak = psutil.Process(pid), 0
    while running():
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.005)
    return peak / 1e6


def search_mapped(source: Path, results: Path) -> None:
    """Fit on a mapped .npy file or load a model file, then search twice."""
    started = time.perf_counter()
    if source.suffix == ".npy":
        model = nearkin.NearestNeighbors(n_neighbors=K).fit(np.load(source, mmap_mode="r"))
    else:
        model = nearkin.load(source, mmap=True)
    times = [started, time.perf_counter()]
    for _ in range(2):
        distances, rows = model.kneighbors(make_gaussian(MAPPED_QUERIES, 1))
        times.append(time.perf_counter())
    np.savez(results, distances=distances, rows=rows, seconds=np.diff(times))


def find_nearest_by_brute_force(table: np.ndarray, queries: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist

    distances = np.hstack(
        [cdist(queries, table[span]) for span in split_range(len(table), 1 << 14)]
    )
    return np.argsort(distances, axis=1, kind="stable")[:, :K]


def measure_mapped() -> None:
    def iter_lines(directory: Path) -> Iterator[list[str]]:
        array, model, results = (
            directory / "rows.npy",
            directory / "rows.nearkin",
            directory / "found.npz",
        )
        table = np.lib.format.open_memmap(array, "w+", np.float32, (MAPPED_ROWS, WIDTH))
        for seed, span in enumerate(split_range(MAPPED_ROWS, 100_000), 2):
            table[span] = make_gaussian(span.stop - span.start, seed)
        expected = find_nearest_by_brute_force(table, make_gaussian(4, 1))
        warm = nearkin.NearestNeighbors(n_neighbors=K).fit(table[:200_000])
        warm.kneighbors(make_gaussian(MAPPED_QUERIES, 1))  # leaves the children nothing to compile
        nearkin.save(nearkin.NearestNeighbors(n_neighbors=K).fit(table), model)
        for name, source in ("`fit` on a mapped array", array), ("`load`", model):
            child = get_context("spawn").Process(target=search_mapped, args=(source, results))
            child.start()
            peak = measure_peak_private_megabytes(child.pid, child.is_alive)
            assert child.exitcode == 0
            with np.load(results) as result:
                assert np.array_equal(result["rows"][: len(expected)], expected)
                yield [name, *(f"{seconds:.1f}" for seconds in result["seconds"]), f"{peak:,.0f}"]

    header = ["Start", "Start (s)", "First search (s)", "Later search (s)", "Private memory (MB)"]
    with tempfile.TemporaryDirectory() as directory:
        print_table(header, iter_lines(Path(directory)))


def measure_streaming() -> None:
    import polars as pl

    def run(*arguments: object) -> float:
        command = [sys.executable, "-m", "nearkin", *map(str, arguments)]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        peak = measure_peak_private_megabytes(child.pid, lambda: child.poll() is None)
        assert child.returncode == 0, command
        return peak

    def iter_lines(directory: Path) -> Iterator[list[str]]:
        model, training = directory / "model.nearkin", directory / "training.parquet"
        known = pl.DataFrame(make_gaussian(2000, 0, width=10))
        known.with_columns(label=known.sum_horizontal() > 0).write_parquet(training)
        run("fit", training, "-o", model, "--k", 5)
        run("predict", model, training)  # compiling takes memory of its own
        for extension in "csv", "parquet":
            data, peaks = directory / f"data.{extension}", []
            for n_rows in 1_000_000, 10_000_000:
                getattr(pl.DataFrame(make_gaussian(n_rows, 1, width=10)), f"write_{extension}")(
                    data
                )
                peaks.append(run("predict", model, data, "-o", directory / f"answers.{extension}"))
            yield [extension, *(f"{peak:,.0f}" for peak in peaks)]

    with tempfile.TemporaryDirectory() as directory:
        print_table(
            ["Format", "1 million rows (MB)", "10 million rows (MB)"], iter_lines(Path(directory))
        )


if __name__ == "__main__":
    run_sections(workers=measure_workers, mapped=measure_mapped, streaming=measure_streaming)
