"""A real Dask cluster of worker processes, on loopback."""

from contextlib import contextmanager

from distributed import Client, LocalCluster

LOOPBACK = {"host": "127.0.0.1"} | dict.fromkeys(
    ("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0"
)


@contextmanager
def cluster(workers, folder, **more):
    options = {"threads_per_worker": 1, "local_directory": folder, "memory_limit": 0} | LOOPBACK | more
    with (
        LocalCluster(n_workers=workers, **options) as running,
        Client(running, set_as_default=False) as client,
    ):
        yield client
