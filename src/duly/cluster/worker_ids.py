"""Which worker ID a joining node gets."""

from collections.abc import Container

from duly.cluster.port import MAX_NODES, CoordinatorUnavailable


def lowest_free(taken: Container[int]) -> int:
    for worker_id in range(1, MAX_NODES + 1):
        if worker_id not in taken:
            return worker_id
    raise CoordinatorUnavailable(
        f"the cluster has {MAX_NODES} nodes, which is its limit; stop one before adding another"
    )
