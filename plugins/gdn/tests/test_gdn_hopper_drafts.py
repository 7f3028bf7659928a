"""gdn.hopper's kernels for drafts. What both backends must do with drafts is in test_gdn.py."""

import copy
import random

import attrs
import pytest
import torch

from core.ops import Batch, RecurrenceRequest
from support import relative_error
from support.hopper import check_replays
from support.rig import WHERE, trial

pytestmark = pytest.mark.gpu


def hopper(key_heads=2, value_heads=4, dtype="bfloat16", **changes):
    sizes = {"key_dim": 128, "value_dim": 128, "max_rows": 512, "draft_rows": 8} | changes
    heads = {"key_heads": key_heads, "value_heads": value_heads}
    return trial("gdn.hopper", RecurrenceRequest(dtype=dtype, **heads, **sizes))


@pytest.mark.parametrize("sequences", [3, 40])
@pytest.mark.parametrize("rows", [2, 4, 5, 8])
def test_verify_in_each_of_its_shapes(sequences, rows):
    layer = hopper()
    layer.check(layer.exercise.verify_step(sequences, rows))


@pytest.mark.parametrize(("group", "taps", "rows"), [(1, 1, 2), (3, 3, 6)])
def test_groups_convolutions_and_rings_of_other_sizes(group, taps, rows):
    layer = hopper(2, 2 * group, "float16", conv_width=taps, draft_rows=rows)
    layer.check([layer.exercise.drafts("at early positions", [None, *range(1, 12)], rows)])


@pytest.mark.parametrize(("sequences", "steps"), [(1, 500), (40, 12)])
def test_consecutive_steps_in_one_graph_leave_the_state_of_decoding(sequences, steps):
    """A step's kernel starts while the step before is still writing the state and the updates.

    No prompt rounds the state here, so the bound can show errors that add up over 2,000 tokens.
    """
    layer, choose = hopper(), random.Random(0)
    *_, before, batch = layer.exercise.arguments([(1, 1)] * sequences)
    decoded, spans, calls = copy.deepcopy(before), batch.spans, []
    all_kept = [torch.zeros_like(before.updates.kept)]
    for _ in range(steps):
        rows = choose.randint(2, 8)
        kept = choose.randint(rows // 2, rows)
        inputs = layer.exercise.arguments([(1, sequences * rows)])[:4]
        drafts = [attrs.evolve(span, count=rows) for span in spans]
        calls.append((inputs, Batch.pack(drafts, WHERE, draft_rows=rows)))
        all_kept.append(torch.full_like(before.updates.kept, kept))
        for row in range(kept):
            layer.op(*(x[row::rows] for x in inputs), decoded, Batch.pack(spans, WHERE))
            spans = [attrs.evolve(span, start=span.start + 1) for span in spans]

    def run(state, between):
        def keeping(kept):
            return attrs.evolve(state, updates=attrs.evolve(state.updates, kept=kept))

        results = []
        for (inputs, step), kept in zip(calls, all_kept, strict=False):
            results.append(layer.op(*inputs, keeping(kept), step))
            between()
        layer.op.commit(keeping(all_kept[-1]), step)
        return tuple(results)

    after = copy.deepcopy(before)
    expected = run(after, torch.cuda.synchronize)
    assert relative_error(after.memory[batch.slots], decoded.memory[batch.slots]) < 1e-4
    check_replays(lambda state: run(state, lambda: None), before, expected, after)
