"""A process that compiles kernels into the cache, one at a time, while queries use slower ones.

A thread could not do this: it would hold the GIL, and the lock that Numba needs to load a kernel.
The process ends once it is idle, so it may outlive a short program by a few seconds.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

_IDLE_TIMEOUT = 20  # seconds


def is_background_enabled() -> bool:
    # In a frozen or embedding application, sys.executable is not an interpreter.
    is_interpreter = "python" in os.path.basename(sys.executable or "").lower()
    return is_interpreter and os.environ.get("NEARKIN_BACKGROUND_COMPILE") != "0"


class BackgroundCompiler:
    """The parent's side. Numba's compiler lock serializes the calls."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._build_path: Path | None = None  # of the latest request

    def request_build(self, function: Callable[..., Any], signature: Any, path: Path) -> bool:
        """Have the kernel compiled to `path`, unless the process is busy with another.

        Return False if the caller must compile it, because the process failed to deliver a build.
        """
        is_running = self._process is not None and self._process.poll() is None
        if self._build_path is not None and not self._build_path.exists():
            return is_running
        if path.exists():  # so it is damaged
            return False
        self._build_path = path
        try:
            if not is_running:
                self._process = _start_process()
            assert self._process is not None
            assert self._process.stdin is not None
            request = pickle.dumps((function.__module__, function.__name__, signature))
            self._process.stdin.write(pickle.dumps(request))
        except OSError:
            return False
        return True


def _start_process() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _serve_requests() -> None:
    """Compile until the parent exits or stays silent. Any error ends the process."""
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def read_requests() -> None:
        with contextlib.suppress(EOFError), open(0, "rb") as pipe:
            while True:
                requests.put(pickle.load(pipe))
        requests.put(None)

    if hasattr(os, "nice"):
        os.nice(10)  # the parent's queries come first
    threading.Thread(target=read_requests, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        while request := requests.get(timeout=_IDLE_TIMEOUT):
            module, name, signature = pickle.loads(request)
            getattr(import_module(module), name).compile(signature)


if __name__ == "__main__":
    _serve_requests()
