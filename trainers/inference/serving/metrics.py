"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

_SECONDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """The metrics of one server."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("trainbook_requests", "Requests, by how they ended.", ["outcome"], registry=registry)
        self.strays = Counter("trainbook_stray_states", "States far outside the training range.", registry=registry)
        self.clients = Gauge("trainbook_clients", "Open connections.", registry=registry)
        self.waiting = Gauge("trainbook_waiting_requests", "Requests without an answer yet.", registry=registry)
        self.request_seconds = Histogram(
            "trainbook_request_seconds", "Time from a request to its answer.", buckets=_SECONDS, registry=registry
        )
        self.model_seconds = Histogram(
            "trainbook_model_seconds", "The model's time for one batch.", buckets=_SECONDS, registry=registry
        )
        self.batch_size = Histogram(
            "trainbook_batch_size", "Requests in one batch.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry
        )

    def text(self) -> str:
        return generate_latest(self._registry).decode()
