"""The same exact answers over Dask collections, on a `distributed` cluster.

Each partition of the training rows becomes a shard: a local `Index` that stays on a worker. Queries
go to every shard in blocks, and the answers merge by (distance, row index in the whole table). The
client holds the targets, and votes with the local estimators' code.

Everything on the cluster is the result of a task, never scattered data, so the scheduler can
compute again whatever a lost worker held.
"""

try:
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError("This needs Dask: pip install 'nearkin[distributed]'") from error

from nearkin.distributed.broadcasting import Broadcast
from nearkin.distributed.cluster import connect
from nearkin.distributed.estimators import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestNeighbors,
)

__all__ = [
    "Broadcast",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "NearestNeighbors",
    "connect",
]
