"""What the benchmarks share: the data directory, the peers' BLAS, timing and tables."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

DATA = Path(os.environ.get("NEARKIN_DATA", Path(__file__).parents[2] / "shared" / "data"))

os.environ["NEARKIN_BACKGROUND_COMPILE"] = "0"  # so that one warm-up run compiles all that it needs


def use_best_blas() -> None:
    """Restart this process with the peers' fastest OpenBLAS kernel, which is read at import."""
    from llvmlite.binding import get_host_cpu_features

    if get_host_cpu_features().get("avx512f") and os.environ.get("OPENBLAS_CORETYPE") != "SkylakeX":
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
        os.environ.pop("OPENBLAS_L2_SIZE", None)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def run_sections(*sections: Callable[[], None], **named: Callable[[], None]) -> None:
    """Run the sections that the command line names, or else all of them."""
    known = {section.__name__: section for section in sections} | named
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(f"The sections are {', '.join(known)}.")
    use_best_blas()
    logging.getLogger("nearkin").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or known:
        print(f"\n## {name}\n")
        known[name]()


def measure_best_time[Result](
    job: Callable[[], Result], runs: int = 5, budget: float = 2.0, pause: float = 0.2
) -> tuple[float, Result]:
    """Return the best seconds of up to `runs` runs, and the result.

    Repeats stop after `budget` seconds, so warm up a job that compiles beforehand.
    """
    time.sleep(pause)  # the last contestant's idle OpenMP threads spin for a while
    times: list[float] = []
    while len(times) < runs and sum(times) < budget:
        started = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - started)
    return min(times), result


def print_table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each line as soon as it is measured."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for line in lines:
        print("| " + " | ".join(map(str, line)) + " |", flush=True)
