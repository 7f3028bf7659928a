"""The operations that keep state for each sequence."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import attrs
import torch

from core import ops
from core.cuda.sizes import divide_up
from core.ops.attention import to_e4m3
from core.ops.request import MOST_DRAFT_ROWS
from core.testing.exercises.base import Call, Exercise, Variation

S = TypeVar("S", bound=ops.AttentionRequest | ops.RecurrenceRequest)

Chunk = tuple[int, int] | None
"""A sequence's (cached tokens, tokens in this step), or None for padding."""

_DECODE_CONTEXT = 300
_FP8_SCALES = (0.007, 0.005)  # for keys and values; a few of each then saturate
_MIXED: list[Chunk] = [(0, 1), None, (16, 1), (299, 1), (0, 70), (5, 0), (63, 1), (100, 133)]
_BOUNDARY = 192
"""A position at which a new page begins, for pages of 8, 16, 32, 48 or 64 tokens."""


class SequenceExercise(Exercise[S]):
    @property
    def context(self) -> int:
        return self.reach.context

    @property
    def draft_counts(self) -> range:
        """The numbers of rows that a sequence can have in a batch with drafts."""
        return range(2, min(self.request.draft_rows, self.reach.rows, self.context - 1) + 1)

    @abc.abstractmethod
    def arguments(
        self, chunks: Sequence[Chunk], room: Sequence[int] = (), draft_rows: int = 0
    ) -> tuple[Any, ...]:
        """Make a step's arguments, with state that is NaN wherever no token has been.

        `room`, if given, has the context lengths that the cache is sized for.
        """

    def call(self, label: str, chunks: Sequence[Chunk]) -> Call:
        """Make a call, with the chunks cut down to fit the limits on rows and context."""
        fitted: list[Chunk] = []
        left = self.reach.rows
        for chunk in chunks:
            start, count = chunk or (0, 1)
            if left:
                count = min(count, left, self.context)
                fitted.append(chunk and (min(start, self.context - count), count))
                left -= count
        return Call(label, lambda: self.arguments(fitted))

    def drafts(self, label: str, starts: Sequence[int | None], rows: int) -> Call:
        """Make a call that verifies drafts, cut down likewise. A start of None is padding."""
        fitted = [
            None if start is None else (min(start, self.context - rows), rows)
            for start in starts[: self.reach.rows // rows]
        ]
        return Call(f"{rows} draft rows {label}", lambda: self.arguments(fitted, draft_rows=rows))

    def step(self, rows: int) -> list[Call]:
        return [self._replayable(f"a decode of {rows} sequence(s)", rows)]

    def verify_step(self, sequences: int, rows: int) -> list[Call]:
        """The calls of a step that verifies drafts, with so many rows for each sequence."""
        return [self._replayable(f"{rows} draft rows of {sequences} sequence(s)", sequences, rows)]

    def _replayable(self, label: str, sequences: int, draft_rows: int = 0) -> Call:
        """Contexts are short in the first arguments. In later ones, one has the greatest length."""
        short, counter = min(_DECODE_CONTEXT, self.context), itertools.count()
        count = draft_rows or 1
        starts = range(1 if draft_rows else 0, short - count + 1)  # Drafts start no sequence.

        def arguments() -> tuple[Any, ...]:
            chunks: list[Chunk] = [
                (starts[self.rng.below(len(starts))], count) for _ in range(sequences)
            ]
            order = self.rng.permutation(sequences)
            if next(counter):
                chunks[order[0]] = (self.context - count, count)
            if sequences > 2:
                chunks[order[1]] = None
            return self.arguments(chunks, [self.context, *[short] * (sequences - 1)], draft_rows)

        return Call(label, arguments)

    def captured_calls(self) -> Iterator[Call]:
        yield from super().captured_calls()
        if counts := self.draft_counts:
            fewest, middle, most = counts[0], counts[len(counts) // 2], counts[-1]
            full = self.reach.sequences
            wanted = [(1, most), (2, fewest), (7, middle), (full, fewest), (full, most)]
            shapes = {(min(size, full, self.reach.rows // rows), rows) for size, rows in wanted}
            for sequences, rows in sorted(shapes):
                yield from self.verify_step(sequences, rows)

    def largest(self) -> list[Call]:
        prompts = divide_up(self.reach.rows, self.context)
        return [self.call(f"a prefill of {self.reach.rows} rows", [(0, self.context)] * prompts)]

    def calls(self) -> Iterator[Call]:
        yield from self.captured_calls()
        yield self.call("a prompt of one token", [(0, 1)])
        yield self.call("a prompt of two tokens", [(0, 2)])
        yield self.call("the last token of a context", [(self.context, 1)])
        long = [(self.context, 1), (9, 1), (self.context // 2, 1), (self.context - 2, 1)]
        yield self.call("a decode of long contexts", long).laid_out(strided=False)
        yield self.call("two prompts", [(0, 9), (4, 20)]).laid_out(strided=False)
        yield self.call("the last chunk of a context", [(self.context, 37)])
        yield self.call("a mixed batch", _MIXED)
        for rows in self.draft_counts[-1:]:
            ends = [self.context, 1, self.context // 2]
            yield self.drafts("at the ends of a context", ends, rows).laid_out(strided=False)
            edges = [_BOUNDARY - 1, None, _BOUNDARY - rows, _BOUNDARY, _BOUNDARY + 1 - rows]
            yield self.drafts("around a page's edge", edges, rows)
        yield from self.largest()

    def edge_calls(self) -> Iterator[Call]:
        yield self.call("empty and uneven sequences", [(0, 0), (11, 3), (4, 0), (6, 197)])
        yield self.call("the first tokens of sequences", [(1, 1), (2, 1), (3, 1), (1, 2), (2, 5)])
        yield self.call("prompts around a tile's edge", [(0, 63), (0, 64), (0, 65)])
        yield self.call("chunks around a tile's edge", [(63, 7), (64, 6), (65, 5), (3, 67)])
        for rows in self.draft_counts[:-1]:
            yield self.drafts("among the first tokens", [rows - 1], rows)

    def graph_sizes(self) -> list[int]:
        return self.batch_sizes()


class AttentionExercise(SequenceExercise[ops.AttentionRequest]):
    samples = (
        {"heads": 4, "kv_heads": 2, "head_dim": 128, "rotary_dim": 128},
        {"heads": 3, "kv_heads": 1, "head_dim": 64, "rotary_dim": 16}
        | {"qk_norm": ops.Norm(1e-6, 1.0), "gated": True, "scale": 0.1},
    )
    # The engine's pages hold 16 tokens, which a kernel may assume only if its limits say so.
    variations = (
        Variation(lambda request: request.page_size < 16, [{"page_size": 1}, {"page_size": 8}]),
        Variation(lambda request: request.page_size > 16, [{"page_size": 48}, {"page_size": 32}]),
        Variation.needing("attention", "draft_rows", "window"),
        Variation.needing("attention", "draft_rows", "kv_fp8"),
    )

    @property
    def context(self) -> int:
        """The context reaches past any sliding window, which would otherwise go untested."""
        past_window = (self.request.window or 0) + _DECODE_CONTEXT
        return min(self.request.max_context, max(self.reach.context, past_window))

    def weights(self) -> Any:
        request, rng = self.request, self.rng
        gains = [rng.normal(request.head_dim, dtype=request.dtype) for _ in "qk"]
        pairs = request.rotary_dim // 2
        steps = torch.arange(pairs, dtype=torch.float32, device=rng.where)
        return ops.AttentionWeights(
            q_norm=gains[0] if request.qk_norm else None,
            k_norm=gains[1] if request.qk_norm else None,
            frequencies=1e4 ** -(steps / pairs) if pairs else None,
            k_scale=_FP8_SCALES[0] if request.kv_fp8 else 1.0,
            v_scale=_FP8_SCALES[1] if request.kv_fp8 else 1.0,
            # These sinks range from negligible to larger than a long context's whole sum.
            sinks=torch.linspace(9, -1, request.heads, device=rng.where) if request.sinks else None,
        )

    def arguments(
        self, chunks: Sequence[Chunk], room: Sequence[int] = (), draft_rows: int = 0
    ) -> tuple[Any, ...]:
        request, rng, size = self.request, self.rng, self.request.page_size
        needs = [
            divide_up(length, size) for length in room or [sum(chunk or ()) for chunk in chunks]
        ]
        free = rng.permutation(sum(needs) + 2)
        shape = (2, len(free), request.kv_heads, size, request.head_dim)
        filled = torch.zeros((len(free), size), dtype=torch.bool, device="cpu")
        spans = []
        for slot, chunk in enumerate(chunks):
            if chunk is None:
                spans.append(_padding(draft_rows))
                continue
            pages = [free.pop() for _ in range(divide_up(sum(chunk), size))]
            start, count = chunk
            oldest = max(0, start + 1 - (request.window or start + 1))
            places = torch.arange(len(pages) * size)
            filled[pages] = ((oldest <= places) & (places < start)).view(-1, size)
            pages[: oldest // size] = [-1] * min(len(pages), oldest // size)
            spans.append(ops.Span(start=start, count=count, slot=slot, pages=pages))
        pools = rng.normal(*shape, dtype=request.dtype)
        pools.masked_fill_(~filled.to(rng.where)[:, None, :, None], torch.nan)
        if request.kv_fp8:
            pools = torch.stack([pools[0] / _FP8_SCALES[0], pools[1] / _FP8_SCALES[1]])
            pools = to_e4m3(pools)
        batch = ops.Batch.pack(spans, rng.where, divide_up(request.max_context, size), draft_rows)

        heads = [(1 + request.gated) * request.heads, request.kv_heads, request.kv_heads]
        rows = len(batch.positions)
        q, k, v = rng.normal(rows, sum(heads), request.head_dim, dtype=request.dtype).split(
            heads, 1
        )
        q, gate = (q[:, 0::2], q[:, 1::2]) if request.gated else (q, None)
        return q, k, v, gate, ops.KVCache(*pools), batch


class RecurrenceExercise(SequenceExercise[ops.RecurrenceRequest]):
    samples = (
        {"key_heads": 1, "value_heads": 2, "key_dim": 128, "value_dim": 128},
        {"key_heads": 1, "value_heads": 3, "key_dim": 32, "value_dim": 16},
        {"key_heads": 2, "value_heads": 4, "key_dim": 128, "value_dim": 64, "mamba2": True},
    )
    # Each rule that a backend has is tried with drafts.
    variations = (
        Variation.needing("recurrence", "draft_rows", "mamba2"),
        Variation(
            lambda request: request.features == {"draft_rows"}, [{"draft_rows": MOST_DRAFT_ROWS}]
        ),
    )

    def weights(self) -> Any:
        request, rng = self.request, self.rng
        heads, dtype = request.value_heads, request.dtype
        return ops.RecurrenceWeights(
            conv=rng.normal(request.channels, request.conv_width, dtype=dtype, scale=0.5),
            a_log=torch.linspace(-5, 1, heads, device=rng.where),  # long memories to short ones
            dt_bias=rng.normal(heads, dtype=torch.float32),
            norm=rng.normal(request.norm_width, dtype=dtype),
            conv_bias=rng.normal(request.channels, dtype=dtype) if request.mamba2 else None,
            skip=rng.normal(heads, dtype=torch.float32) if request.mamba2 else None,
        )

    def arguments(
        self, chunks: Sequence[Chunk], room: Sequence[int] = (), draft_rows: int = 0
    ) -> tuple[Any, ...]:
        request, rng, heads = self.request, self.rng, self.request.value_heads
        # Slot 0 is in use. The last slot, which an index of -1 would reach, is not.
        slots = len(chunks) + 1
        free = sorted(rng.permutation(len(chunks)), key=lambda slot: slot == 0)
        conv = rng.normal(slots, request.ring_length, request.channels, dtype=request.dtype)
        shape = (slots, heads, request.value_dim, request.key_dim)
        memory = rng.normal(*shape, dtype=torch.float32, scale=0.2)
        spans = []
        for chunk in chunks:
            if chunk is None:
                spans.append(_padding(draft_rows))
                continue
            spans.append(span := ops.Span(start=chunk[0], count=chunk[1], slot=free.pop()))
            recent = range(max(0, span.start - request.conv_width), span.start)
            stale = set(range(request.ring_length)) - {p % request.ring_length for p in recent}
            conv[span.slot, sorted(stale)] = torch.nan
            if span.start == 0:
                memory[span.slot] = torch.nan
        batch = ops.Batch.pack(spans, rng.where, draft_rows=draft_rows)
        updates = self._updates(len(chunks), request.draft_rows) if request.draft_rows else None
        state = ops.RecurrentState(conv, memory, updates)
        widths = [request.channels, heads * request.value_dim, heads, heads]
        projection = rng.normal(len(batch.positions), sum(widths), dtype=request.dtype)
        qkv, z, b, a = projection.split(widths, 1)
        return qkv, z, None if request.mamba2 else b, a, state, batch

    def _updates(self, sequences: int, most: int) -> ops.Updates:
        """What an earlier call of `most` rows left, with a spare row that no sequence owns.

        The first sequence keeps some of its rows, the second all and the third none.
        """
        request, rng = self.request, self.rng
        counts = [1 + rng.below(most), most, 0, *(rng.below(most + 1) for _ in range(sequences))]
        kept = torch.tensor(counts[: sequences + 1], dtype=torch.int32, device=rng.where)
        rows = (len(kept), request.value_heads, request.draft_rows)
        keys = rng.normal(*rows, request.key_dim, dtype=torch.float32, scale=request.key_dim**-0.5)
        values = rng.normal(*rows, request.value_dim, dtype=torch.float32)
        decays = (2 + rng.normal(*rows, dtype=torch.float32)).sigmoid()
        dropped = torch.arange(request.draft_rows, device=rng.where) >= kept[:, None]
        for tensor in (keys, values, decays):
            tensor.transpose(1, 2)[dropped] = torch.nan
        return ops.Updates(keys, values, decays, kept)

    def verify_step(self, sequences: int, rows: int) -> list[Call]:
        (call,) = super().verify_step(sequences, rows)

        def arguments() -> tuple[Any, ...]:
            *_, state, batch = call.make_arguments()
            return attrs.evolve(state, updates=self._updates(sequences, rows)), batch

        label = f"a commit of {call.label}"
        return [call, Call(label, arguments, lambda op, state, batch: op.commit(state, batch))]

    def edge_calls(self) -> Iterator[Call]:
        yield from super().edge_calls()
        steps = self.call("steps", [(3, 1), (3, 130)])
        for amount, threshold in (("no", torch.inf), ("some", 0), ("total", -torch.inf)):
            yield _forgetting(steps, amount, threshold)
        for rows in self.draft_counts[-1:]:
            yield _forgetting(self.drafts("of one sequence", [9], rows), "some", 0)


def _forgetting(call: Call, amount: str, threshold: float) -> Call:
    """The call, with a decay of 0 wherever `a` is above the threshold, and of 1 elsewhere."""

    def arguments() -> tuple[Any, ...]:
        *_, a, _, _ = values = call.make_arguments()
        a.copy_(torch.where(a > threshold, 100, -200))
        return values

    return Call(f"{call.label} with {amount} forgetting", arguments)


def _padding(draft_rows: int) -> ops.Span:
    return attrs.evolve(ops.PADDING, count=draft_rows or 1)
