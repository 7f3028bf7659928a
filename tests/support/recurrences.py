"""Checks that the tests of every recurrence backend share."""

import random

import attrs
import torch

from core.ops import Batch, RecurrentState, Span, Updates
from core.testing.tensors import poison
from core.testing.trial import TOLERANCE
from support import relative_error
from support.rig import WHERE, trial


def require_the_same_bits_in_slot(slot, backend, request, count):
    """A step of `count` tokens must give and store in that slot what it does in slot 0.

    If the request has `draft_rows`, they are drafts, and all are committed.
    """
    layer = trial(backend, request)
    inputs = layer.exercise.arguments([(7, count)])[:4]
    state = RecurrentState.allocate(request, slot + 1, WHERE)
    for pool in (state.conv, state.memory):
        pool[slot] = pool[0].normal_(std=0.2)

    def run(slot):
        spans = [Span(start=7, count=count, slot=slot)]
        if not request.draft_rows:
            return layer.op(*inputs, state, Batch.pack(spans, WHERE))
        drafting, batch = _with_updates(state, request, 1), Batch.pack(spans, WHERE, 0, count)
        out = layer.op(*inputs, drafting, batch)
        drafting.updates.kept.fill_(count)
        layer.op.commit(drafting, batch)
        return out

    assert torch.equal(run(0), run(slot))
    assert torch.equal(state.memory[0], state.memory[slot])
    assert torch.equal(state.conv[0], state.conv[slot])


def require_drafts_to_equal_decoding(backend, request, seed, steps, sequences=2):
    """Random steps with and without drafts must give what decoding the kept tokens gives."""
    layer, choose = trial(backend, request), random.Random(seed)
    request, slots = layer.exercise.request, choose.sample(range(sequences), sequences)
    ours, decoded = (RecurrentState.allocate(request, sequences, WHERE) for _ in range(2))
    ours, tolerance = _with_updates(ours, request, sequences), TOLERANCE[request.dtype]
    for pool in (ours.conv, ours.memory):
        poison(pool)
    lengths, uncommitted = dict.fromkeys(slots, 0), None

    def commit():
        layer.op.commit(ours, uncommitted)
        ours.updates.kept.zero_()

    for step in range(steps):
        rows = choose.randint(2, request.draft_rows) if step and choose.random() < 0.7 else 0
        if uncommitted and not rows:
            commit()
        counts = [rows or choose.choice([1, 1, 2, 13]) for _ in slots]
        spans = [
            Span(start=lengths[slot], count=count, slot=slot)
            for slot, count in zip(slots, counts, strict=True)
        ]
        batch = Batch.pack(spans, WHERE, draft_rows=rows)
        inputs = layer.exercise.arguments([(1, sum(counts))])[:4]
        out = layer.op(*inputs, ours, batch)
        kept = [choose.randint(0, rows) for _ in slots] if rows else counts
        uncommitted = batch if rows else None
        if rows:
            ours.updates.kept.copy_(torch.tensor(kept))

        for (span, own), count in zip(batch.real_spans(), kept, strict=True):
            for row in range(own.start, own.start + count):
                token = [None if x is None else x[row : row + 1] for x in inputs]
                one = Batch.pack([Span(start=lengths[span.slot], count=1, slot=span.slot)], WHERE)
                expected = layer.op(*token, decoded, one)
                assert relative_error(out[row], expected[0]) < 4 * tolerance, (step, row)
                lengths[span.slot] += 1
    if uncommitted:
        commit()
    assert relative_error(ours.memory, decoded.memory) < tolerance


def _with_updates(state, request, sequences):
    updates = Updates.allocate(request, torch.zeros(sequences, dtype=torch.int32, device=WHERE))
    for tensor in (updates.keys, updates.values, updates.decays):
        poison(tensor)
    return attrs.evolve(state, updates=updates)
