"""The library's thread pool, for serial kernels that release the GIL.

Numba's own threading layers are avoided: OpenMP kills forked children, and the work queue aborts
on concurrent calls.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any

import joblib
from threadpoolctl import ThreadpoolController


def get_thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None and -1 mean every core the process may use, -2 all but one.

    As in scikit-learn, `OMP_NUM_THREADS` and `threadpool_limits` lower that number of cores.
    """
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    if n_jobs == 0:
        raise ValueError("n_jobs=0 has no meaning. Use None for every core, or a count.")
    limit = _get_cpu_count()
    # joblib sets these variables in its workers, where its own cpu_count() does not shrink.
    for variable in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        value = os.environ.get(variable, "").partition(",")[0].strip()
        if value.isdecimal() and int(value) > 0:
            limit = min(limit, int(value))
    for runtime in _get_openmp_runtimes():
        limit = min(limit, runtime.get_num_threads())
    return max(1, limit + 1 + (n_jobs or -1))


def split_range(count: int, size: int) -> list[slice]:
    """Split range(count) into slices of at most `size`."""
    if 0 < count <= size:
        return [slice(0, count)]
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def map_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], thread_count: int
) -> list[Result]:
    """Return [function(task) for task in tasks], computed on up to `thread_count` threads.

    The calling thread works too, so nested calls cannot deadlock. After an exception or Ctrl-C, no
    further task starts.
    """
    if len(tasks) == 1:
        return [function(tasks[0])]
    if thread_count == 1 or not tasks:
        return [function(task) for task in tasks]
    calls = [partial(function, task) for task in tasks]
    results: list[Any] = [None] * len(tasks)
    queue = iter(range(len(tasks)))
    errors: list[BaseException] = []
    worker_locks: list[threading.Lock] = []

    def run_worker() -> None:
        lock = threading.Lock()
        with lock:
            worker_locks.append(lock)
            try:
                while not errors and (index := next(queue, None)) is not None:
                    results[index] = calls[index]()
            except BaseException as error:
                errors.append(error)

    # A pool refuses work once the main thread has ended, or if no thread can start.
    with suppress(RuntimeError):
        for _ in range(min(thread_count, len(tasks)) - 1):
            _get_pool().submit(partial(copy_context().run, run_worker))
    try:
        while not errors and (index := next(queue, None)) is not None:
            results[index] = calls[index]()
    except BaseException as error:
        errors.append(error)
    for lock in worker_locks:  # a worker that starts after this finds the queue empty
        lock.acquire()
    calls.clear()  # a worker that has yet to start would keep the caller's arrays alive
    if errors:
        raise errors[0]
    return results


class _BlasLimit:
    """BLAS has one thread count for the whole process, so overlapping users share one limit."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.user_count = 0
        self.limiter: Any = None


_blas_limit = _BlasLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Keep BLAS on one thread: its idle threads spin, and would take cores from the kernels."""
    limit = _blas_limit
    with limit.lock:
        if not limit.user_count:
            limit.limiter = _get_controller().select(user_api="blas").limit(limits=1)
        limit.user_count += 1
    try:
        yield
    finally:
        with limit.lock:
            limit.user_count -= 1
            if not limit.user_count:
                limit.limiter.restore_original_limits()


def _reset_after_fork() -> None:
    """Drop the state that belongs to threads which the child process does not have."""
    global _blas_limit
    _get_pool.cache_clear()
    if _blas_limit.user_count:
        _blas_limit.limiter.restore_original_limits()
    _blas_limit = _BlasLimit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


@cache
def _get_cpu_count() -> int:
    return joblib.cpu_count()


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(_get_cpu_count(), 8), thread_name_prefix="nearkin")


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _get_openmp_runtimes() -> list[Any]:
    return _get_controller().select(user_api="openmp").lib_controllers
