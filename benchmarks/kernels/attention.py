"""Paged decode attention against the best of SDPA's kernels and freetoken's.

Ours and freetoken's read shuffled pages, and SDPA contiguous keys and values. Only ours also
writes the new token to its cache. The details also have our times for verifying drafts, in which
the last few tokens of the same contexts are new.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import core
from benchmarks.common.context import Context
from benchmarks.common.figure import Figure
from benchmarks.common.peers import (
    OURS,
    Implementation,
    check_and_time,
    copies_for,
    import_peer,
    select,
)
from core.ops import AttentionRequest, AttentionWeights, Batch, KVCache, Span
from core.testing.tensors import Rng

LAYERS = [
    AttentionRequest(dtype="bfloat16", heads=16, kv_heads=4, head_dim=256, max_context=8192),
    AttentionRequest(dtype="bfloat16", heads=32, kv_heads=8, head_dim=128, max_context=8192),
]
STEPS = [(1, 8192), (32, 1024)]
"""Sequences, and the context of each with its new token."""

DRAFT_ROWS = (2, 4, 6, 8)

SDPA = {
    "SDPA flash": (SDPBackend.FLASH_ATTENTION, False),
    "SDPA cuDNN": (SDPBackend.CUDNN_ATTENTION, False),
    "SDPA cuDNN, folded": (SDPBackend.CUDNN_ATTENTION, True),
}
"""The kernel, and whether it gets a KV head's query heads as positions of one head."""

_FREETOKEN_SPLITS = 64


class Case:
    def __init__(
        self, layer: AttentionRequest, sequences: int, context: int, device: core.Device
    ) -> None:
        self._layer, self._context, self._where = layer, context, device.torch_device
        rng = Rng(self._where)
        self._q = rng.normal(sequences, layer.heads, layer.head_dim, dtype=layer.dtype)
        self._folded = self._q.view(sequences, layer.kv_heads, -1, layer.head_dim)
        shape = (2, sequences, layer.kv_heads, context, layer.head_dim)
        self._kv = rng.normal(*shape, dtype=layer.dtype)
        order = rng.permutation(sequences * context // layer.page_size)
        self._table = torch.tensor(order, device=self._where).view(sequences, -1)
        self._copies = copies_for(self._kv)
        earlier = rng.normal(sequences, max(DRAFT_ROWS) - 1, *self._q.shape[1:], dtype=layer.dtype)
        self._queries = torch.cat([earlier, self._q[:, None]], 1)

    def expected(self, rows: int = 1) -> Tensor:
        """The results of each context's last rows."""
        layer, (keys, values) = self._layer, self._kv.float()
        results = []
        for end in range(self._context + 1 - rows, self._context + 1):
            q = self._queries[:, end - self._context - 1].float().view(self._folded.shape)
            scores = torch.matmul(q, keys[:, :, :end].mT) * layer.scale
            results.append(torch.matmul(scores.softmax(-1), values[:, :, :end]))
        return torch.stack(results, 1).flatten(0, 1)

    def archfit(self, selection: core.Selection, rows: int = 1) -> Implementation:
        layer, start = self._layer, self._context - rows
        attend = selection.build(layer, AttentionWeights())
        spans = [
            Span(start=start, count=rows, slot=slot, pages=pages)
            for slot, pages in enumerate(self._table.tolist())
        ]
        width = layer.max_context // layer.page_size
        batch = Batch.pack(spans, self._where, width, draft_rows=rows if rows > 1 else 0)
        q = self._queries[:, -rows:].flatten(0, 1).contiguous()
        k, v = self._kv[:, :, :, start:].transpose(2, 3).flatten(1, 2).contiguous()
        caches = (KVCache(*self._pages()) for _ in self._copies)
        return Implementation([partial(attend, q, k, v, None, cache, batch) for cache in caches])

    def sdpa(self, kernel: SDPBackend, fold: bool) -> Implementation:
        q = self._folded if fold else self._q[:, :, None]

        def attend(keys: Tensor, values: Tensor) -> Tensor:
            with sdpa_kernel(kernel):
                return F.scaled_dot_product_attention(q, keys, values, enable_gqa=not fold)

        return Implementation([partial(attend, *self._kv.clone()) for _ in self._copies])

    def freetoken(self, attend: Callable[..., Tensor]) -> Implementation:
        """It takes [tokens, KV heads, head_dim], with an index for each token."""
        layer, sequences = self._layer, len(self._q)
        count = partial(torch.arange, dtype=torch.int32, device=self._where)
        tokens = self._table.int()[..., None] * layer.page_size + count(layer.page_size)
        partial_sums = (sequences, layer.heads, _FREETOKEN_SPLITS)
        keywords = {
            "indptr": count(sequences + 1) * self._context,
            "indices": tokens.flatten(),
            "q_positions": tokens.new_full((sequences,), self._context - 1),
            "attn_logits": torch.empty(*partial_sums, layer.head_dim, device=self._where),
            "attn_lse": torch.empty(partial_sums, device=self._where),
            "sm_scale": layer.scale,
        }
        caches = (self._pages().transpose(2, 3).flatten(1, 2) for _ in self._copies)
        return Implementation([partial(attend, self._q, *cache, **keywords) for cache in caches])

    def _pages(self) -> Tensor:
        """A new [keys and values, pages, KV heads, page_size, head_dim]."""
        split = torch.unflatten(self._kv, 3, (-1, self._layer.page_size))
        in_order = split.transpose(2, 3).flatten(1, 2)
        return in_order[:, self._table.flatten().argsort()].contiguous()


def _time_verifying(case: Case, selection: core.Selection, device: core.Device) -> dict[str, float]:
    """Microseconds, by the rows of each sequence."""
    times = {}
    for rows in DRAFT_ROWS:
        ours = {OURS: case.archfit(selection, rows)}
        times[str(rows)] = check_and_time(ours, [case.expected(rows)], device).microseconds[OURS]
    return times


def run(context: Context) -> Iterator[Figure]:
    module = import_peer("freetoken.kernel.triton.attention", "freetoken")
    layers = context.size(LAYERS, quick=LAYERS[-1:])
    cases: dict[str, dict[str, Any]] = {}
    for plain in layers:
        layer = attrs.evolve(plain, draft_rows=max(DRAFT_ROWS))
        selection = select(layer, context.device)
        for sequences, tokens in context.size(STEPS, quick=STEPS[-1:]):
            case = Case(layer, sequences, tokens, context.device)
            implementations = {
                OURS: case.archfit(selection),
                "freetoken": case.freetoken(module.decode_paged_attention),
                **{name: case.sdpa(*settings) for name, settings in SDPA.items()},
            }
            result = check_and_time(implementations, [case.expected()], context.device)
            name = f"{layer.heads} / {layer.kv_heads} / {layer.head_dim}, {sequences} x {tokens}"
            backend = selection.choices[layer].winner.name
            cases[name] = {"backend": backend, "speed_up": result.speed_up} | attrs.asdict(result)
            cases[name]["verifying"] = _time_verifying(case, selection, context.device)
    yield Figure(
        name="decode attention over the best peer",
        configuration={
            "layers": [str(layer) for layer in layers],
            "cases": list(cases),
            "peers": ["freetoken", *SDPA],
        },
        value=statistics.geometric_mean(each["speed_up"] for each in cases.values()),
        unit="x",
        higher_is_better=True,
        details=cases,
    )
