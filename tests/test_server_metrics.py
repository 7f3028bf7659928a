"""What the server gives Prometheus."""

import collections
import contextlib
from types import SimpleNamespace

import psutil
import pytest

from core.server.metrics import Metrics
from support.loop import wait_until
from support.server import ENDLESS
from support.templates import needs_templates

pytestmark = needs_templates

COMPLETE = "/v1/completions"


def test_metrics_count_a_reply(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "inter_token_latency_seconds_count"]
    names += [
        f"{each}_seconds_count"
        for each in ("time_to_first_token", "e2e_request_latency", "request_queue_time")
    ]
    names += ['request_success_total{finished_reason="length",model_name="org/tiny"}']
    server.wait_until_idle()
    before = [server.metric(f"vllm:{name}") for name in names]
    server.call(COMPLETE, {"prompt": "abc", "max_tokens": 5, "ignore_eos": True})
    after = [server.metric(f"vllm:{name}") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [3, 5, 4, 1, 1, 1, 1]
    with contextlib.closing(server.send(COMPLETE, ENDLESS)):
        wait_until(lambda: 0 < server.metric("vllm:kv_cache_usage_perc") < 1)
    server.wait_until_idle()


def test_metrics_count_drafts():
    names = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
    stats = collections.defaultdict(lambda: 1, drafted_tokens=7, accepted_tokens=4)
    registry = Metrics(SimpleNamespace(stats=lambda: stats), "m").registry
    assert [registry.get_sample_value(name, {"model_name": "m"}) for name in names] == [7, 4]


def test_metrics_have_the_engines_process(server):
    started = psutil.Process(server.process.pid).create_time()
    assert server.metric("engine_process_start_time_seconds") == pytest.approx(started, abs=1)
