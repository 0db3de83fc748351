import dask
import pytest
from distributed import Client

from nearkin.distributed.cluster import create_local_cluster

TIMEOUT = "300s"  # a busy machine must not look like a dead worker


@pytest.fixture(scope="package")
def client():
    """A real scheduler and two worker processes of one thread each, on loopback."""
    settings = {
        "distributed.comm.timeouts.connect": TIMEOUT,
        "distributed.comm.timeouts.tcp": TIMEOUT,
    }
    with (
        dask.config.set(settings),
        create_local_cluster(n_workers=2, threads_per_worker=1) as cluster,
        Client(cluster) as client,
    ):
        yield client
