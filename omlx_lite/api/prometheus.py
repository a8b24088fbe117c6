"""The Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from omlx_lite.api.serializers import serialize_counts, serialize_engine_status
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.metrics import RequestRecord

_COUNTER_DESCRIPTIONS = {
    "cache_misses": "Requests with a miss report",
    "prompt_tokens": "Prompt tokens that were cached or prefilled",
    "cached_tokens": "Prompt tokens that came from the cache",
    "output_tokens": "Tokens generated",
    "reasoning_tokens": "Tokens generated inside think blocks",
    "replayed": "Turns whose reasoning was restored",
    "restored_tokens": "Reasoning tokens restored",
    "replay_misses": "Turns that came without reasoning and had no record",
    "draft_tokens": "Tokens drafted for speculative decoding",
    "accepted_draft_tokens": "Draft tokens that the model accepted",
}
_TTFT_BUCKETS = [0.01 * 2**power for power in range(16)]


class PrometheusExporter(Collector):
    def __init__(self, context: ServingContext) -> None:
        self._context, self._registry = context, CollectorRegistry()
        registry = self._registry
        self._requests = Counter(
            "omlx_lite_requests", "Requests", ["model", "protocol", "finish"], registry=registry
        )
        self._counters = {
            name: Counter(f"omlx_lite_{name}", description, ["model"], registry=registry)
            for name, description in _COUNTER_DESCRIPTIONS.items()
        }
        self._ttft = Histogram(
            "omlx_lite_first_token_seconds",
            "TTFT",
            ["model"],
            buckets=_TTFT_BUCKETS,
            registry=registry,
        )
        registry.register(self)
        context.metrics.observers.append(self._observe_request)

    async def get_metrics(self, context: ServingContext, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        num_active = len(self._context.metrics.active_records)
        yield GaugeMetricFamily(
            "omlx_lite_active_requests", "Requests running or waiting", num_active
        )
        for section, values in serialize_engine_status(self._context).items():
            gauge = GaugeMetricFamily(
                f"omlx_lite_{section}", f"{section} of /api/stats", labels=["figure"]
            )
            for name, value in values.items():
                gauge.add_metric([name], value)
            yield gauge

    def _observe_request(self, record: RequestRecord) -> None:
        self._requests.labels(record.model, record.protocol, record.finish_reason).inc()
        if record.finish_reason == "refused":
            return
        counts = {"cache_misses": bool(record.miss), "prompt_tokens": record.num_computed_tokens}
        for name, count in (serialize_counts(record) | counts).items():
            self._counters[name].labels(record.model).inc(count)
        if record.ttft_seconds is not None:
            self._ttft.labels(record.model).observe(record.ttft_seconds)
