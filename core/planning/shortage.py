"""What to say when memory is short: the figures, and what would help."""

from collections.abc import Callable, Iterator
from itertools import compress

from core.device import Device
from core.device.host import available_host_bytes
from core.errors import ArchfitError
from core.models.layers import Model
from core.planning.kv_pools import kv_groups
from core.planning.memory import MemoryPlan
from core.units import GiB, format_bytes

Replan = Callable[[int], MemoryPlan | None]
"""The group size -> the plan of the same model in AWQ, if there is one that fits."""

_GROUP_SIZES = (128, 64, 32)  # 128 is usual, but does not divide every model or every rank's part.

# Pinned memory cannot be swapped out, and the process will still grow.
_HOST_RESERVE_BYTES = 2 * GiB


def explain(
    model: Model, device: Device, memory: MemoryPlan, fitting: int, in_awq: Replan, has_fp8: bool
) -> str:
    """Why the plan does not fit. `fitting` is the largest batch that does, or 0.

    `has_fp8` says whether the KV cache could be held in FP8 instead.
    """
    parts = ", ".join(f"{name} {format_bytes(n)}" for name, n in memory.parts.items() if n)
    moved = compress(("its experts offloaded", "its embedding in host memory"), memory.on_host)
    offloaded = f" with {' and '.join(moved)}" * any(memory.on_host)
    who = "it" if model.shard.ranks == 1 else f"each of {model.shard.ranks} ranks"
    advice = [*_advice(model, device, memory, fitting, in_awq)]
    advice += _fp8_advice(model, memory) if has_fp8 else ()
    if model.speculation:
        advice.append('Drafts take a part of that, and speculation="auto" drafts only if they fit.')
    return (
        f"{model.repository.name} does not fit on {device}{offloaded}: {who} needs "
        f"{format_bytes(memory.needed_bytes)} ({parts}) at max_batch={memory.max_batch}, "
        f"and {format_bytes(memory.available_bytes)} are available{describe_pool(device)}. "
        + " ".join(advice)
    )


def require_host_memory(model: Model, device: Device, memory: MemoryPlan, ranks: int) -> None:
    """Refuse a plan whose offloaded experts, for `ranks` ranks on this host, do not fit there."""
    if (needed := ranks * memory.host_bytes) > (available := _host_room()):
        raise ArchfitError(
            f"{model.repository.name} does not fit in host memory: offloaded from {device}, its "
            f"experts take {format_bytes(needed)} there, and {_describe_room(available)}. "
            "It takes more free host memory, or a smaller checkpoint."
        )


def against_host_embedding(model: Model, memory: MemoryPlan, ranks: int) -> str | None:
    """The message if this host lacks room for its ranks' tables, beside their offloaded experts."""
    needed = ranks * (memory.host_bytes + model.embedding.nbytes)
    if needed <= (available := _host_room()):
        return None
    return (
        f"It fits with its embedding in host memory, but that takes {format_bytes(needed)} there"
        f"{' with the experts' * memory.on_host.experts}, and {_describe_room(available)}."
    )


def describe_pool(device: Device) -> str:
    if not device.unified_memory:
        return ""
    return f" (unified, after {format_bytes(device.host_reserve_bytes)} for the host)"


def _host_room() -> int:
    return max(0, available_host_bytes() - _HOST_RESERVE_BYTES)


def _describe_room(available: int) -> str:
    return (
        f"{format_bytes(available)} are available (within any cgroup limit, and after "
        f"{format_bytes(_HOST_RESERVE_BYTES)} in reserve)"
    )


def _advice(
    model: Model, device: Device, memory: MemoryPlan, fitting: int, in_awq: Replan
) -> Iterator[str]:
    available, needed = memory.available_bytes, memory.needed_bytes
    more = list(_more_memory(device, memory))
    if fitting:
        yield f"A smaller max_batch helps: up to {fitting} fits."
    elif needed - memory.parts["KV cache"] - _spared_activations(memory) < available:
        yield "A smaller max_context shrinks the KV cache, and max_step_tokens the activations."
        if windows := [group.window for group in kv_groups(model) if group.window]:
            yield (
                f"Layers with a window hold only its {windows[0]} tokens and one step, "
                "so a smaller max_step_tokens shrinks their KV cache too."
            )
    else:
        if needed - memory.parts["loading"] <= available:
            yield "The weights fit, but leave no room to load a layer."
        else:
            yield "The weights alone leave no room."
        yield from _smaller_weights(model, in_awq, is_last_resort=not more)
        if device.is_gpu and not more:
            yield "With more GPUs, tensor_parallel splits the weights among them."
    yield from more


def _fp8_advice(model: Model, memory: MemoryPlan) -> Iterator[str]:
    """It is given only if the KV cache is what does not fit."""
    cache, excess = memory.parts["KV cache"], memory.needed_bytes - memory.available_bytes
    if excess <= cache:
        smaller = cache // model.dtype.itemsize
        enough = ", which fits" * (excess <= cache - smaller)
        yield f'kv_dtype="fp8" shrinks the KV cache to {format_bytes(smaller)}{enough}.'


def _more_memory(device: Device, memory: MemoryPlan) -> Iterator[str]:
    available, needed = memory.available_bytes, memory.needed_bytes
    if available < device.available_bytes >= needed:
        yield f"It fits without memory_limit, in {format_bytes(device.available_bytes)}."
    elif device.total_bytes - device.host_reserve_bytes >= needed > device.available_bytes:
        yield "It fits if what else uses that memory is closed."


def _spared_activations(memory: MemoryPlan) -> int:
    """What smaller activations could save, which is nothing if loading needs more than they do."""
    return 0 if memory.parts["loading"] else memory.parts["activations"]


def _smaller_weights(model: Model, in_awq: Replan, is_last_resort: bool) -> Iterator[str]:
    if model.dtype.itemsize > 2 and any(
        layer.request.weight_format == "dense" for layer in model.layers[:-1]
    ):
        yield "A 16-bit dtype halves them."
    for group in _GROUP_SIZES:
        if smaller := in_awq(group):
            size = (
                f"{format_bytes(smaller.weight_bytes)} of them{' a rank' * (model.shard.ranks > 1)}"
            )
            yield (
                f"A 4-bit checkpoint, with about {size}, would fit "
                f"(every layer in AWQ, in groups of {group})."
            )
            return
    if is_last_resort:
        yield "It takes a device with more memory."
