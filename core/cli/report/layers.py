"""The layers that are timed, the steps that they are timed in, and the least that each must do."""

from collections.abc import Iterator, Sequence

import attrs

from core import ops
from core.cli.bench.roofline import products
from core.device import Device
from core.discovery import builtin
from core.discovery.offer import Offer, as_served
from core.formats import WeightFormat
from core.ops.table import OPERATIONS, Keywords
from core.selection.select import pick_dtype
from core.testing.exercises import Call, Exercise, Reach
from core.testing.exercises.sequences import SequenceExercise
from core.testing.rig import refusals
from core.units import GiB


@attrs.frozen
class Step:
    sequences: int
    cached: int
    tokens: int
    """Each sequence has so many tokens cached, and adds so many."""

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def is_decode(self) -> bool:
        return self.tokens == 1

    def __str__(self) -> str:
        return f"{'decode' if self.is_decode else 'prefill'} {self.rows}"


_ON_GPU = (Step(1, 16383, 1), Step(32, 1023, 1), Step(1, 0, 2048))
_ON_CPU = (Step(1, 255, 1), Step(1, 0, 64))

_QWEN3_5_27B: dict[str, Keywords] = {
    "gemm": {"in_features": 5120, "out_features": 14336},
    "attention": {"heads": 24, "kv_heads": 4, "head_dim": 256, "rotary_dim": 64, "gated": True}
    | {"qk_norm": ops.Norm(1e-6, 1.0), "max_context": 16384},
    "recurrence": {"key_heads": 16, "value_heads": 48, "key_dim": 128, "value_dim": 128},
}
_QWEN3_30B_EXPERTS = {"hidden": 2048, "intermediate": 768, "experts": 128, "top_k": 8}
_ROOM_FOR_ALL_EXPERTS = 9 * GiB
"""With less, a layer has half of them, since a check holds its weights three times."""


def steps_on(device: Device) -> Sequence[Step]:
    return _ON_GPU if device.is_gpu else _ON_CPU


def reach_on(device: Device) -> Reach:
    steps = steps_on(device)
    return Reach(rows=max(s.rows for s in steps), sequences=max(s.sequences for s in steps))


def timed_layers(
    offers: Sequence[Offer], formats: Sequence[WeightFormat], device: Device
) -> list[tuple[Offer, ops.Request]]:
    """Each main kernel with its layer: the backend that would win it, in every weight format."""
    found: dict[tuple[str, str, str | None], tuple[Offer, ops.Request]] = {}
    for request in _layers(formats, device):
        if (offer := winner(offers, request, device)) is None:
            continue
        # Dequantizing in torch is slow on any card, so its time would tell nothing.
        if offer.plugin != builtin.NAME or request.weight_format in (None, "dense"):
            served = as_served(offer.backend, request)
            found.setdefault((offer.op, offer.name, served.weight_format), (offer, served))
    return list(found.values())


def winner(offers: Sequence[Offer], request: ops.Request, device: Device) -> Offer | None:
    """The backend that a plan would pick among these, or else one that it takes when forced."""

    def rank(offer: Offer) -> tuple[bool, int, str]:
        needs_forcing = any(target.reaches(device) for target in offer.backend.only_forced_on)
        return needs_forcing, -offer.backend.priority, offer.name

    able = (o for o in offers if o.op == request.op and not refusals(o, request, device))
    return min(able, key=rank, default=None)


def layer(op: str, shape: Keywords, weights: WeightFormat | None, device: Device) -> ops.Request:
    """A request in the device's default dtype, for the format's usual variant."""
    spec = OPERATIONS[op]
    shape = spec.in_format(shape, weights, weights.variants[0]) if weights else shape
    dtype = pick_dtype(None, None, device, [])
    return spec.request(dtype=dtype, max_rows=reach_on(device).rows, **shape)


def _layers(formats: Sequence[WeightFormat], device: Device) -> Iterator[ops.Request]:
    experts = _QWEN3_30B_EXPERTS["experts"] // (
        1 + (device.available_bytes < _ROOM_FOR_ALL_EXPERTS)
    )
    for op, real in {**_QWEN3_5_27B, "moe": _QWEN3_30B_EXPERTS | {"experts": experts}}.items():
        spec = OPERATIONS[op]
        shape = real if device.is_gpu else spec.typical or real
        if not spec.matrix_inputs:
            yield layer(op, shape, None, device)
            continue
        for weights in formats:
            yield (request := layer(op, shape, weights, device))
            # A checkpoint with 16-bit activations may get another backend.
            exact: Keywords = {"quantized_inputs": False, "dynamic_inputs": False}
            yield attrs.evolve(request, **exact)


def call_for(exercise: Exercise[ops.Request], step: Step) -> Call:
    if isinstance(exercise, SequenceExercise):
        return exercise.call(str(step), [(step.cached, step.tokens)] * step.sequences)
    (call,) = exercise.step(step.rows)
    return call


def least_bytes(request: ops.Request, step: Step) -> float:
    """What must cross the memory bus: weights or KV once, and recurrent state in and out."""
    values = step.rows * request.dtype.itemsize
    match request:
        case ops.GemmRequest():
            return request.record_bytes + values * (request.in_features + request.out_features)
        case ops.MoeRequest():  # the experts that uniform routing is expected to reach
            used = 1 - (1 - request.top_k / request.experts) ** step.rows
            return used * request.record_bytes + values * 2 * request.hidden
        case ops.AttentionRequest():
            tokens = step.sequences * (step.cached + step.tokens)
            heads = (2 + request.gated) * request.heads + 2 * request.kv_heads
            cache = tokens * request.page_bytes / request.page_size
            return cache + values * heads * request.head_dim
    assert isinstance(request, ops.RecurrenceRequest)
    state = step.sequences * request.slot_bytes * (1 + (step.cached > 0))
    return state + values * (request.channels + 2 * request.value_heads * request.value_dim)


def least_flops(request: ops.Request, step: Step) -> int:
    """The FLOPs of the new tokens, as `archfit bench` counts them."""
    added = products(request, step.cached + step.tokens) - products(request, step.cached)
    return 2 * step.sequences * added
