"""The bytes that a model takes on the chosen backends, however many sequences it serves."""

from core.checkpoint.parameters import Matrix
from core.device import Device
from core.discovery.offer import Winners, as_served
from core.models.layers import Layer, Model, layers_of
from core.ops import GemmRequest, LoadRequest, MoeRequest, PlacementRequest, Request
from core.units import MiB

SAMPLING_ROWS = 8
"""Rows that the sampler sorts at a time."""

_SAMPLING_BYTES_PER_LOGIT = 48
_SEGMENT_BYTES = 2 * MiB  # the unit in which torch takes memory from the driver


def weight_bytes(model: Model, winners: Winners, device: Device) -> int:
    """The parameters, with a winner's own layout in the place of the records that it is made of."""

    def kept(layer: Layer[Request]) -> int:
        packed = winners[layer.request].weight_bytes(layer.request, device)
        if packed is None:
            return _record_bytes(model, layer)
        return packed + sum(w.nbytes for w in layer.weights.values() if not isinstance(w, Matrix))

    layers = sum(count * kept(layer) for layer, count in model.kinds)
    return layers + sum(p.nbytes for p in model.loose_parameters)


def bank_bytes(request: MoeRequest, winners: Winners, device: Device) -> int:
    """One layer's experts, as their kernel keeps them."""
    if (packed := winners[request].weight_bytes(request, device)) is not None:
        return packed
    records = (request.fields(*shape) for shape in request.bank_shapes.values())
    return sum(field.nbytes for fields in records for field in fields.values())


def loading_bytes(model: Model, winners: Winners, device: Device, is_offloaded: bool) -> int:
    """The most that is on the device only while one layer is being built.

    What is read ahead meanwhile takes the room of the embedding, which comes last.
    """

    def passing(layer: Layer[Request]) -> int:
        request, size = layer.request, 0
        if _repacks(request, winners, device):
            size += _record_bytes(model, layer) + workspace_bytes(request, winners, device)
        else:  # a tensor is also there as it was stored, until it has been converted
            size += sum(p.nbytes for p in layer.parameters if p.is_converted)
        if is_offloaded and isinstance(request, MoeRequest):
            size += bank_bytes(request, winners, device)
        return size

    staging = workspace_bytes(LoadRequest(dtype=model.dtype), winners, device)
    return staging + max(passing(layer) for layer, _ in model.kinds)


def rounding_bytes(model: Model, winners: Winners, device: Device) -> int:
    """Records mostly have round sizes, but a backend's own layout seldom fills its last segment."""
    repacked = (count for layer, count in model.kinds if _repacks(layer.request, winners, device))
    return _SEGMENT_BYTES * sum(repacked)


def activation_bytes(model: Model, winners: Winners, device: Device) -> int:
    """A full step, its logits and sampling."""
    step = step_bytes(model, winners, device, model.max_step_tokens)
    copies = 1 if model.shard.ranks == 1 else 4  # its own, those sent, gathered and joined
    logits = model.head.request.max_rows * model.vocabulary * (copies * model.dtype.itemsize + 4)
    return step + logits + SAMPLING_ROWS * model.vocabulary * _SAMPLING_BYTES_PER_LOGIT


def step_bytes(model: Model, winners: Winners, device: Device, rows: int) -> int:
    """The widest block's inputs and outputs, and a workspace."""
    widest = max(
        sum(
            layer.request.in_features + layer.request.out_features
            for layer in layers_of(block)
            if isinstance(layer.request, GemmRequest)
        )
        for block in model.blocks
    )
    # Doubled, since torch's allocator keeps freed blocks and steps come in all sizes.
    tensors = 2 * rows * widest * model.dtype.itemsize
    kernels = (request for request in winners if not isinstance(request, PlacementRequest))
    return tensors + max(workspace_bytes(r, winners, device) for r in kernels)  # none overlap


def workspace_bytes(request: Request, winners: Winners, device: Device) -> int:
    backend = winners[request].backend
    return int(backend.workspace(as_served(backend, request), device))


def _repacks(request: Request, winners: Winners, device: Device) -> bool:
    return winners[request].weight_bytes(request, device) is not None


def _record_bytes(model: Model, layer: Layer[Request]) -> int:
    """A tied head adds nothing to the embedding."""
    return sum(p.nbytes for p in layer.parameters if p is not model.embedding)
