"""Prometheus metrics, under vLLM's names, which benchmarks and dashboards read."""

import functools
from typing import Any

import jax.monitoring
import prometheus_client as prometheus

from specjax.engine import Completion, RequestOutput
from specjax.engine.scheduler import Load

SECONDS = [round(step * 10**power, 3) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_COMPILED = "/jax/core/compile/backend_compile_duration"


class Metrics:
    """One server's counters. `depth` is the most tokens on one path of a draft."""

    def __init__(self, model: str, depth: int) -> None:
        prometheus.disable_created_metrics()  # A benchmark would add them to their counters.
        self._registry, self._model = prometheus.CollectorRegistry(), model
        prometheus.ProcessCollector(registry=self._registry)
        self._registry.register(_compilations())
        gauge, counter = (
            functools.partial(self._new, kind) for kind in (prometheus.Gauge, prometheus.Counter)
        )
        seconds = functools.partial(self._new, prometheus.Histogram, buckets=SECONDS)
        self._load = (
            gauge("num_requests_running", "Requests that have a row."),
            gauge("num_requests_waiting", "Requests that wait for a row."),
            gauge("kv_cache_usage_perc", "The share of the batch's KV cache that is in use."),
        )
        self._prompt = counter("prompt_tokens", "Tokens of prompts.")
        self._generated = counter("generation_tokens", "Tokens of outputs.")
        self._queries = counter("prefix_cache_queries", "Tokens sought in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Tokens found in the prefix cache.")
        self._drafts = counter("spec_decode_num_drafts", "Rounds of a row that had a draft.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Drafted tokens.")
        self._verified = counter("spec_decode_num_verified_tokens", "Those that were scored.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Those that were accepted.")
        self._by_position = prometheus.Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens, by their place in the draft.",
            ["model_name", "position"],
            registry=self._registry,
        )
        for position in range(depth):
            self._by_position.labels(model, position)
        self._first_token = seconds("time_to_first_token_seconds", "From arrival to an output.")
        self._between = seconds("inter_token_latency_seconds", "From one round to the next.")
        self._whole = seconds("e2e_request_latency_seconds", "From arrival to the end.")

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def note_load(self, load: Load) -> None:
        for gauge, value in zip(self._load, load, strict=True):
            gauge.set(value)

    def note_output(self, output: RequestOutput, age: float, gap: float | None) -> None:
        """Takes the seconds since the request arrived, and since its last output if it had one."""
        if output.error is not None:
            return
        self._generated.inc(len(output.tokens))
        if gap is None:
            self._first_token.observe(age)
            self._prompt.inc(len(output.request.prompt))
            self._queries.inc(len(output.request.prompt))
            self._hits.inc(output.cached_tokens)
        else:
            self._between.observe(gap)
        if output.completion:
            self._whole.observe(age)
            self._note_rounds(output.completion)

    def _note_rounds(self, completion: Completion) -> None:
        rounds = [one.accepted for one in completion.by_round if one.drafted]
        self._drafts.inc(len(rounds))
        self._drafted.inc(completion.drafted)
        self._verified.inc(completion.drafted)
        self._accepted.inc(completion.accepted)
        for position in range(max(rounds, default=0)):
            count = sum(accepted > position for accepted in rounds)
            self._by_position.labels(self._model, position).inc(count)

    def _new(self, kind: Any, name: str, help: str, **options: Any) -> Any:
        metric = kind(f"vllm:{name}", help, ["model_name"], registry=self._registry, **options)
        return metric.labels(self._model)


@functools.cache
def _compilations() -> prometheus.Counter:
    counter = prometheus.Counter(
        "specjax:compiled_programs", "Programs compiled, or read from JAX's cache.", registry=None
    )
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: counter.inc(event == _COMPILED)
    )
    return counter
