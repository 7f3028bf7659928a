"""Gated DeltaNet, between its projections, on a recurrence backend.

transformers has no registry for it, so the module's forward is replaced. The cache keeps
transformers' own shapes, so beam search, copies and rollbacks still work on it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from core import ops
from core.errors import ArchfitError
from core.integrations.transformers.batches import Decodes, rectangle
from core.integrations.transformers.operation import Operation, rows_of
from core.integrations.transformers.replaced import Replaced, become
from core.integrations.transformers.site import Matrices, Place, Site, Unsuitable, dtype_of
from core.models.families.qwen3_5 import DELTA_NET_CLASSES
from core.selection.selection import Selection


def site_of(module: Any, place: Place) -> Site | None:
    if not (name := type(module).__name__).endswith("GatedDeltaNet"):
        return None
    if name not in DELTA_NET_CLASSES:
        raise Unsuitable(f"{name} is not known to compute what Qwen3.5's does")
    if others := {module.activation, module.norm.activation} - {"silu", "swish"}:
        raise Unsuitable(f"it has the activation {others.pop()}, not silu")
    parts = ("conv1d", "norm")
    if any(_is_hooked(module.get_submodule(part)) for part in parts):
        raise Unsuitable("its convolution or its norm has a hook, which would not be called")
    request = ops.RecurrenceRequest(
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        conv_width=module.conv_kernel_size,
        eps=module.norm.variance_epsilon,
        dtype=dtype_of(module.conv1d.weight),
        max_rows=place.max_rows,
    )
    return Site(module=module, request=request, install=_install, parts=parts)


def _is_hooked(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class _DeltaNet(Replaced):
    request: ops.RecurrenceRequest

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        cache_params: Any = None,
        **keywords: Any,
    ) -> Any:
        """Older releases call the cache `cache_params`."""
        if keywords.get("cu_seq_lens_q") is not None or keywords.get("seq_idx") is not None:
            raise ArchfitError("packed sequences are not supported; pad the batch instead")
        self.require_unchanged()
        if attention_mask is not None:
            hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        projected = [self.operation.accept(x) for x in _project(self, hidden_states)]
        cache = cache_params if cache is None else cache
        return self.out_proj(_recur(self, cache, *projected))


def _project(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Project x to qkv, z, b and a, each [sequences, tokens, width]."""
    if hasattr(module, "in_proj_qkv"):
        return module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    by_head = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
    q, k, v, z, b, a = (part.flatten(2) for part in by_head)
    return torch.cat([q, k, v], dim=2), z, b, a


def _recur(module: Any, cache: Any, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> Tensor:
    request, index = module.request, module.layer_idx
    sequences, tokens, _ = qkv.shape
    layer: Any = None if cache is None else cache.layers[index]
    goes_on = layer is not None and cache.has_previous_state(index, state_idx=0)
    records = layer is not None and layer.record_past
    in_place = goes_on and not records

    if goes_on:
        memory = layer.recurrent_states[0] if in_place else layer.recurrent_states[0].clone()
    else:  # The new state has our strides, which the cache adopts.
        shape = (sequences, request.value_heads, request.value_dim, request.key_dim)
        memory = qkv.new_zeros(shape, dtype=torch.float32).mT
    inputs = qkv.mT  # These are the convolution's inputs. A cache prepends the earlier ones.
    if layer is not None:
        inputs = cache.update_conv_state(inputs, index, conv_kernel_size=request.conv_width)

    # Assisted generation may undo the last tokens, so it needs the state before each of them.
    undoable = getattr(layer, "recurrent_states_to_keep", 0) if records else 0
    states: list[Tensor] = []
    outs, first = [], 0
    for end in [tokens - back for back in range(undoable, -1, -1) if back < tokens]:
        if states:
            memory = memory.clone()
        some = (x if end - first == tokens else x[:, first:end] for x in (z, qkv, b, a))
        past = inputs[..., : first - tokens]
        outs.append(module.operation.update(memory, *some, past, uploads=end - first > 1))
        states.append(memory)
        first = end
    if layer is not None and not in_place:
        cache.update_recurrent_state(states if undoable else memory, index)
    return torch.cat(outs, dim=1) if len(outs) > 1 else outs[0]


class _Runner:
    """Runs the backend on transformers' tensors.

    The convolution's ring is rebuilt for each call, as if `conv_width` tokens had passed.
    """

    def __init__(
        self, recur: ops.Recurrence, request: ops.RecurrenceRequest, device: torch.device
    ) -> None:
        self._recur, self._most, self._width = recur, request.max_rows, request.conv_width
        self._decodes = Decodes(self._most, self._width, device)

    def __call__(
        self, z: Tensor, qkv: Tensor, b: Tensor, a: Tensor, past: Tensor, stored: Tensor
    ) -> Tensor:
        if (missing := self._width - past.shape[2]) != 0:  # A negative pad truncates.
            past = F.pad(past, (missing, 0))
        ring = past.mT.clone(memory_format=torch.contiguous_format)
        # This copies only if beams were reordered, or other code wrote the state.
        memory = stored.mT.contiguous()
        sequences, tokens, _ = z.shape
        if sequences * tokens <= self._most:
            out = self._step((qkv, z, b, a), ops.RecurrentState(ring, memory), done=0)
        else:
            out = self._in_pieces((qkv, z, b, a), ring, memory)
        if memory.data_ptr() != stored.data_ptr():
            stored.copy_(memory.mT)
        return out

    def _in_pieces(self, inputs: tuple[Tensor, ...], ring: Tensor, memory: Tensor) -> Tensor:
        out = inputs[1].new_empty(inputs[1].shape)
        sequences, tokens, _ = out.shape
        count = min(tokens, self._most)
        for first in range(0, sequences, together := self._most // count):
            group = slice(first, first + together)
            state = ops.RecurrentState(ring[group], memory[group])
            for done in range(0, tokens, count):
                piece = (group, slice(done, done + count))
                out[piece] = self._step(tuple(x[piece] for x in inputs), state, done)
        return out

    def _step(self, inputs: tuple[Tensor, ...], state: ops.RecurrentState, done: int) -> Tensor:
        sequences, count, _ = inputs[1].shape
        if count == 1 and not done:
            batch = self._decodes[sequences]
        else:
            batch = rectangle(sequences, count, self._width + done, state.conv.device)
        qkv, z, b, a = (rows_of(x, x.shape[2]) for x in inputs)
        return self._recur(qkv, z, b, a, state, batch).view(sequences, count, -1)


def _install(
    module: Any, request: ops.RecurrenceRequest, selection: Selection, _: Matrices
) -> None:
    weights = ops.RecurrenceWeights(
        conv=module.conv1d.weight.detach()[:, 0],
        a_log=module.A_log.detach().float(),
        dt_bias=module.dt_bias.detach().float(),
        norm=module.norm.weight.detach(),
    )
    run = _Runner(selection.build(request, weights), request, selection.device.torch_device)
    width = request.value_heads * request.value_dim
    taken = ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
    become(module, _DeltaNet, Operation(run, width, request, selection), *taken).request = request
