"""Progress messages for a long fit."""

import logging
import sys
import time

_logger = logging.getLogger("nearkin.progress")
_QUIET_SECONDS = 5.0


class Progress:
    """Logs each step at level INFO, and prints it on standard error as `verbose` says.

    "auto" prints, in a terminal or a notebook, once the fit has run for a few seconds.
    """

    def __init__(self, verbose: bool | str) -> None:
        self._started = time.monotonic()
        self._quiet_seconds = 0.0 if verbose else float("inf")
        if verbose == "auto":
            is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
            self._quiet_seconds = _QUIET_SECONDS if is_watched else float("inf")

    def report_step(self, description: str) -> None:
        seconds = time.monotonic() - self._started
        _logger.info("%s", description)
        if seconds >= self._quiet_seconds:
            sys.stderr.write(f"[nearkin {seconds:3.0f} s] {description}\n")
