"""What offload costs over resident experts, with the MoE kernel that the selector picks.

python -m benchmarks.kernels.offload [--formats dense nvfp4]

Layers have 128 experts of 2048 x 768, and a token takes 8. A time is the median over replays of a
CUDA graph, for one layer and without the router. Results must equal the resident ones.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

import core
from benchmarks.common.script import new_parser, run_on_gpu
from benchmarks.common.timing import (
    GRAPH_SETUP_RUNS,
    ROUNDS,
    KeepResult,
    medians,
    pinned_bandwidth,
    time_calls,
)
from core.ops import Moe, MoeRequest, MoeWeights, PlacementRequest, Pool

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, PREFILL = 128, 8, 2048, 768, 2048
GPU = torch.device("cuda")


class Layer:
    """One layer, resident and placed twice: two layers are enough to evict each other."""

    def __init__(self, device: core.Device, format: str) -> None:
        sizes: dict[str, Any] = {"experts": EXPERTS, "top_k": TOP_K, "max_rows": PREFILL}
        request = MoeRequest(
            dtype="bfloat16", format=format, hidden=HIDDEN, intermediate=INTERMEDIATE, **sizes
        )
        placement = PlacementRequest(dtype="bfloat16", **sizes)
        selection = core.select_backends(
            requests=[request, placement], device=device, verify="never"
        )
        self.device = device
        self.kernel = selection.choices[request].winner.name
        weights = {
            name: request.record(**{k: f.random(GPU) for k, f in request.fields(*shape).items()})
            for name, shape in request.bank_shapes.items()
        }
        self.resident = selection.build(
            request, MoeWeights(gate_up=weights["gate_up"], down=weights["down"])
        )
        self.expert_bytes = sum(bank.nbytes for bank in self.resident.banks) // EXPERTS
        self._new_pool = partial(selection.build(placement), EXPERTS)
        self.pool, self.placed = self.place(self.resident)

    def place(self, moe: Moe) -> tuple[Pool, list[Moe]]:
        pool = self._new_pool()
        return pool, [pool.place(moe) for _ in range(2)]

    def compare(
        self, pool: Pool, calls: Sequence[tuple[Moe, Tensor]], misses: int
    ) -> tuple[float, float]:
        """The seconds of a resident call and of a placed one, which must miss that often."""
        x = torch.randn(len(calls[0][1]), HIDDEN, dtype=torch.bfloat16, device=GPU)
        shares = torch.full((len(x), TOP_K), 1 / TOP_K, device=GPU)
        resident, placed = (
            [KeepResult(partial(layer.run, layer.banks, x, ids, shares)) for layer, ids in steps]
            for steps in ([(self.resident, ids) for _, ids in calls], calls)
        )
        for call in placed:
            call()
        before = pool.traffic().misses
        times = [medians(time_calls([burst], self.device))[0] for burst in (resident, placed)]
        assert all(torch.equal(a.result, b.result) for a, b in zip(resident, placed, strict=True))
        assert pool.traffic().misses - before == misses * len(calls) * (GRAPH_SETUP_RUNS + ROUNDS)
        return times[0], times[1]

    def all_hit(self, tokens: int) -> tuple[float, float]:
        return self.compare(self.pool, [(self.placed[0], routes(tokens)) for _ in range(32)], 0)

    def missing(self, misses: int) -> tuple[float, float]:
        """Going round twice as many experts as there are slots, LRU misses every one."""
        rounds = torch.arange(EXPERTS, dtype=torch.int32, device=GPU).view(-1, misses)
        padded = torch.nn.functional.pad(rounds, (0, -misses % TOP_K), value=-1)
        calls = [(layer, ids.view(-1, TOP_K)) for layer in self.placed for ids in padded]
        return self.compare(self.pool, calls, misses)

    def cold_prefill(self, in_waves: bool) -> tuple[float, float]:
        pool, layers = self.pool, self.placed
        if not in_waves:
            pool, layers = self.place(attrs.evolve(self.resident, run_in_waves=None))
        return self.compare(pool, [(layer, routes(PREFILL)) for layer in layers], EXPERTS)


def routes(tokens: int) -> Tensor:
    """Every expert is as likely as any other."""
    return torch.rand(tokens, EXPERTS, device=GPU).topk(TOP_K).indices.int()


def report(device: core.Device, format: str, memcpy: float) -> None:
    layer = Layer(device, format)
    print(f"\n{format} with {layer.kernel}, {layer.expert_bytes / 1e6:.2f} MB an expert")
    for tokens in (1, 16, 32):
        resident, placed = (1e6 * seconds for seconds in layer.all_hit(tokens))
        print(f"  all hit, {tokens} token(s): {placed - resident:+.2f} us on {resident:.1f}")
    for misses in (1, 8, 64):
        resident, placed = layer.missing(misses)
        rate = misses * layer.expert_bytes / (placed - resident)
        print(f"  {misses} miss(es): {rate / 1e9:.1f} GB/s, {rate / memcpy:.0%} of memcpy")
    for label, in_waves in {"in waves": True, "at once": False}.items():
        resident, placed = (1e3 * seconds for seconds in layer.cold_prefill(in_waves))
        print(f"  cold prefill of {PREFILL}, {label}: {placed:.2f} ms, resident {resident:.2f}")


def main(device: core.Device, formats: Sequence[str]) -> None:
    torch.manual_seed(0)
    memcpy = pinned_bandwidth(device)
    print(f"{device}: pinned memcpy at {memcpy / 1e9:.1f} GB/s")
    for format in formats:
        report(device, format, memcpy)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--formats", nargs="+", default=["dense", "nvfp4"])
    run_on_gpu(main, parser)
