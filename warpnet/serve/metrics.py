"""What is kept of each request: Prometheus's metrics, and a short log."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warpnet.serve.runtime.served import ServedModel

CLIENT_CLOSED = 499  # nginx's status for a client that left
LOG_CHARACTERS = 200
_LOG_ENTRIES = 200
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAUGES = {
    "running": "Requests in the present batch, and replies being written",
    "waiting": "Requests and replies that wait for a turn",
    "cache_pages": "Pages of the key-value cache that replies hold",
    "cache_bytes": "Memory given to the key-value cache",
}
_TOTALS = {
    "batches": "Shared runs of an encoder, and steps of a decoder",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Tokens that speculation guessed",
    "accepted_tokens": "Guessed tokens that the model kept",
}


@dataclass(slots=True)
class LogEntry:
    """One request. Only `text` may hold anything that a client wrote."""

    route: str
    model: str = ""
    status: int = 200
    code: str = ""
    inputs: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    first_token_seconds: float | None = None
    text: str | None = None
    at: float = field(default_factory=time.time)
    number: int = 0


class Metrics:
    """It belongs to the event loop."""

    def __init__(self, models: Mapping[str, ServedModel], keeps_text: bool) -> None:
        self._models, self.keeps_text = models, keeps_text
        self.log: deque[LogEntry] = deque(maxlen=_LOG_ENTRIES)
        self._numbers, self._fresh = count(1), list[LogEntry]()
        self.registry = registry = CollectorRegistry()
        labels = "model", "route"
        self._requests = Counter("warpnet_requests", "Requests that ended", (*labels, "status"), registry=registry)
        self._tokens = Counter("warpnet_input_tokens", "Tokens in inputs and prompts", ["model"], registry=registry)
        self._seconds = Histogram(
            "warpnet_request_seconds", "Time taken by successful requests", labels, buckets=_BUCKETS, registry=registry
        )
        self._first_token = Histogram(
            "warpnet_first_token_seconds", "Wait for a first token", ["model"], buckets=_BUCKETS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def add(self, entry: LogEntry) -> None:
        """Note a request that has ended."""
        entry.number, entry.text = next(self._numbers), entry.text if self.keeps_text else None
        self.log.append(entry)
        self._fresh.append(entry)
        self._requests.labels(entry.model, entry.route, entry.status).inc()
        if entry.input_tokens:
            self._tokens.labels(entry.model).inc(entry.input_tokens)
        if entry.status == 200:
            self._seconds.labels(entry.model, entry.route).observe(entry.seconds)
        if entry.first_token_seconds is not None:
            self._first_token.labels(entry.model).observe(entry.first_token_seconds)

    def take_fresh(self) -> list[LogEntry]:
        """The entries since the last call."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def keep_text(self, wanted: bool) -> None:
        """Switching text off also forgets what was kept."""
        self.keeps_text = wanted
        if not wanted:
            for entry in self.log:
                entry.text = None

    def collect(self) -> Iterator[Metric]:
        """The models' state, for Prometheus."""
        for family, words, read in (
            (GaugeMetricFamily, _GAUGES, ServedModel.gauges),
            (CounterMetricFamily, _TOTALS, ServedModel.totals),
        ):
            for key, meaning in words.items():
                metric = family(f"warpnet_{key}", meaning, labels=["model"])
                for name, served in self._models.items():
                    metric.add_metric([name], read(served)[key])
                yield metric
        held = GaugeMetricFamily("warpnet_queue_places", "Places of the queue that are taken", labels=["model"])
        for name, served in self._models.items():
            held.add_metric([name], served.held)
        yield held
