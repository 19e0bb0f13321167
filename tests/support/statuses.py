"""A made-up status, for whatever presents one."""

from shardwell.cluster.status import Counters, Load, ReplicaStatus, Status, WorkerStatus


def busy_status(*states, **counters):
    """A replica of two ranks in each of these states."""
    replicas = [
        ReplicaStatus(
            index,
            state,
            tensor_parallel_size=2,
            workers=[
                WorkerStatus(
                    rank, 4100 + gpu, f"host{index}", f"GPU {gpu} (GPU-8f2c…)", True, 43 << 30
                )
                for rank, gpu in enumerate((4 + 2 * index, 5 + 2 * index))
            ],
            load=Load(12, 3, 1000, 420, 8192, 1234.5),
        )
        for index, state in enumerate(states)
    ]
    state = "ready" if set(states) == {"ready"} else "degraded"
    return Status(
        "qwq",
        state,
        "qwq-32b",
        131072,
        endpoint="http://head:8000",
        replicas=replicas,
        incident_counts={"exited": 1},
        counters=Counters(**counters),
    )
