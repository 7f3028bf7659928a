"""Checks that the tests of every recurrence backend share."""

import torch

from core.ops import Batch, RecurrentState, Span
from support.rig import WHERE, trial


def require_the_same_bits_in_slot(slot, backend, request, count):
    """A step of `count` tokens must give and store in that slot what it does in slot 0."""
    layer = trial(backend, request)
    inputs = layer.exercise.arguments([(7, count)])[:4]
    state = RecurrentState.allocate(request, slot + 1, WHERE)
    for pool in (state.conv, state.memory):
        pool[slot] = pool[0].normal_(std=0.2)
    low, high = (
        layer.op(*inputs, state, Batch.pack([Span(start=7, count=count, slot=each)], WHERE))
        for each in (0, slot)
    )
    assert torch.equal(low, high)
    assert torch.equal(state.memory[0], state.memory[slot])
    assert torch.equal(state.conv[0], state.conv[slot])
