"""The CPU's peak rate of byte multiply-adds: the limit for any full scan of byte codes."""

import numpy as np

from benchmarks.harness import measure_best_time
from nearkin.search.threads import get_thread_count, map_tasks
from nearkin.simd.compiling import kernel
from nearkin.simd.dot_products import dot_byte_pairs, dot_bytes
from nearkin.simd.memory import load
from nearkin.simd.operations import reduce_add
from nearkin.simd.target import PANEL, TARGET

_ROUNDS = 10_000_000
_dot = dot_bytes if TARGET.byte_dot else dot_byte_pairs  # the fastest that a scan uses


@kernel
def _multiply_in_registers(words: np.ndarray) -> int:
    left, right = load(words, 0, PANEL), load(words, 1, PANEL)
    a, b, c, d = left, right, left + right, left - right
    e, f = a + c, b + c
    for _ in range(_ROUNDS):
        # Each sum feeds on itself, so the compiler can hoist nothing out of the loop.
        a, b = _dot(a, a, right), _dot(b, b, right)
        c, d = _dot(c, c, right), _dot(d, d, right)
        e, f = _dot(e, e, right), _dot(f, f, right)
    return reduce_add(a + b + c + d + e + f)


def measure_peak_rate() -> float:
    """Return multiply-adds a second, over all the cores that a search uses."""
    threads, words = get_thread_count(None), np.arange(PANEL + 1, dtype=np.int32)
    seconds, _ = measure_best_time(
        lambda: map_tasks(_multiply_in_registers, [words] * threads, threads), 8
    )
    return threads * _ROUNDS * 6 * PANEL * 4 / seconds
