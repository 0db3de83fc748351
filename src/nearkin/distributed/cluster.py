"""Reaching a cluster, and running tasks on it."""

import asyncio
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from distributed import Client, Future, LocalCluster, Security, get_client, get_worker, rpc
from distributed.comm import get_address_host_port, normalize_address

LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT = 8

_worker_locks: dict[str, threading.Lock] = {}  # by worker, since several may share a process


@contextmanager
def connect(address: str) -> Iterator[Client]:
    """Connect to a Dask scheduler, as the current client until the block ends.

    Parameters
    ----------
    address : str
        Such as "tcp://10.0.0.5:8786". "local" starts a cluster on this machine, which listens on
        loopback alone, has no dashboard and stops with the block.

    Raises
    ------
    ConnectionError
        If no scheduler has answered after 8 seconds.
    """
    if address == "local":
        with create_local_cluster() as cluster, Client(cluster) as client:
            yield client
    else:
        with _connect_to_scheduler(address) as client:
            yield client


def _connect_to_scheduler(address: str) -> Client:
    try:
        get_address_host_port(normalize_address(address))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f'"{address}" is not a scheduler address ({error}). '
            'Give one such as tcp://10.0.0.5:8786, or "local".'
        ) from error
    try:
        # In a thread of its own, because a notebook's thread already runs an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _check_scheduler(address)).result()
    except Exception as error:  # another service's reply can be misread in many ways
        raise ConnectionError(
            f"No Dask scheduler answers at {address}. Check the address that `dask scheduler` "
            'printed, or give "local" to start a cluster on this machine.'
        ) from error
    client = Client(address)
    if not client.nthreads():
        logging.getLogger("nearkin").warning(
            "The scheduler has no workers, so work will wait. Start one with: dask worker %s",
            address,
        )
    return client


async def _check_scheduler(address: str) -> None:
    """Dask's own timeout does not cover a port that accepts a connection and never replies."""
    credentials = Security().get_connection_args("client")
    async with asyncio.timeout(CONNECT_TIMEOUT), rpc(address, connection_args=credentials) as peer:
        if (server_type := (await peer.identity())["type"]) != "Scheduler":
            raise ConnectionError(f"{address} is a Dask {server_type}.")


def create_local_cluster(**options: Any) -> LocalCluster:
    """Start worker processes that no other machine can reach."""
    return LocalCluster(
        host=LOOPBACK,
        dashboard_address=None,
        # Even with no dashboard the scheduler serves HTTP, by default on a fixed port.
        scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
        silence_logs=logging.ERROR,
        **options,
    )


def get_current_client() -> Client:
    try:
        return get_client()
    except ValueError:
        raise ValueError(
            "There is no Dask client. Create a distributed.Client first, or work inside "
            '`with nearkin.distributed.connect("local"):`.'
        ) from None


def count_workers(client: Client) -> int:
    """Return how many ways to split work. A cluster that is still empty counts as one worker."""
    return max(1, len(client.nthreads()))


def submit_task(
    client: Client, function: Callable[..., Any], *arguments: Any, worker: str | None = None
) -> Future:
    """Run one task, on `worker` while that lives. The scheduler keeps the arguments for a rerun."""
    with warnings.catch_warnings():
        # Dask advises scattering large arguments, but scattered data dies with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        key = f"nearkin-{function.__name__.strip('_')}-{uuid4().hex}"
        return client.submit(
            function, *arguments, key=key, workers=worker, allow_other_workers=worker is not None
        )


def upload_value(client: Client, value: Any, worker: str | None = None) -> Future:
    """Put a value on the cluster, where tasks can share it."""
    return submit_task(client, _return_value, value, worker=worker)


def _return_value(value: Any) -> Any:
    return value


@contextmanager
def acquire_worker_threads() -> Iterator[int]:
    """Wait for this worker's other searches, then yield the number of threads it is allowed.

    One search on all the threads keeps them busy however few shards the worker has, and never
    builds an index twice.
    """
    worker = get_worker()
    with _worker_locks.setdefault(worker.address, threading.Lock()):
        yield worker.state.nthreads
