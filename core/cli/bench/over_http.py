"""The throughput and the latencies of a running server, as its clients see them."""

import itertools
import statistics
from typing import Any

import attrs
import numpy as np

from core.checkpoint.config import Config
from core.checkpoint.hub import open_repository, retry_after_squash
from core.cli.bench.client import Client, Run
from core.cli.bench.measure import FORMAT_VERSION
from core.cli.bench.workload import Workload
from core.errors import require_count
from core.models.limits import MAX_VOCABULARY


def measure_server(
    client: Client, model: str, revision: str | None, work: Workload, clients: int, repeats: int
) -> dict[str, Any]:
    """Time `repeats` runs, after one request from each client that warms the server up."""
    require_count("repeats", repeats)
    clients = min(work.requests, require_count("max_batch", clients))
    prompts, names = work.prompts(_vocabulary(model, revision)), client.models()
    name = model if model in names else names[0]
    client.run(name, prompts[:clients], work.output_tokens, clients)
    runs = [client.run(name, prompts, work.output_tokens, clients) for _ in range(repeats)]
    return {
        "format_version": FORMAT_VERSION,
        "mode": "http",
        "url": client.url,
        "served_model": name,
        **attrs.asdict(work),
        "concurrency": clients,
        **figures_of(runs, work),
    }


def figures_of(runs: list[Run], work: Workload) -> dict[str, Any]:
    """The rates are those of the median run. The latencies are over the replies of all runs."""
    seconds = statistics.median(run.seconds for run in runs)
    replies = [reply for run in runs for reply in run.replies]
    firsts = [reply.arrivals[0] - reply.sent for reply in replies]
    gaps = [b - a for reply in replies for a, b in itertools.pairwise(reply.arrivals)]
    return {
        "runs_s": [run.seconds for run in runs],
        "time_s": seconds,
        "requests_per_s": work.requests / seconds,
        "output_tokens_per_s": work.requests * work.output_tokens / seconds,
        "total_tokens_per_s": work.requests * work.length / seconds,
        "first_token_s": _percentiles(firsts),
        "between_tokens_s": _percentiles(gaps),
    }


def describe_latency(seconds: dict[str, float] | None) -> str:
    if seconds is None:
        return "unknown, since each reply came in one chunk"
    return f"median {seconds['median'] * 1e3:.2f} ms, p99 {seconds['p99'] * 1e3:.2f} ms"


def _percentiles(samples: list[float]) -> dict[str, float] | None:
    if not samples:
        return None
    median, p99 = np.percentile(samples, [50, 99]).tolist()
    return {"median": median, "p99": p99}


@retry_after_squash
def _vocabulary(model: str, revision: str | None) -> int:
    return Config.read(open_repository(model, revision)).count("vocab_size", most=MAX_VOCABULARY)
