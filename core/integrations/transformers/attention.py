"""Decode steps with a mask on an attention backend, through transformers' registry.

Padded batches and static caches come with a mask. SDPA then reads every position of the cache once
for each query head, where ours reads only the allowed positions, once. Without a mask SDPA is as
good.

transformers' cache [sequences, kv_heads, places, head_dim] is read in place: each position is a
page of one token, and each KV head of a sequence is a sequence of ours.
"""

import functools
import inspect
import re
import sys
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from core import ops
from core.integrations.transformers.batches import Decodes
from core.integrations.transformers.operation import Operation, rows_of
from core.integrations.transformers.replaced import Replaced, become
from core.integrations.transformers.site import Matrices, Place, Site, Unsuitable, dtype_of
from core.selection.selection import Selection

LEAST_PLACES = {"compiled": 2**10, "eager": 2**17}
"""The fewest cache positions, summed over the batch, for which our backend is used.

With fewer, making the page table takes as long as SDPA does.
"""

_IMPLEMENTATION = "archfit"
_SDPA = AttentionInterface()["sdpa"]
_EXTRAS = ("dropout", "softcap", "s_aux", "position_bias", "indices", "cache")
"""Arguments that some families pass, and that plain attention does not support."""


def site_of(module: Any, place: Place) -> Site | None:
    if not type(module).__name__.endswith("Attention") or not hasattr(module, "config"):
        return None
    sizes = [getattr(module, name, None) for name in ("num_key_value_groups", "head_dim")]
    scale, config = getattr(module, "scaling", None), module.config
    if not getattr(module, "is_causal", False) or None in (*sizes, scale):
        raise Unsuitable("it is not causal grouped-query attention")
    if config._attn_implementation != "sdpa":
        raise Unsuitable(f"it is set to {config._attn_implementation}, and ours builds on sdpa")
    if not _uses_registry_alone(type(module).__module__):
        raise Unsuitable("its family's code depends on which attention is in use")
    request = ops.AttentionRequest(
        heads=module.num_key_value_groups,
        kv_heads=1,
        head_dim=module.head_dim,
        scale=float(module.scaling),
        page_size=1,
        max_context=getattr(config, "max_position_embeddings", None) or 4096,
        dtype=dtype_of(next(module.parameters())),
        max_rows=place.max_rows,
    )
    return Site(module=module, request=request, install=_install)


@functools.cache
def _uses_registry_alone(family: str) -> bool:
    """Whether the family's code calls the registry without testing the implementation's name.

    Some families would leave their sparse mask out under any name but "sdpa".
    """
    try:
        source = inspect.getsource(sys.modules[family])
    except (OSError, TypeError):
        return False
    compares = re.search(r'_attn_implementation (==|!=|in|not in) .*"sdpa"|mask_from_topk', source)
    return "ALL_ATTENTION_FUNCTIONS" in source and not compares


class _Attention(Replaced):
    request: ops.AttentionRequest


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> Any:
    if not _is_ours(module, query, key, value, attention_mask, keywords):
        return _SDPA(module, query, key, value, attention_mask, **keywords)
    sequences, kv_heads, places, dim = key.shape
    table = _page_table(attention_mask[:, 0, 0].expand(sequences, places), kv_heads)
    q = module.operation.accept(query).reshape(sequences * kv_heads, -1, dim)
    return module.operation(q, key, value, *table).view(sequences, 1, -1, dim), None


def _is_ours(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: dict[str, Any]
) -> bool:
    if mask is None or query.shape[2] != 1 or not isinstance(module, _Attention):
        return False
    request, (sequences, kv_heads, places, _) = module.request, key.shape
    return (
        sequences * places >= LEAST_PLACES["compiled" if torch.compiler.is_compiling() else "eager"]
        and (mask.dtype, mask.shape[1:]) == (torch.bool, (1, 1, places))
        and query.shape[1:] == (kv_heads * request.heads, 1, request.head_dim)
        and query.dtype == key.dtype == value.dtype == request.dtype
        and key.shape == value.shape
        and sequences * kv_heads <= request.max_rows
        and places <= request.max_context
        and keywords.get("scaling") == request.scale
        and all(_is_unset(keywords.get(name)) for name in _EXTRAS)
    )


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and value == 0)


def _page_table(allowed: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    """Turn a mask [sequences, places] into `Batch.pages` and `Batch.positions`, on the device."""
    sequences, places = allowed.shape
    allowed = allowed | ~allowed.any(1, keepdim=True)  # a row of padding may see anything
    seen = allowed.cumsum(1, dtype=torch.int32)
    nth = torch.arange(places, dtype=torch.int32, device=seen.device).repeat(sequences, 1)
    place = torch.searchsorted(seen, nth, right=True, out_int32=True)[:, None]
    heads = torch.arange(sequences * kv_heads, dtype=torch.int32, device=seen.device)
    pages = torch.where(place < places, heads.view(sequences, kv_heads, 1) * places + place, -1)
    return pages.flatten(0, 1), (seen[:, -1:] - 1).repeat(1, kv_heads).flatten()


def _install(module: Any, request: ops.AttentionRequest, selection: Selection, _: Matrices) -> None:
    attend, dim = selection.build(request, ops.AttentionWeights()), request.head_dim
    decodes = Decodes(request.max_rows, 0, selection.device.torch_device)

    def run(q: Tensor, keys: Tensor, values: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
        pools = [pool.contiguous().view(-1, 1, 1, dim) for pool in (keys, values)]
        pages, positions = pages.contiguous(), positions.contiguous()
        # The backend always appends a token, so give it the last one to write again. These launches
        # also separate the page table's kernels from the backend's, which may read its batch early.
        last = pages.gather(1, positions[:, None].long())[:, 0]
        k, v = (pool.index_select(0, last)[:, 0] for pool in pools)
        batch = attrs.evolve(decodes[len(q)], pages=pages, positions=positions, starts=positions)
        return attend(rows_of(q, request.heads, dim), k, v, None, ops.KVCache(*pools), batch)

    become(module, _Attention, Operation(run, dim, request, selection)).request = request
    module.config._attn_implementation_internal = _IMPLEMENTATION


AttentionInterface.register(_IMPLEMENTATION, _forward)
AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
