"""Timing a layer, and the ceilings that it is held against. Both run in a child, alone."""

import functools
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch

from core import ops
from core.cli.bench.ceilings import matmul_rate, read_bandwidth
from core.cli.report.checks import on_device, untuned
from core.cli.report.layers import Step, call_for, least_bytes, least_flops, reach_on, steps_on
from core.cuda.sizes import divide_up, round_up
from core.device import Device
from core.isolation import Phase, Report
from core.ops.matrix import MatrixRequest
from core.selection.select import pick_dtype
from core.testing.exercises import Exercise, exercise_for
from core.testing.tensors import Rng
from core.tuning import timing
from core.units import MiB, format_dtype

_DECODES, _PREFILLS = 24, 4
"""The fewest calls in a burst on a GPU, so that launches overlap as they do in a model."""

_BURSTS, _SECONDS = 9, 0.5
"""A time is the median of so many bursts, or of as many as start within these seconds."""

_CPU_READ_BYTES = 128 * MiB


def measure_ceilings(report: Report, device: Device) -> dict[str, Any]:
    dtype = pick_dtype(None, None, device, [])
    with on_device(report, device):
        report("measuring the read bandwidth", Phase.THEIRS)
        at_most = device.available_bytes // 4 if device.is_gpu else _CPU_READ_BYTES
        bandwidth, _ = read_bandwidth(device, at_most)
        report("measuring the rate of matrix products", Phase.THEIRS)
        rate = matmul_rate(device, dtype)
    return {"bytes_per_s": round(bandwidth), "flops": round(rate), "dtype": format_dtype(dtype)}


def time_layer(
    report: Report, backend: str, request: ops.Request, device: Device
) -> list[dict[str, Any]]:
    """Return each step's time, and the least work that it has to do."""
    with on_device(report, device):
        return _time_steps(report, backend, request, device)


def share_of_roofline(timed: dict[str, Any], ceilings: dict[str, Any]) -> float:
    least = max(timed["bytes"] / ceilings["bytes_per_s"], timed["flops"] / ceilings["flops"])
    return float(round(least * 1e6 / timed["microseconds"], 3))


def _time_steps(
    report: Report, backend: str, request: ops.Request, device: Device
) -> list[dict[str, Any]]:
    offer, has_weights = untuned(backend, request), isinstance(request, MatrixRequest)
    exercise = exercise_for(request, Rng(device.torch_device), reach_on(device))
    report("being built", Phase.THEIRS)
    weight_bytes = getattr(request, "record_bytes", None)
    copies = _copies_beyond_l2(weight_bytes, device) if weight_bytes else 1
    layers = [offer.build(request, exercise.weights(), device) for _ in range(copies)]

    def time_step(step: Step) -> dict[str, Any]:
        report(f"preparing {step}", Phase.THEIRS)
        burst = _burst(exercise, layers, step, device)
        report(f"being timed in {step}", Phase.WAITING)
        # The engine captures no prefill of attention or of a recurrence.
        captured = device.is_gpu and offer.backend.capturable and (has_weights or step.is_decode)
        (stopwatch,) = timing.stopwatches([burst], device, captured)
        times, deadline = [stopwatch()], time.monotonic() + _SECONDS
        while len(times) < _BURSTS and time.monotonic() < deadline:
            times.append(stopwatch())
        return {
            "step": str(step),
            "microseconds": round(median(times) * 1e6, 2),
            "bytes": round(least_bytes(request, step)),
            "flops": least_flops(request, step),
            "captured": captured,
        }

    return [time_step(step) for step in steps_on(device)]


def _burst(
    exercise: Exercise[Any], layers: Sequence[Any], step: Step, device: Device
) -> list[Callable[[], object]]:
    """Calls that take turns over the layers and over sets of arguments. Each has run once."""
    request, call = exercise.request, call_for(exercise, step)
    # A recurrence's bytes have its state twice, which takes room in the cache only once.
    footprint = least_bytes(request, step) / (1 + isinstance(request, ops.RecurrenceRequest))
    turns = round_up(_copies_beyond_l2(footprint, device), len(layers))
    arguments = [call.make_arguments() for _ in range(turns)]
    if isinstance(request, ops.MoeRequest):
        # The logits are ranks over -4. Shifting those sends a layer on to its next few experts.
        ranks = -4 * arguments[0][1].float()
        for turn, (_, logits) in enumerate(arguments):
            logits.copy_((ranks + turn // len(layers) * request.top_k) % request.experts / -4)
    calls: list[Callable[[], object]] = [
        functools.partial(call.apply, layers[turn % len(layers)], *own)
        for turn, own in enumerate(arguments)
    ]
    for each in calls:  # A first call may load a kernel, or allocate a workspace.
        each()
    fewest = (_DECODES if step.is_decode else _PREFILLS) if device.is_gpu else 1
    return calls * divide_up(fewest, turns)


def _copies_beyond_l2(nbytes: float, device: Device) -> int:
    """So many copies exceed twice the L2 cache, so that none is still there at its next turn."""
    if device.index is None:
        return 1
    return int(2 * torch.cuda.get_device_properties(device.index).L2_cache_size // nbytes) + 1
