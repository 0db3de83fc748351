"""Polars' thread pool does not survive `fork`: in the child, any parallel operation hangs."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_WORKER_NAME = re.compile(r"polars-\d|tokio-|async-executor")
_was_started = _is_blocked = False


def is_polars_blocked() -> bool:
    """Return whether this process was forked from one that had started Polars' threads."""
    return _is_blocked


def _record_polars_threads() -> None:
    global _was_started
    _was_started = "polars" in sys.modules
    if _was_started and sys.platform == "linux":  # which can tell an import from a use
        with suppress(OSError):  # a thread ended meanwhile
            threads = Path("/proc/self/task").glob("*/comm")
            _was_started = any(_WORKER_NAME.match(path.read_text()) for path in threads)


def _mark_child() -> None:
    global _is_blocked
    _is_blocked |= _was_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_polars_threads, after_in_child=_mark_child)
