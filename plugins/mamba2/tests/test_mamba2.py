import attrs
import pytest

pytest.importorskip("triton")

from archfit_mamba2.tiles import limits
from core import testing
from core.ops import RecurrenceRequest
from support import described_gpu
from support.architectures import compiled_on
from support.recurrences import require_drafts_to_equal_decoding, require_the_same_bits_in_slot
from support.rig import DTYPES, HALF, ON_GPU, has_gpu_memory, trial
from support.spills import stack_bytes

BACKEND = "mamba2.packed"
SHAPES = {
    "small": {"key_heads": 1, "value_heads": 2, "key_dim": 32, "value_dim": 16},
    "nemotron": {"key_heads": 2, "value_heads": 4, "key_dim": 128, "value_dim": 64},
    "odd": {"key_heads": 3, "value_heads": 3, "key_dim": 24, "value_dim": 40, "conv_width": 3},
    "narrow": {"key_heads": 1, "value_heads": 17, "key_dim": 8, "value_dim": 8, "conv_width": 1},
    "widest": {"key_heads": 1, "value_heads": 1, "key_dim": 256, "value_dim": 32, "conv_width": 16},
}


def request(shape, dtype, **changes):
    fields = {"max_rows": 256, "mamba2": True} | SHAPES[shape] | changes
    return RecurrenceRequest(dtype=dtype, **fields)


# The interpreter is slow, so there one shape takes every call of the kit, and the others one.
REQUESTS = [request(shape, dtype) for shape in SHAPES for dtype in DTYPES if ON_GPU]
REQUESTS = REQUESTS or [request("small", "bfloat16", draft_rows=3), request("small", "float16")]
# With 16 heads the rows are aligned, as a real model's are.
NEMOTRON = request("nemotron", "bfloat16", value_heads=16)
WIDEST = request("widest", "float16", value_heads=16, conv_width=4)
DRAFTING = attrs.evolve(NEMOTRON, draft_rows=4)
IN_FLOAT16 = [(BACKEND, "small"), ("mamba2.volta", "nemotron")]
COMPILED = compiled_on(
    t4=[attrs.evolve(NEMOTRON, draft_rows=2)],  # token by token
    rtx4090=[WIDEST],  # by chunks in TF32, in the least shared memory
    h100=[DRAFTING],  # with dependent launches
)


@pytest.mark.parametrize("case", testing.cases(BACKEND, REQUESTS, compiled=COMPILED), ids=str)
def test_contract(case):
    case.run()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_mixed_batch_matches_the_reference(shape):
    layer = trial(BACKEND, request(shape, "bfloat16"))
    layer.check([layer.exercise.call("a mixed batch", [(2, 1), None, (0, 35), (9, 1), (130, 5)])])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sequences", [1, 150 if ON_GPU else 3])
def test_decode_with_the_tiles_for_few_and_for_many(dtype, sequences):
    layer = trial(BACKEND, request("nemotron", dtype))
    layer.check(layer.exercise.step(sequences))


@pytest.mark.parametrize("shape", SHAPES)
def test_drafts_and_their_commit_match_the_reference(shape):
    layer = trial(BACKEND, request(shape, "bfloat16", draft_rows=5))
    layer.check(layer.exercise.verify_step(32 if ON_GPU else 2, 3))


def test_drafts_of_a_head_that_takes_several_tiles():
    layer = trial(BACKEND, request("widest", HALF, value_dim=80, conv_width=4, draft_rows=8))
    layer.check(layer.exercise.verify_step(2, 8))


def test_drafts_equal_decoding():
    drafting = request("nemotron" if ON_GPU else "small", HALF, draft_rows=4)
    require_drafts_to_equal_decoding(BACKEND, drafting, seed=1, steps=100 if ON_GPU else 6)


@pytest.mark.parametrize(("backend", "shape"), IN_FLOAT16)
def test_a_state_beyond_the_range_of_float16_does_not_overflow(backend, shape):
    layer = trial(backend, request(shape, "float16"))
    call = layer.exercise.call("a large state", [(5, 1), (5, 70)])
    *_, dt, state, _ = arguments = call.make_arguments()
    state.memory.mul_(1e6)
    dt[-3:] = 6e4
    layer.check_call(call, arguments)


@pytest.mark.parametrize(("backend", "shape"), IN_FLOAT16)
def test_a_huge_step_does_not_round_away_the_small_ones_after_it(backend, shape):
    layer = trial(backend, request(shape, "float16"))
    call = layer.exercise.call("a huge step", [(0, 30)])
    *_, dt, _, _ = arguments = call.make_arguments()
    dt.fill_(-6)
    dt[0] = 6e4
    layer.check_call(call, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_long_prompts_of_a_whole_nemotron_layer(dtype):
    layer = trial(BACKEND, request("nemotron", dtype, key_heads=8, value_heads=64, max_rows=2048))
    layer.check([layer.exercise.call("long prompts", [(7, 1), None, (0, 1500), (900, 333)])])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_drafts_of_a_whole_nemotron_layer(dtype):
    layer = trial(BACKEND, request("nemotron", dtype, key_heads=8, value_heads=64, draft_rows=4))
    layer.check(layer.exercise.verify_step(32, 4))


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "draft_rows"), [(1, 0), (70, 0), (4, 4)])
@pytest.mark.parametrize(("backend", "dtype"), [(BACKEND, HALF), ("mamba2.volta", "float16")])
def test_a_slot_past_two_to_the_31_elements(backend, dtype, count, draft_rows):
    if not has_gpu_memory(gib=10):
        pytest.skip("needs 10 GiB of GPU memory")
    wide = request("nemotron", dtype, key_heads=8, value_heads=64, draft_rows=draft_rows)
    require_the_same_bits_in_slot(4096, backend, wide, count)


def test_no_kernel_spills_for_nemotron():
    frames = stack_bytes(BACKEND, DRAFTING, "h100")
    kernels = ["decode", "prepare", "chunk_scan", "convolve_drafts", "verify", "commit", "norm"]
    assert frames == {f"{name}_kernel": 0 for name in kernels}


def test_limits_name_what_is_too_narrow_or_too_wide():
    narrow = request("small", HALF, value_dim=7)
    assert list(limits(narrow, described_gpu())) == ["takes heads of at least 8 values, not 7"]
    wide = request("small", HALF, key_dim=512, conv_width=17, value_dim=16384)
    assert list(limits(wide, described_gpu())) == [
        "takes a state size up to 256, not 512",
        "takes convolutions up to 16 wide, not 17",
        "takes groups of up to 16384 values, not 32768",
    ]


def test_it_refuses_the_gated_delta_rule():
    reasons = limits(request("small", HALF, mamba2=False), described_gpu())
    assert list(reasons) == ["runs Mamba-2, not the gated delta rule"]
