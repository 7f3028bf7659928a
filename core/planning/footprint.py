"""The bytes that a model takes on the chosen backends, however many sequences it serves."""

import attrs

from core.checkpoint.parameters import Matrix
from core.device import Device
from core.discovery.offer import Winners, as_served, is_sorted_for
from core.formats.int4 import QUANTIZING_BYTES
from core.models.layers import Layer, Model, layers_of
from core.ops import (
    GemmRequest,
    LoadRequest,
    MoeRequest,
    PlacementRequest,
    Request,
    SamplingRequest,
    act_order,
)
from core.units import MiB

_SEGMENT_BYTES = 2 * MiB  # the unit in which torch takes memory from the driver
_SEARCH_BYTES = 10  # the n-gram drafter's temporaries, for each token of a context


def weight_bytes(model: Model, winners: Winners, device: Device) -> int:
    """The weights' size. Where a winner repacks a matrix, its own layout counts instead."""

    def kept(layer: Layer[Request]) -> int:
        packed = winners[layer.request].weight_bytes(layer.request, device)
        if packed is None:
            return _record_bytes(model, layer)
        vectors = sum(w.nbytes for w in layer.weights.values() if not isinstance(w, Matrix))
        in_banks = layer.request.bias_bytes if isinstance(layer.request, MoeRequest) else 0
        return packed + vectors - in_banks

    layers = sum(count * kept(layer) for layer, count in model.kinds)
    if copy := _head_copy(model):
        layers += winners[copy].weight_bytes(copy, device) or copy.record_bytes
    return layers + sum(p.nbytes for p in model.engine_parameters)


def bank_bytes(request: MoeRequest, winners: Winners, device: Device) -> int:
    """The size of one layer's experts, in their kernel's layout."""
    if (packed := winners[request].weight_bytes(request, device)) is not None:
        return packed
    return request.record_bytes


def loading_bytes(model: Model, winners: Winners, device: Device, is_offloaded: bool) -> int:
    """The peak of the temporary memory that building one layer takes on the device.

    Prefetched weights do not count: they use the room of the embedding, which is loaded last.
    """

    def passing(layer: Layer[Request]) -> int:
        request, size = layer.request, 0
        if _repacks(request, winners, device):
            size += _record_bytes(model, layer) + workspace_bytes(request, winners, device)
        else:  # Until a tensor has been converted, its stored form is on the device too.
            size += sum(p.nbytes for p in layer.parameters if p.is_converted)
        if is_sorted_for(request, winners[request].backend):
            size += act_order.sorting_bytes(request)
        if is_offloaded and isinstance(request, MoeRequest):
            size += bank_bytes(request, winners, device)
        return size

    staging = workspace_bytes(LoadRequest(dtype=model.dtype), winners, device)
    peaks = [passing(layer) for layer, _ in model.kinds]
    if copy := _head_copy(model):
        repacking = copy.record_bytes + workspace_bytes(copy, winners, device)
        peaks.append(QUANTIZING_BYTES + repacking * _repacks(copy, winners, device))
    return staging + max(peaks)


def rounding_bytes(model: Model, winners: Winners, device: Device) -> int:
    """Allow a segment for each repacked layer, whose size is seldom as round as a record's."""
    kinds = [(layer.request, count) for layer, count in model.kinds]
    kinds += [(copy, 1)] if (copy := _head_copy(model)) else []
    return _SEGMENT_BYTES * sum(n for request, n in kinds if _repacks(request, winners, device))


def activation_bytes(model: Model, winners: Winners, device: Device, batch: int) -> int:
    """The memory for a full step and its logits, and for sampling from them or for logprobs."""
    step = step_bytes(model, winners, device, model.max_step_tokens)
    sampled = sampled_rows(model, batch)
    rows, sampler = max(model.scored_rows, sampled), sampler_bytes(model, winners, device, sampled)
    logits = logit_bytes(model, rows) + gathering_bytes(model, rows)
    return step + logits + max(4 * rows * model.vocabulary, sampler)


def logit_bytes(model: Model, rows: int) -> int:
    return rows * model.vocabulary * model.dtype.itemsize


def gathering_bytes(model: Model, rows: int) -> int:
    """With several ranks, logits also exist as the rank's own, as sent and as gathered."""
    return 3 * logit_bytes(model, rows) if model.shard.ranks > 1 else 0


def sampled_rows(model: Model, batch: int) -> int:
    """The most rows that one step samples: one for each sequence, and one for each draft."""
    speculation = model.speculation
    return speculation.most_rows(batch, model.max_step_tokens) if speculation else batch


def sampler_bytes(model: Model, winners: Winners, device: Device, rows: int) -> int:
    request = attrs.evolve(model.sampling, max_rows=rows)
    return int(winners[model.sampling].backend.workspace(request, device))


def sampling_input_bytes(model: Model) -> int:
    """What the sampler reads for one sequence: its tokens, its bias and its mask."""
    return 4 * (model.max_context + model.vocabulary + model.sampling.mask_words)


def draft_bytes(model: Model, batch: int) -> int:
    """Each sequence's recurrent updates and n-gram search, and a grammar mask for each row."""
    assert model.speculation
    masks = 4 * sampled_rows(model, batch) * model.sampling.mask_words
    search = _SEARCH_BYTES * model.max_context * (model.speculation.drafter == "ngram")
    return masks + batch * (model.update_bytes + search)


def step_bytes(model: Model, winners: Winners, device: Device, rows: int) -> int:
    """The memory for a step: the widest block's inputs and outputs, and the largest workspace."""
    kernels, copy = _kernels(winners), _head_copy(model)
    # Only one workspace is in use at a time.
    sizes = [workspace_bytes(r, winners, device, rows) for r in kernels if r != copy]
    sizes += [_call_bytes(copy, winners, device, rows)] if copy else []
    return _tensor_bytes(model, rows) + max(sizes)


def verify_step_bytes(model: Model, winners: Winners, device: Device, rows: int) -> int:
    """The same for a step with drafts in a graph, whose pool repacking never uses."""
    calls = (_call_bytes(request, winners, device, rows) for request in _kernels(winners))
    return _tensor_bytes(model, rows) + max(calls)


def workspace_bytes(
    request: Request, winners: Winners, device: Device, rows: int | None = None
) -> int:
    """The workspace of the request's largest call, or of a call with at most `rows` rows."""
    backend = winners[request].backend
    if rows is not None and rows < request.max_rows:
        request = attrs.evolve(request, max_rows=rows)
    gathered = act_order.gather_bytes(request) if is_sorted_for(request, backend) else 0
    return int(backend.workspace(as_served(backend, request), device)) + gathered


def _call_bytes(request: Request, winners: Winners, device: Device, rows: int) -> int:
    """The workspace of a call with a few rows, or 0 if the backend's figure is for repacking.

    A backend that repacks declares the larger of the two, and only a call's grows with its rows.
    """
    size = workspace_bytes(request, winners, device, rows)
    is_for_one_row = size == workspace_bytes(request, winners, device, rows=1)
    return 0 if is_for_one_row and _repacks(request, winners, device) else size


def _kernels(winners: Winners) -> list[Request]:
    return [r for r in winners if not isinstance(r, PlacementRequest | SamplingRequest)]


def _tensor_bytes(model: Model, rows: int) -> int:
    """The inputs and outputs of the widest block."""
    blocks = [*model.blocks]
    if drafter := model.draft_head:
        blocks += (drafter.attention, drafter.feed_forward)
    widest = max(
        sum(
            layer.request.in_features + layer.request.out_features
            for layer in layers_of(block)
            if isinstance(layer.request, GemmRequest)
        )
        for block in blocks
    )
    # Doubled, since torch's allocator keeps freed blocks and steps come in all sizes.
    return 2 * rows * widest * model.dtype.itemsize


def _head_copy(model: Model) -> GemmRequest | None:
    return model.draft_head.output if model.draft_head else None


def _repacks(request: Request, winners: Winners, device: Device) -> bool:
    return winners[request].weight_bytes(request, device) is not None


def _record_bytes(model: Model, layer: Layer[Request]) -> int:
    """The size of a layer's parameters. A tied head's weight is counted with the embedding."""
    return sum(p.nbytes for p in layer.parameters if p is not model.embedding)
