"""A Gated DeltaNet layer of the 4B shape: our whole operation against fla-core's recurrence.

Steps with drafts have no peer. This checks them against the float32 reference, and times them in a
CUDA graph beside plain decoding:

    python -m benchmarks.kernels.gdn [--heads 48]
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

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
from benchmarks.common.script import new_parser, run_on_gpu
from core.ops import Batch, RecurrenceRequest, RecurrenceWeights, RecurrentState, Span, Updates
from core.ops.recurrence import ReferenceRecurrence
from core.ops.request import MOST_DRAFT_ROWS
from core.testing.tensors import Rng, widen

LAYER = RecurrenceRequest(
    dtype="bfloat16", key_heads=16, value_heads=32, key_dim=128, value_dim=128, max_rows=8192
)
PREFILLS = [(1, 8192), (8, 1024)]
"""The number of prompts, and their length."""

DECODE_BATCHES = [32, 256]

DRAFT_STEPS = [(1, 4, 3), (1, 6, 4), (1, 8, 5), (8, 6, 4), (32, 2, 2), (32, 4, 3)]
"""The number of sequences, the rows of each, and how many it kept of the step before."""

_CACHED_TOKENS = 1000


def random_weights(request: RecurrenceRequest, rng: Rng) -> RecurrenceWeights:
    heads, dtype = request.value_heads, request.dtype
    return RecurrenceWeights(
        conv=rng.normal(request.channels, request.conv_width, dtype=dtype, scale=0.5),
        a_log=torch.linspace(-5, 1, heads, device=rng.where),  # long memories to short ones
        dt_bias=rng.normal(heads, dtype=torch.float32),
        norm=rng.normal(request.value_dim, dtype=dtype),
    )


def run_prefill(context: Context) -> Iterator[Figure]:
    rule = import_peer("fla.ops.gated_delta_rule", "fla-core").chunk_gated_delta_rule
    for prompts, tokens in context.size(PREFILLS, quick=PREFILLS[:1]):
        case, offsets = Case(context.device, prompts, tokens), torch.arange(prompts + 1) * tokens
        packing = {"cu_seqlens": offsets.to(context.where), "cu_seqlens_cpu": offsets}
        fla = case.fla(rule, state_v_first=False, **(packing if prompts > 1 else {}))
        yield case.figure(f"GDN prefill over fla-core, {prompts} x {tokens}", {"fla": fla})


def run_decode(context: Context) -> Iterator[Figure]:
    rule = import_peer("fla.ops.gated_delta_rule", "fla-core").fused_recurrent_gated_delta_rule
    for batch in context.size(DECODE_BATCHES, quick=DECODE_BATCHES[:1]):
        case = Case(context.device, batch, tokens=1)
        peers = {
            "fla, state [K, V]": case.fla(rule, state_v_first=False),
            "fla, state [V, K]": case.fla(rule, state_v_first=True),
        }
        yield case.figure(f"GDN decode over fla-core, batch {batch}", peers)


class Case:
    """Sequences of equal length: new prompts, or decodes if they have one token each."""

    def __init__(self, device: core.Device, sequences: int, tokens: int) -> None:
        self._device, self._sequences, self._tokens = device, sequences, tokens
        self._is_decode = tokens == 1
        rng, heads, dtype = Rng(device.torch_device), LAYER.value_heads, LAYER.dtype
        self._weights = random_weights(LAYER, rng)
        self._widths = [LAYER.channels, heads * LAYER.value_dim, heads, heads]
        self._projection = rng.normal(sequences * tokens, sum(self._widths), dtype=dtype)
        self._ring = rng.normal(sequences, LAYER.conv_width, LAYER.channels, dtype=dtype)
        shape = (sequences, heads, LAYER.value_dim, LAYER.key_dim)
        self._memory = rng.normal(*shape, dtype=torch.float32, scale=0.2)
        # After whole turns of the ring, all its places but the first are the past, in order.
        start = 256 * LAYER.conv_width if self._is_decode else 0
        spans = [Span(start=start, count=tokens, slot=slot) for slot in range(sequences)]
        self._batch = Batch.pack(spans, rng.where)
        self._copies = copies_for(self._memory if self._is_decode else self._split()[0])

    def fla(self, rule: Callable[..., Any], state_v_first: bool, **keywords: Any) -> Implementation:
        """Its recurrence alone. The convolution, the gates and the gated norm are done for it."""
        inputs = self._fla_inputs()
        if self._is_decode:
            inputs["initial_state"] = self._memory if state_v_first else self._memory.mT
        keywords |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        rule = partial(rule, state_v_first=state_v_first, **keywords)
        fresh = partial(torch.clone, memory_format=torch.contiguous_format)
        calls = [partial(rule, **{n: fresh(x) for n, x in inputs.items()}) for _ in self._copies]

        def unpack(result: tuple[Tensor, Tensor]) -> list[Tensor]:
            read, memory = result
            normed = F.rms_norm(read.float(), read.shape[-1:], eps=LAYER.eps) * self._weights.norm
            gate = F.silu(self._split()[1].float())
            return [normed.view_as(gate) * gate, memory if state_v_first else memory.mT]

        return Implementation(calls, unpack)

    def figure(self, name: str, peers: Mapping[str, Implementation]) -> Figure:
        selection = select(LAYER, self._device)
        ours = selection.build(LAYER, self._weights)
        calls = [self._on_a_copy(ours, torch.clone) for _ in self._copies]
        reference = ReferenceRecurrence(widen(LAYER), widen(self._weights))
        expected = self._on_a_copy(reference, widen)()
        implementations = {OURS: Implementation(calls, list), **peers}
        result = check_and_time(implementations, expected, self._device)
        sizes = {"sequences": self._sequences, "tokens": self._tokens}
        return Figure(
            name=name,
            configuration={"layer": str(LAYER), **sizes, "peers": list(peers)},
            value=result.speed_up,
            unit="x",
            higher_is_better=True,
            details={"backend": selection.choices[LAYER].winner.name, **attrs.asdict(result)},
        )

    def _on_a_copy(
        self, layer: Callable[..., Tensor], copy: Callable[[Tensor], Tensor]
    ) -> Callable[[], list[Tensor]]:
        """The whole operation, from views of one projection as the engine passes them."""
        parts = copy(self._projection).split(self._widths, 1)
        state = RecurrentState(copy(self._ring), copy(self._memory))
        return lambda: [layer(*parts, state, self._batch), state.memory]

    def _split(self) -> tuple[Tensor, ...]:
        return tuple(self._projection.split(self._widths, 1))

    def _fla_inputs(self) -> dict[str, Tensor]:
        """[sequences, 1, ...] for decodes, and packed as [1, rows, ...] for prompts."""
        qkv, _, b, a = widen(self._split())
        past = self._ring[:, 1:].float() * self._is_decode
        history = torch.cat([past, qkv.view(self._sequences, self._tokens, -1)], dim=1)
        mixed = F.silu((history.unfold(1, LAYER.conv_width, 1) * self._weights.conv).sum(-1))
        keys = LAYER.key_heads * LAYER.key_dim
        q, k, v = mixed.flatten(0, 1).to(LAYER.dtype).tensor_split([keys, 2 * keys], dim=1)
        rows = {
            "q": q.unflatten(1, (LAYER.key_heads, -1)),
            "k": k.unflatten(1, (LAYER.key_heads, -1)),
            "v": v.unflatten(1, (LAYER.value_heads, -1)),
            "g": -self._weights.a_log.exp() * F.softplus(a + self._weights.dt_bias),
            "beta": b.sigmoid().to(LAYER.dtype),
        }
        return {name: x.unsqueeze(1 if self._is_decode else 0) for name, x in rows.items()}


class DraftStep:
    """Sequences with the kept updates of an earlier step. With one row each, they are decodes."""

    def __init__(
        self, request: RecurrenceRequest, sequences: int, rows: int, kept: int, rng: Rng
    ) -> None:
        heads, dtype, wide = request.value_heads, request.dtype, torch.float32
        self._widths = [request.channels, heads * request.value_dim, heads, heads]
        self._projection = rng.normal(sequences * rows, sum(self._widths), dtype=dtype)
        self._ring = rng.normal(sequences, request.ring_length, request.channels, dtype=dtype)
        shape = (sequences, heads, request.value_dim, request.key_dim)
        self._memory = rng.normal(*shape, dtype=wide, scale=0.2)
        each = (sequences, heads, request.draft_rows)
        self._updates = (
            F.normalize(rng.normal(*each, request.key_dim, dtype=wide), dim=-1),
            rng.normal(*each, request.value_dim, dtype=wide),
            rng.normal(*each, dtype=wide).sigmoid(),
        )
        self._kept = torch.full((sequences,), kept, dtype=torch.int32, device=rng.where)
        spans = [Span(start=_CACHED_TOKENS, count=rows, slot=slot) for slot in range(sequences)]
        self._batch = Batch.pack(spans, rng.where, draft_rows=rows if rows > 1 else 0)
        self.copies = copies_for(self._memory)

    def call(self, layer: Any, copy: Callable[[Tensor], Tensor]) -> Callable[[], list[Tensor]]:
        parts, state = copy(self._projection).split(self._widths, 1), self._state(copy)
        return lambda: [layer(*parts, state, self._batch), state.memory]

    def commit(self, layer: Any, copy: Callable[[Tensor], Tensor]) -> Callable[[], list[Tensor]]:
        state = self._state(copy)

        def commit() -> list[Tensor]:
            layer.commit(state, self._batch)
            return [state.memory]

        return commit

    def _state(self, copy: Callable[[Tensor], Tensor]) -> RecurrentState:
        keys, values, decays = map(copy, self._updates)
        updates = Updates(keys, values, decays, self._kept)
        return RecurrentState(copy(self._ring), copy(self._memory), updates)


def main(device: core.Device, heads: int) -> None:
    request = attrs.evolve(LAYER, value_heads=heads, draft_rows=MOST_DRAFT_ROWS)
    rng, selection = Rng(device.torch_device), select(request, device)
    weights = random_weights(request, rng)
    ours = selection.build(request, weights)
    reference = ReferenceRecurrence(widen(request), widen(weights))
    print(f"{selection.choices[request].winner.name}, microseconds on {device}")
    print("sequences  rows  kept  decode  verify  commit")
    for sequences, rows, kept in DRAFT_STEPS:
        plain, drafts = (DraftStep(request, sequences, n, kept, rng) for n in (1, rows))
        times = ""
        for make in (plain.call, drafts.call, drafts.commit):
            calls = [make(ours, torch.clone) for _ in drafts.copies]
            expected = make(reference, widen)()
            result = check_and_time({OURS: Implementation(calls, list)}, expected, device)
            times += f"{result.microseconds[OURS]:8.1f}"
        print(f"{sequences:9}{rows:6}{kept:6}{times}", flush=True)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--heads", type=int, default=LAYER.value_heads, help="the 27B has 48")
    run_on_gpu(main, parser)
