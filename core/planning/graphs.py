"""The sizes at which steps are captured, and the memory that their graphs take.

A step is padded up to the next size, which never takes it into another bucket of rows.
"""

import itertools

from core.device import Device
from core.discovery.offer import Winners
from core.models.layers import Model
from core.planning import activations
from core.units import MiB

_DECODE_BYTES = 8 * MiB  # the driver's copy of one graph, and the graph's share of their pool
_BLOCK_BYTES = MiB // 8  # the driver's copy of one block of a prefill, at one size
_ROW_TILE = 128
_MOST_PREFILL_ROWS = 2048  # a larger step keeps a card busy for longer than its launches take


def decode_sizes(max_batch: int) -> tuple[int, ...]:
    return (*(size for size in (1, 2, 4) if size < max_batch), *range(8, max_batch, 8), max_batch)


def verify_shapes(model: Model, max_batch: int) -> list[tuple[int, int]]:
    """The batch sizes and numbers of drafts that steps can have, with graphs or without."""
    if (speculation := model.speculation) is None:
        return []
    rows = speculation.most_rows(max_batch, model.max_step_tokens)
    shapes = itertools.product(decode_sizes(max_batch), speculation.counts)
    return [(size, drafts) for size, drafts in shapes if size * (1 + drafts) <= rows]


def prefill_sizes(model: Model) -> tuple[int, ...]:
    most = min(model.max_step_tokens, _MOST_PREFILL_ROWS)
    sizes = (2, 4, 8, 16, 32, 64, *range(_ROW_TILE, most, _ROW_TILE))
    return (*(size for size in sizes if size < most), most)


def decode_bytes(model: Model, winners: Winners, device: Device, sizes: tuple[int, ...]) -> int:
    """All sizes share the room of the largest one's logits, and of its sampler's workspace."""
    if not sizes:
        return 0
    return len(sizes) * _DECODE_BYTES + _sampling_bytes(model, winners, device, max(sizes))


def verify_bytes(model: Model, winners: Winners, device: Device, max_batch: int) -> int:
    """The graphs of steps with drafts. They have a pool of their own, which all shapes share."""
    if not (shapes := verify_shapes(model, max_batch)):
        return 0
    rows = activations.sampled_rows(model, max_batch)
    step = activations.verify_step_bytes(model, winners, device, rows)
    logits = _sampling_bytes(model, winners, device, rows)
    return len(shapes) * _DECODE_BYTES + step + logits + activations.gathering_bytes(model, rows)


def prefill_bytes(model: Model, winners: Winners, device: Device) -> int:
    """The prefill graphs' memory. Eager steps cannot use their pool, so a step counts again."""
    sizes = prefill_sizes(model)
    in_driver = len(sizes) * model.block_count * _BLOCK_BYTES
    return in_driver + activations.step_bytes(model, winners, device, sizes[-1])


def _sampling_bytes(model: Model, winners: Winners, device: Device, rows: int) -> int:
    """The logits of so many rows, and the sampler's workspace if that is in the graph too."""
    logits = activations.logit_bytes(model, rows)
    if not winners[model.sampling].backend.capturable:
        return logits
    return logits + activations.sampler_bytes(model, winners, device, rows)
