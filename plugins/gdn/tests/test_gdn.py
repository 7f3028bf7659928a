import pytest
import torch

pytest.importorskip("triton")

from archfit_gdn.recurrence import GatedDeltaNet
from archfit_gdn.tiles import CHUNK, limits
from core.ops import PADDING, Batch, Span
from support.compiling import CARDS, shared_memory_by_kernel
from support.inputs import recurrence_inputs, recurrence_weights
from support.recurrence_contract import RecurrenceContract, random_state, small
from support.rig import DEVICE, HALF, ON_GPU, WHERE

MIXED = [
    Span(start=0, count=1, slot=4),
    PADDING,
    Span(start=2, count=1, slot=0),
    Span(start=77, count=1, slot=1),
    Span(start=0, count=70, slot=3),
    Span(start=9, count=1, slot=5),
    Span(start=130, count=17, slot=2),
]
SHAPES = {
    "qwen3.5": {"key_heads": 1, "value_heads": 2, "key_dim": 128, "value_dim": 128},
    "three-to-one": {"key_heads": 2, "value_heads": 6, "key_dim": 32, "value_dim": 64},
    "odd": {"key_heads": 3, "value_heads": 3, "key_dim": 24, "value_dim": 40, "conv_width": 3},
    "narrow": {"key_heads": 1, "value_heads": 9, "key_dim": 8, "value_dim": 4, "conv_width": 1},
    "widest": {"key_heads": 1, "value_heads": 1, "key_dim": 256, "value_dim": 256},
}


class TestPacked(RecurrenceContract):
    def build(self, request, weights):
        return GatedDeltaNet(request, weights, DEVICE)

    @pytest.mark.parametrize("shape", SHAPES)
    def test_a_mixed_batch_matches_the_reference(self, dtype, shape):
        self.check(small(dtype, **SHAPES[shape]), MIXED)

    @pytest.mark.parametrize("sequences", [1, 150 if ON_GPU else 5])
    def test_decode_with_the_tiles_for_few_and_for_many(self, dtype, sequences):
        spans = [Span(start=slot, count=1, slot=slot) for slot in range(sequences)]
        self.check(small(dtype, **SHAPES["qwen3.5"]), spans)

    def test_repeated_keys_do_not_upset_the_triangular_solve(self, dtype):
        request = small(dtype)
        inputs = recurrence_inputs(request, 128)
        inputs[0][:, :64] = inputs[0][0, :64].clone()  # one q and one k throughout
        inputs[2].fill_(4)  # beta near 1
        inputs[3].fill_(-8)  # hardly any decay
        # Each token now undoes the one before it, while all of a chunk's roundings stay.
        self.check(request, [Span(start=0, count=128, slot=0)], inputs=inputs, roundings=CHUNK)


def test_sixteen_bit_rounding_stays_small():
    TestPacked().check(small(HALF), MIXED)


def test_limits_name_what_is_too_wide():
    request = small(HALF, key_dim=512, conv_width=17)
    assert list(limits(request, DEVICE)) == [
        "takes heads up to 256 wide, not 512",
        "takes convolutions up to 16 wide, not 17",
    ]


def launch_everything(device):
    for shape in ("qwen3.5", "widest"):
        request = small(torch.bfloat16, **SHAPES[shape])
        inputs = recurrence_inputs(request, sum(span.count for span in MIXED))
        recur = GatedDeltaNet(request, recurrence_weights(request), device)
        recur(*inputs, random_state(request, 6), Batch.pack(MIXED, WHERE))


@pytest.mark.parametrize("capability", CARDS, ids=str)
def test_kernels_compile_and_fit_shared_memory(capability):
    needs = shared_memory_by_kernel(__file__, capability)
    assert len(needs) == 5
    assert max(needs.values()) <= CARDS[capability], needs
