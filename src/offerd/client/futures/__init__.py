"""Python functions on the cluster, behind `concurrent.futures.Executor`.

`executor` is the user's side. `pool` decides, in a thread of its own, how many workers there are and which takes a
call. `worker` is one of them as the client sees it, `channel` is the connection to it, and `remote` is its program.
`factory` starts workers, for the pool and for Dask. `handles` pickles a shared value, and `sharing` gets it to workers.
"""

from offerd.client.futures.executor import ClusterExecutor
from offerd.client.futures.handles import Shared
from offerd.client.futures.worker import WorkerLostError

__all__ = ["ClusterExecutor", "Shared", "WorkerLostError"]
