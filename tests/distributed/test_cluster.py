import os

import psutil
import pytest

from nearkin.distributed import connect


def test_a_local_cluster_listens_on_loopback_alone(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    sockets = [one for process in processes for one in process.net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}


def test_a_malformed_address_is_named():
    with pytest.raises(ValueError, match="not a scheduler address"), connect("127.0.0.1:port"):
        pass


def test_the_address_of_a_worker_or_a_web_page_is_not_a_scheduler(client, monkeypatch):
    monkeypatch.setattr("nearkin.distributed.cluster.CONNECT_TIMEOUT", 0.5)
    page = f"127.0.0.1:{client.cluster.scheduler.http_server.port}"
    for address in next(iter(client.nthreads())), page:
        with pytest.raises(ConnectionError, match="No Dask scheduler"), connect(address):
            pass
