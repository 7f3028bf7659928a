"""A decode step with offloaded experts, against the resident step plus the time of its misses.

python benchmarks/offload_step.py [CONFIG_FOLDER] [LIMIT]

Left alone, a model with random weights routes every step alike and misses nothing. So its embedding
is scaled until the token decides the routing, and tokens are drawn at random. A new token then goes
to experts all but uniformly, and a repeated one to those that it has just fetched.
"""

import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import core
from core.checkpoint.random import random_weights
from core.cli.bench.measure import peak_memory
from core.engine.engine import Engine
from core.engine.pool import Sequence
from core.engine.runner import Runner
from core.engine.scheduler import Scheduler
from core.ops import Traffic
from core.units import GiB, format_bytes, parse_bytes

CONFIG = str(Path(__file__).parent / "configs/Qwen3-30B-A3B")
ROUTINGS = {"a new token at every step": 1, "a new token at every fourth step": 4}
WARM_STEPS, STEPS = 12, 64
EMBEDDING_GAIN = 200
TARGET = 1.25


class Timing(NamedTuple):
    seconds: float
    """Of a step."""

    traffic: Traffic
    logits: torch.Tensor
    """Of the last step."""


def run(selection: core.Selection) -> tuple[list[Timing], int]:
    """A timing for each routing, and the peak of device memory from loading on."""
    model, device = selection.model, selection.device.torch_device
    assert model is not None
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats(device)
    read = random_weights(device)
    engine = Engine(
        selection,
        model,
        lambda p: read(p).mul_(EMBEDDING_GAIN) if p is model.embedding else read(p),
    )
    draw, sequence = random.Random(0), Sequence([0], model.max_context)
    scheduler = Scheduler(engine.pool, [sequence], model.max_step_tokens)

    def decode(runner: Runner, steps: int, period: int) -> torch.Tensor:
        """One step ahead of the device, as the engine runs."""
        done = torch.cuda.current_stream().record_event()
        for index in range(steps):
            step = scheduler.next_step()
            assert step is not None
            logits = runner.next_logits(step)
            before, done = done, torch.cuda.current_stream().record_event()
            before.synchronize()
            tokens = sequence.tokens
            tokens.append(tokens[-1] if index % period else draw.randrange(model.vocabulary))
        return logits.cpu()

    def measure(runner: Runner, period: int) -> Timing:
        decode(runner, WARM_STEPS, period)
        selection.pools.restart_count()
        start = time.perf_counter()
        logits = decode(runner, STEPS, period)
        return Timing((time.perf_counter() - start) / STEPS, selection.pools.traffic(), logits)

    timings = engine.run_locked(lambda runner: [measure(runner, n) for n in ROUTINGS.values()])
    peak = peak_memory(device)
    engine.close()
    return timings, peak


def pinned_bandwidth(device: torch.device) -> float:
    """Bytes per second in the fastest of a few large copies to the device."""
    host = torch.zeros(GiB // 2, dtype=torch.uint8, pin_memory=True)
    there = torch.empty_like(host, device=device)

    def seconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        there.copy_(host, non_blocking=True)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return host.nbytes / min(seconds() for _ in range(8))


def report(routing: str, resident: Timing, offloaded: Timing, bandwidth: float) -> bool:
    """Whether there were misses, and they met the target."""
    missed = offloaded.traffic.bytes_moved / STEPS
    ratio = offloaded.seconds / (resident.seconds + missed / bandwidth)
    is_equal = torch.equal(offloaded.logits, resident.logits)
    print(
        f"{routing}:\n"
        f"  {resident.seconds * 1e3:.3f} ms resident, {offloaded.seconds * 1e3:.3f} ms offloaded, "
        f"with {'equal' if is_equal else 'DIFFERENT'} logits\n"
        f"  hit rate {offloaded.traffic.hit_rate:.1%}, {missed / 1e6:.1f} MB missed a step\n"
        f"  step / (resident + missed / bandwidth) is {ratio:.3f}, and the target is {TARGET}"
    )
    return missed > 0 and is_equal and ratio <= TARGET


def main(folder: str = CONFIG, limit: str = "16GiB") -> int:
    def select(moe_backend: str, memory_limit: str | None) -> core.Selection:
        return core.select_backends(
            folder,
            device="cuda",
            max_batch=1,
            memory_limit=memory_limit,
            cuda_graphs=True,
            verify="never",
            moe_backend=moe_backend,
        )

    whole, capped = select("fused", None), select("auto", limit)
    if not capped.memory.slots:
        raise core.ArchfitError(f"{folder} fits in {limit}, so there is nothing to offload")
    print(f"{capped.device}, batch 1, random weights, {STEPS} steps after {WARM_STEPS}")
    resident, peak = run(whole)
    planned = format_bytes(whole.memory.planned_bytes)
    print(f"resident: peak {format_bytes(peak)}, planned {planned}", flush=True)
    offloaded, peak = run(capped)
    cap, memory = parse_bytes("LIMIT", limit), capped.memory
    print(
        f"offloaded: peak {format_bytes(peak)} under a cap of {format_bytes(cap)}, with "
        f"{sum(memory.slots.values())} slots in {format_bytes(memory.pool_bytes)}"
    )
    bandwidth = pinned_bandwidth(capped.device.torch_device)
    print(f"pinned memcpy: {bandwidth / 1e9:.1f} GB/s")
    met = [report(*runs, bandwidth) for runs in zip(ROUTINGS, resident, offloaded, strict=True)]
    return 0 if all(met) and peak <= cap else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
