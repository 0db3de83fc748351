"""--scheduler: predicting on a Dask cluster."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Annotated, Any

import typer

Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler",
        metavar="ADDRESS",
        help="Search on this Dask cluster; local starts one on this machine.",
        rich_help_panel="Model",
    ),
]


@contextmanager
def connect_scheduler(scheduler: str | None) -> Iterator[Callable[[Any], Any]]:
    """Yield a function from a fitted model to one that gives the same answers on the cluster."""
    if scheduler is None:
        yield lambda model: model
        return
    try:
        from nearkin.distributed import Broadcast, connect
    except ImportError as error:
        raise ValueError(f"--scheduler: {error}") from error
    from distributed import KilledWorker
    from distributed.utils import silence_logging_cmgr

    try:
        # Dask logs tracebacks for the failures that are reported below in one line.
        with silence_logging_cmgr(logging.CRITICAL), connect(scheduler):
            yield Broadcast
    except CancelledError as error:
        raise ConnectionError(
            f"The connection to the scheduler at {scheduler} was lost."
        ) from error
    except KilledWorker as error:
        raise ChildProcessError(
            "Several workers in succession died on the same task. They may lack the memory to hold "
            "the model; their logs will say."
        ) from error
