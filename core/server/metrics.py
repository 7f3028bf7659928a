"""Prometheus metrics, under the names that dashboards for vLLM read."""

import os
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import core

_LABEL = "model_name"
_STEPS = (1, 1.5, 2, 3, 5, 7)
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in _STEPS]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, llm: core.RemoteLLM, model_name: str) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(llm, model_name))
        ProcessCollector(registry=registry)
        ProcessCollector("engine", pid=lambda: str(os.getppid()), registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            buckets = _SECONDS if name.endswith("_seconds") else _TOKENS
            family = Histogram(f"vllm:{name}", text, [_LABEL], buckets=buckets, registry=registry)
            return family.labels(model_name)

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "Between a reply's tokens.")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to last token.")
        self.queue_time = histogram("request_queue_time_seconds", "Waiting to join the batch.")
        self.decode_time = histogram("request_decode_time_seconds", "From first to last token.")
        self.prompt_length = histogram("request_prompt_tokens", "The length of prompts.")
        self.reply_length = histogram("request_generation_tokens", "The length of replies.")
        labels = [_LABEL, "finished_reason"]
        finished = Counter("vllm:request_success", "Replies ended.", labels, registry=registry)
        self.finished = {
            reason: finished.labels(model_name, reason)
            for reason in ("stop", "length", "abort", "error")
        }


class _EngineCollector(Collector):
    def __init__(self, llm: core.RemoteLLM, model_name: str) -> None:
        self._llm, self._model_name = llm, model_name

    def collect(self) -> Iterator[Metric]:
        stats, gauge, counter = self._llm.stats(), GaugeMetricFamily, CounterMetricFamily
        usage = stats["used_kv_pages"] / stats["kv_pages"]
        drafted, accepted = stats["drafted_tokens"], stats["accepted_tokens"]
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Sequences in the batch.", stats["running"]),
            (gauge, "num_requests_waiting", "Sequences in the queue.", stats["waiting"]),
            (gauge, "kv_cache_usage_perc", "The used share of the KV cache, 0 to 1.", usage),
            (counter, "prompt_tokens", "Tokens of prompts.", stats["prompt_tokens"]),
            (counter, "prompt_tokens_cached", "Of those, not computed.", stats["cached_tokens"]),
            (counter, "prefix_cache_queries", "Tokens looked up.", stats["prompt_tokens"]),
            (counter, "prefix_cache_hits", "Of those, found.", stats["cached_tokens"]),
            (counter, "generation_tokens", "Tokens of replies.", stats["generated_tokens"]),
            (counter, "num_preemptions", "Sequences preempted.", stats["preemptions"]),
            (counter, "spec_decode_num_draft_tokens", "Tokens drafted.", drafted),
            (counter, "spec_decode_num_accepted_tokens", "Of those, accepted.", accepted),
        ):
            family = kind(f"vllm:{name}", text, labels=[_LABEL])
            family.add_metric([self._model_name], value)
            yield family
