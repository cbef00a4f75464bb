"""Prometheus metrics. Nothing is recorded per token: a request counts when it ends, the engines when scraped."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gorgon.protocol.exchange import Exchange
from gorgon.server.models import Models
from gorgon.server.served import Totals

_REQUEST_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1)
_GAUGES = {
    "running": ("requests_running", "Sequences in the batch."),
    "waiting": ("requests_waiting", "Sequences in the queue."),
    "pages": ("pages", "K/V pages in all."),
    "pages_used": ("pages_used", "Pages that sequences hold."),
    "pages_cached": ("pages_cached", "Pages kept for later prompts."),
}
_COUNTERS = {
    "steps": "Passes of the model.",
    "drafted_tokens": "Drafted tokens that were verified.",
    "accepted_tokens": "Drafted tokens that were accepted.",
}


class Metrics:
    def __init__(self, models: Models) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        registry.register(_ModelCollector(models))
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"gorgon_{name}_seconds", meaning, buckets=buckets, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"gorgon_{name}", meaning, labels, registry=registry)

        self._first_token = histogram("time_to_first_token", "Queue and prefill, per choice.", _REQUEST_SECONDS)
        self._per_token = histogram("time_per_output_token", "The mean of each choice.", _TOKEN_SECONDS)
        self._duration = histogram("request_duration", "Of requests that were answered.", _REQUEST_SECONDS)
        self._requests = counter("requests", "By outcome; 499 is a client that hung up.", "route", "status")
        self._prompt = counter("prompt_tokens", "Tokens of prompts.")
        self._cached = counter("cached_tokens", "Tokens of prompts whose K/V were reused.")
        self._completion = counter("completion_tokens", "Tokens generated.")

    def record(self, route: str, status: int, seconds: float, exchange: Exchange | None) -> None:
        self._requests.labels(route, status).inc()
        if exchange is None:
            return
        if status == 200:
            self._duration.observe(seconds)
        usage = exchange.usage()
        self._prompt.inc(usage.prompt_tokens)
        self._cached.inc(usage.cached_tokens)
        self._completion.inc(usage.answer_tokens)
        for output in exchange.outputs.values():
            if output.token_ids:
                self._first_token.observe(output.prefill_seconds)
            if output.tokens_per_second:
                self._per_token.observe(1 / output.tokens_per_second)


class _ModelCollector(Collector):
    """Adds up all models. The counters include the engines that have been unloaded, so they never go back."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._totals()
        loaded = GaugeMetricFamily("gorgon_model_loaded", "1 if the model is loaded.", labels=["model"])
        loads = CounterMetricFamily("gorgon_model_loads", "Times that the model was loaded.", labels=["model"])
        for model in self._models.all:
            loaded.add_metric([model.name], model.loaded)
            loads.add_metric([model.name], model.loads)
        yield from (loaded, loads)

    def _gauges(self) -> Iterator[Metric]:
        statistics = [model.engine.statistics() for model in self._models.all if model.engine and model.loaded]
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"gorgon_{name}", meaning, sum(getattr(each, field) for each in statistics))
        yield GaugeMetricFamily("gorgon_requests_awaiting_model", "For a load, or for room.", self._models.waiting)

    def _totals(self) -> Iterator[Metric]:
        totals = sum((model.totals() for model in self._models.all), Totals())
        for field, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"gorgon_{field}", meaning, totals.counts.get(field, 0))
        stages = CounterMetricFamily("gorgon_decode_seconds", "In steps that only decode.", labels=["stage"])
        for stage, seconds in totals.stage_seconds.items():
            stages.add_metric([stage], seconds)
        yield stages
