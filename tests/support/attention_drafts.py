"""Calls that verify drafts, for the tests of attention's backends."""

import copy

from core.testing.exercises import Call
from core.testing.tensors import same_bits


def drafts(ours, starts, rows, room=()):
    """A start of None is padding. Unlike the exercise's own calls, this is not cut down to size."""
    chunks = [start and (start, rows) for start in starts]
    label = f"{rows} rows of {len(starts)} sequence(s)"
    return Call(label, lambda: ours.exercise.arguments(chunks, room, rows))


def require_only_later_rows_spoiled(ours, starts, which, poison):
    """The third of the first sequence's four rows has `poison` in the argument `which`."""
    clean = drafts(ours, starts, 4).make_arguments()
    spoiled = copy.deepcopy(clean)
    spoiled[which][2] = poison
    expected, found = ours.op(*clean), ours.op(*spoiled)
    assert same_bits((found[:2], found[4:]), (expected[:2], expected[4:]))
    assert not found[2].isfinite().all()
