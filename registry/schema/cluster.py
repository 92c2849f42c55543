"""The settings for training on Ray's workers."""

import attrs

from registry.schema.fields import NOT_EMPTY, NOT_NEGATIVE, POSITIVE, at_most, operational


@attrs.frozen(kw_only=True)
class Cluster:
    """Training on Ray. With neither workers nor an address, one process trains and Ray is not used."""

    workers: int | None = operational(
        None, "Ray workers, one for each GPU. On a cluster, None takes all of its GPUs.", POSITIVE, at_most(100_000)
    )
    address: str | None = operational(
        None, "A running Ray cluster, as HOST:PORT or auto. None takes RAY_ADDRESS, or else starts one.", NOT_EMPTY
    )
    max_restarts: int = operational(3, "How often the workers restart from the last checkpoint.", NOT_NEGATIVE)
    dashboard_port: int | None = operational(
        None,
        "Serve Ray's dashboard on this port of 127.0.0.1, in a cluster that the run starts.",
        POSITIVE,
        at_most(65535),
    )
    interface: str | None = operational(
        None, "Network interface of node 0 that the others reach, where there is no MASTER_ADDR.", NOT_EMPTY
    )
    join_seconds: float | None = operational(
        None, "How long nodes wait for each other. None takes RAY_WAIT_TIMEOUT, or else 1800.", POSITIVE
    )
    scale_up_seconds: float = operational(
        5.0, "How long a cluster that has too few free devices is given to grow.", NOT_NEGATIVE
    )
