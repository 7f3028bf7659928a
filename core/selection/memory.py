"""The memory plan: what a model needs, how many sequences fit, and how large the KV pool gets."""

from collections.abc import Iterator, Mapping

import attrs

from core.checkpoint.parameters import Matrix
from core.device import Device
from core.errors import ArchfitError
from core.model.layers import Layer, Model, layers_of
from core.ops import GemmRequest, Request
from core.selection.choose import Choice
from core.selection.judge import as_served
from core.units import MiB, format_bytes

DEFAULT_MAX_BATCH = 32
SAMPLING_ROWS = 8
"""Rows that the sampler sorts at a time."""

_SAMPLING_BYTES_PER_LOGIT = 48
_FOUR_BIT_BYTES = 4.5 / 8  # with the scales
_CONTEXT_BYTES = 768 * MiB  # with cuBLAS and our kernels loaded
_RESERVE_BYTES = 256 * MiB  # for the allocator's rounding and cuBLAS's workspaces
_GRAPH_BYTES = 8 * MiB  # the driver's copy of one graph, and the graph's share of their pool


@attrs.frozen(kw_only=True)
class MemoryPlan:
    available_bytes: int
    parts: Mapping[str, int] = attrs.field(factory=dict)
    """What must fit, by name. Its KV cache is that of one full context."""

    max_batch: int = 0
    kv_pages: int = 0
    spare_kv_bytes: int = 0
    """What the KV pool takes beyond one context."""

    graph_sizes: tuple[int, ...] = ()

    @property
    def weight_bytes(self) -> int:
        return self.parts.get("weights", 0)

    @property
    def needed_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def planned_bytes(self) -> int:
        """The most that the engine will hold."""
        return self.needed_bytes + self.spare_kv_bytes


def plan_memory(
    model: Model,
    choices: Mapping[Request, Choice],
    device: Device,
    available: int,
    max_batch: int | None,
    cuda_graphs: bool,
) -> MemoryPlan:
    workspace = max(_workspace(choice, device) for choice in choices.values())  # none overlap
    page_bytes, slot_bytes = model.page_bytes, model.slot_bytes
    logits = model.vocabulary * model.dtype.itemsize
    fixed = {
        "weights": _weight_bytes(model, choices, device),
        "KV cache": model.context_pages * page_bytes,
        "activations": _activation_bytes(model) + workspace,
    }

    def plan(batch: int) -> MemoryPlan:
        sizes = _graph_sizes(batch) if cuda_graphs else ()
        parts = fixed | {
            "recurrent state": batch * slot_bytes,
            "graphs": sum(_GRAPH_BYTES + size * logits for size in sizes),
            "CUDA context": _CONTEXT_BYTES if device.is_gpu else 0,
            "reserve": _RESERVE_BYTES,
        }
        spare = (batch - 1) * model.context_pages
        if page_bytes:
            spare = min(spare, max(0, available - sum(parts.values())) // page_bytes)
        return MemoryPlan(
            available_bytes=available,
            parts=parts,
            max_batch=batch,
            kv_pages=model.context_pages + spare,
            spare_kv_bytes=spare * page_bytes,
            graph_sizes=sizes,
        )

    most = min(max_batch or DEFAULT_MAX_BATCH, model.max_step_tokens)  # each one decodes a row
    for batch in range(most, most - 1 if max_batch else 0, -1):
        if (memory := plan(batch)).needed_bytes <= available:
            return memory
    fitting = next((n for n in range(batch - 1, 0, -1) if plan(n).needed_bytes <= available), 0)
    raise ArchfitError(
        f"{model.repository.name} does not fit on {device}: it needs "
        f"{format_bytes(memory.needed_bytes)} ({_itemize(memory)}) at max_batch={batch}, "
        f"and {format_bytes(available)} are available{describe_pool(device)}. "
        + " ".join(_advice(model, device, memory, fitting))
    )


def describe_pool(device: Device) -> str:
    if not device.unified_memory:
        return ""
    return f" (unified, after {format_bytes(device.host_reserve_bytes)} for the host)"


def _advice(model: Model, device: Device, memory: MemoryPlan, fitting: int) -> Iterator[str]:
    """What would help. `fitting` is the largest batch that fits, or 0."""
    available, weights = memory.available_bytes, memory.weight_bytes
    adjustable = sum(memory.parts[part] for part in ("KV cache", "activations"))
    if fitting:
        yield f"A smaller max_batch helps: up to {fitting} fits."
    elif memory.needed_bytes - adjustable < available:
        yield "A smaller max_context shrinks the KV cache, and max_step_tokens the activations."
    else:
        yield "The weights alone leave no room."
        shrinkable = sum(
            parameter.nbytes
            for layer in model.layers[:-1]
            if layer.request.weight_format == "dense"
            for parameter in layer.parameters
        )
        smaller = weights - shrinkable * (1 - _FOUR_BIT_BYTES / model.dtype.itemsize)
        if model.dtype.itemsize > 2 and shrinkable:
            yield "A 16-bit dtype halves them."
        if memory.needed_bytes - weights + smaller <= available:
            yield f"A 4-bit checkpoint, with about {format_bytes(smaller)} of them, would fit."
        else:
            yield "It takes a device with more memory."
    if available < device.available_bytes >= memory.needed_bytes:
        yield f"It fits without memory_limit, in {format_bytes(device.available_bytes)}."
    elif (
        device.total_bytes - device.host_reserve_bytes
        >= memory.needed_bytes
        > (device.available_bytes)
    ):
        yield "It fits if what else uses that memory is closed."


def _itemize(memory: MemoryPlan) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in memory.parts.items() if size)


def _graph_sizes(max_batch: int) -> tuple[int, ...]:
    """The batch sizes to capture. A step is padded up to the next one."""
    return (*(size for size in (1, 2, 4) if size < max_batch), *range(8, max_batch, 8), max_batch)


def _weight_bytes(model: Model, choices: Mapping[Request, Choice], device: Device) -> int:
    """The parameters, with a winner's own layout in the place of the records that it is made of."""

    def kept(layer: Layer[Request]) -> int:
        packed = choices[layer.request].winner.weight_bytes(layer.request, device)
        if packed is None:  # a tied head then adds nothing to the embedding
            return sum(p.nbytes for p in layer.parameters if p is not model.embedding)
        return packed + sum(w.nbytes for w in layer.weights.values() if not isinstance(w, Matrix))

    alike: dict[Request, list[Layer[Request]]] = {}
    for layer in model.layers[:-1]:
        alike.setdefault(layer.request, []).append(layer)
    body = sum(len(layers) * kept(layers[0]) for layers in alike.values())
    return body + kept(model.head) + sum(p.nbytes for p in model.loose_parameters)


def _workspace(choice: Choice, device: Device) -> int:
    backend = choice.winner.backend
    return int(backend.workspace(as_served(backend, choice.request), device))


def _activation_bytes(model: Model) -> int:
    """The widest block's inputs and outputs in a full step, and the logits and their sampling."""
    widest = max(
        sum(
            layer.request.in_features + layer.request.out_features
            for layer in layers_of(block)
            if isinstance(layer.request, GemmRequest)
        )
        for block in model.blocks
    )
    # Doubled, since torch's allocator keeps freed blocks and steps come in all sizes.
    step = 2 * model.max_step_tokens * widest * model.dtype.itemsize
    logits = model.head.request.max_rows * model.vocabulary * (model.dtype.itemsize + 4)
    return step + logits + SAMPLING_ROWS * model.vocabulary * _SAMPLING_BYTES_PER_LOGIT
