"""G3 and G6 are faults seen in other engines. The kit's cases cover G1, G2, G4 and G5."""

import itertools

import pytest

pytest.importorskip("triton")

from archfit_gdn.tiles import CHUNK, limits
from core import testing
from core.ops import RecurrenceRequest
from support import described_gpu
from support.architectures import compiled_on
from support.recurrences import require_the_same_bits_in_slot
from support.rig import DTYPES, HALF, ON_GPU, has_gpu_memory, trial

SHAPES = {
    "small": {"key_heads": 1, "value_heads": 2, "key_dim": 32, "value_dim": 16},
    "qwen3.5": {"key_heads": 1, "value_heads": 2, "key_dim": 128, "value_dim": 128},
    "three-to-one": {"key_heads": 2, "value_heads": 6, "key_dim": 32, "value_dim": 64},
    "odd": {"key_heads": 3, "value_heads": 3, "key_dim": 24, "value_dim": 40, "conv_width": 3},
    "narrow": {"key_heads": 1, "value_heads": 9, "key_dim": 8, "value_dim": 4, "conv_width": 1},
    "widest": {"key_heads": 1, "value_heads": 1, "key_dim": 256, "value_dim": 256},
}


def request(shape, dtype, **changes):
    return RecurrenceRequest(dtype=dtype, max_rows=256, **SHAPES[shape] | changes)


# The interpreter is slow, so there one shape takes every call of the kit, and the others one.
REQUESTS = [request(shape, dtype) for shape in SHAPES for dtype in DTYPES if ON_GPU]
REQUESTS = REQUESTS or [request("small", dtype) for dtype in ("bfloat16", "float16")]
# With 8 heads the rows are aligned, as a real model's are.
QWEN, WIDEST = (request(shape, "bfloat16", value_heads=8) for shape in ("qwen3.5", "widest"))
COMPILED = compiled_on(
    t4=[QWEN],  # token by token
    rtx4090=[WIDEST],  # by chunks, in the least shared memory
    h100=[QWEN],  # with two stages and a dependent launch
)


@pytest.mark.parametrize("case", testing.cases("gdn.packed", REQUESTS, compiled=COMPILED), ids=str)
def test_contract(case):
    case.run()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_mixed_batch_matches_the_reference(shape):
    packed = trial("gdn.packed", request(shape, "bfloat16"))
    shares = [(0, 1), None, (2, 1), (77, 1), (0, 70), (9, 1), (130, 17)]
    packed.check([packed.exercise.call("a mixed batch", shares)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sequences", [1, 150 if ON_GPU else 5])
def test_decode_with_the_tiles_for_few_and_for_many(dtype, sequences):
    packed = trial("gdn.packed", request("qwen3.5", dtype))
    packed.check(packed.exercise.step(sequences))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("backend", "shape"), [("gdn.packed", "small"), ("gdn.hopper", "qwen3.5")])
def test_repeated_keys_do_not_upset_the_triangular_solve(backend, shape, dtype):
    layer = trial(backend, request(shape, dtype))
    call = layer.exercise.call("repeated keys", [(0, 128)])
    qkv, _, b, a, *_ = arguments = call.make_arguments()
    width = 2 * SHAPES[shape]["key_dim"]
    qkv[:, :width] = qkv[0, :width].clone()  # one q and one k throughout
    b.fill_(4)  # beta near 1
    a.fill_(-8)  # hardly any decay
    # Each token now undoes the one before it, while all of a chunk's roundings stay.
    layer.check_call(call, arguments, roundings=CHUNK)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 70])
@pytest.mark.parametrize("backend", ["gdn.packed", "gdn.hopper"])
def test_g3_a_slot_past_two_to_the_31_elements(backend, count):
    if not has_gpu_memory(gib=10):
        pytest.skip("needs 10 GiB of GPU memory")
    wide = request("qwen3.5", HALF, key_heads=16, value_heads=32)
    require_the_same_bits_in_slot(4096, backend, wide, count)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype", "blocks"),
    [*itertools.product(["gdn.packed"], DTYPES, [1023, 1024, 1100]), ("gdn.hopper", HALF, 1100)],
    ids=str,
)
def test_g6_large_grids(backend, dtype, blocks):
    shape = SHAPES["qwen3.5"] | {"value_heads": 1}
    layer = trial(backend, RecurrenceRequest(dtype=dtype, max_rows=2 * blocks, **shape))
    layer.check(layer.exercise.call("a large grid", [(4, count)] * blocks) for count in (1, 2))


def test_limits_name_what_is_too_wide():
    assert list(limits(request("small", HALF, key_dim=512, conv_width=17), described_gpu())) == [
        "takes heads up to 256 wide, not 512",
        "takes convolutions up to 16 wide, not 17",
    ]
