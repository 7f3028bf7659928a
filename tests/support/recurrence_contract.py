"""What any recurrence must do, the reference included. G1 to G6 are faults seen elsewhere."""

import attrs
import pytest
import torch

from core.ops import PADDING, Batch, RecurrenceRequest, RecurrentState, Span
from support import relative_error, same_bits
from support.inputs import recurrence_inputs, recurrence_weights
from support.rig import DTYPES, TOLERANCE, WHERE, reference, widen


def small(dtype, **changes):
    shape = {"key_heads": 1, "value_heads": 2, "key_dim": 32, "value_dim": 16}
    return RecurrenceRequest(dtype=dtype, **shape | changes)


def random_state(request, slots):
    state = RecurrentState.allocate(request, slots, WHERE)
    state.conv.normal_()
    state.memory.normal_(std=0.2)
    return state


def copy_of(state):
    return RecurrentState(state.conv.clone(), state.memory.clone())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
class RecurrenceContract:
    def build(self, request, weights):
        raise NotImplementedError

    def check(self, request, spans, weights=None, inputs=None, roundings=1):
        """One step from a random state, against the float32 reference. Gives both states."""
        weights = weights or recurrence_weights(request)
        inputs = inputs or recurrence_inputs(request, sum(span.count for span in spans))
        before = random_state(request, max(span.slot for span in spans) + 3)
        after, wide, batch = copy_of(before), widen(before), Batch.pack(spans, WHERE)
        found = self.build(request, weights)(*inputs, after, batch)
        expected = reference(widen(request), widen(weights))(*map(widen, inputs), wide, batch)

        tolerance = TOLERANCE[request.dtype] * roundings**0.5
        for span, rows in batch.real_spans():
            assert relative_error(found[rows], expected[rows]) < tolerance
            assert relative_error(after.memory[span.slot], wide.memory[span.slot]) < tolerance
        assert torch.equal(after.conv.float(), wide.conv)
        assert not found[batch.positions < 0].any()
        return before, after

    @pytest.mark.parametrize("count", [1, 2, 70])
    def test_g1_a_new_sequence_ignores_its_slots_last_owner(self, dtype, count):
        request = small(dtype)
        recur = self.build(request, recurrence_weights(request))
        steps = [Span(start=0, count=count, slot=0), Span(start=count, count=1, slot=0)]
        inputs = [recurrence_inputs(request, span.count) for span in steps]

        def run(leftover):
            state = RecurrentState.allocate(request, 1, WHERE)
            state.conv.fill_(leftover)
            state.memory.fill_(leftover)
            pairs = zip(inputs, steps, strict=True)
            outputs = [recur(*x, state, Batch.pack([span], WHERE)) for x, span in pairs]
            return torch.cat(outputs), state.memory

        for dirty, clean in zip(run(torch.nan), run(0), strict=True):
            assert clean.any()
            assert torch.equal(dirty, clean)

    def test_g2_padding_is_minus_one_and_slot_zero_is_real(self, dtype):
        spans = [Span(start=5, count=1, slot=0), Span(start=9, count=1, slot=2), PADDING, PADDING]
        before, after = self.check(small(dtype), spans)
        for old, new in ((before.conv, after.conv), (before.memory, after.memory)):
            assert [same_bits(old[i], new[i]) for i in range(5)] == [False, True, False, True, True]

    @pytest.mark.gpu
    @pytest.mark.parametrize("count", [1, 70])
    def test_g3_a_slot_past_two_to_the_31_elements(self, dtype, count):
        request = small(dtype, key_heads=16, value_heads=32, key_dim=128, value_dim=128)
        if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 10 * 2**30:
            pytest.skip("needs 10 GiB of GPU memory")
        recur = self.build(request, recurrence_weights(request))
        inputs = recurrence_inputs(request, count)
        state = RecurrentState.allocate(request, 4097, WHERE)
        for pool in (state.conv, state.memory):
            pool[4096] = pool[0].normal_(std=0.2)
        low, high = (
            recur(*inputs, state, Batch.pack([Span(start=7, count=count, slot=slot)], WHERE))
            for slot in (0, 4096)
        )
        assert torch.equal(low, high)
        assert torch.equal(state.memory[0], state.memory[4096])
        assert torch.equal(state.conv[0], state.conv[4096])

    @pytest.mark.parametrize("cut", [1, 2, 3, 63, 64, 65, 69])
    def test_g4_a_split_sequence_equals_a_whole_one(self, dtype, cut):
        request = small(dtype)
        recur = self.build(request, recurrence_weights(request))
        inputs = recurrence_inputs(request, 70)
        state = random_state(request, 2)

        def run(start, end, slot):
            batch = Batch.pack([Span(start=start, count=end - start, slot=slot)], WHERE)
            return recur(*(x[start:end] for x in inputs), state, batch)

        whole, split = run(0, 70, 0), torch.cat([run(0, cut, 1), run(cut, 70, 1)])
        assert relative_error(split, whole) < TOLERANCE[dtype]
        assert relative_error(state.memory[1], state.memory[0]) < TOLERANCE[dtype]
        assert torch.equal(state.conv[1], state.conv[0])

    @pytest.mark.timeout(300)
    def test_g5_empty_and_uneven_sequences(self, dtype):
        shares = [(0, 0), (11, 3), (4, 0), (6, 197)]  # offsets 0, 0, 3, 3, 200
        spans = [Span(start=s, count=n, slot=slot) for slot, (s, n) in enumerate(shares)]
        before, after = self.check(small(dtype), spans)
        assert same_bits(before.memory[[0, 2]], after.memory[[0, 2]])
        assert same_bits(before.conv[[0, 2]], after.conv[[0, 2]])

    @pytest.mark.parametrize("share", [0, 0.5, 1])
    def test_g6_log_gates_of_zero_and_minus_100(self, dtype, share):
        request = small(dtype)
        zeros = torch.zeros(2, device=WHERE)
        weights = attrs.evolve(recurrence_weights(request), a_log=zeros, dt_bias=zeros)
        inputs = recurrence_inputs(request, 131)
        inputs[3].copy_(torch.where(torch.rand(131, 2) < share, 100, -200))
        spans = [Span(start=3, count=1, slot=0), Span(start=3, count=130, slot=1)]
        self.check(request, spans, weights, inputs)

    @pytest.mark.gpu
    @pytest.mark.parametrize("blocks", [1023, 1024, 1100])
    def test_g6_large_grids(self, dtype, blocks):
        for count in (1, 2):
            spans = [Span(start=4, count=count, slot=slot) for slot in range(blocks)]
            self.check(small(dtype, value_heads=1, key_dim=128, value_dim=128), spans)
