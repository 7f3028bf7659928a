"""paged_attention.hopper."""

import attrs
import pytest

pytest.importorskip("triton")

from archfit_paged_attention.hopper.config import prefill_splits
from core.device import PROFILES
from core.ops import AttentionRequest, Batch, KVCache, Norm, Span
from core.testing.tensors import same_bits
from support.hopper import batch_of, check_consecutive_decodes, kit_cases, unaligned, verdicts
from support.rig import WHERE, has_gpu_memory, trial

HOPPER, FLASH = "paged_attention.hopper", "paged_attention.flash"
FUSED = {"qk_norm": Norm(1e-6, 1.0), "gated": True}
SHAPES = {
    "qwen3.5": {"heads": 4, "kv_heads": 1, "head_dim": 256, "rotary_dim": 64, **FUSED},
    "llama": {"heads": 4, "kv_heads": 2, "head_dim": 128, "rotary_dim": 128},
    "smol": {"heads": 3, "kv_heads": 1, "head_dim": 64, "rotary_dim": 64, "scale": 0.3},
    "plain": {"heads": 3, "kv_heads": 3, "head_dim": 64},
    "eight": {"heads": 16, "kv_heads": 2, "head_dim": 256, "rotary_dim": 2, "gated": True},
    "nine": {"heads": 18, "kv_heads": 2, "head_dim": 128, "rotary_dim": 38, **FUSED},
    "twenty": {"heads": 20, "kv_heads": 1, "head_dim": 256, "rotary_dim": 250, **FUSED},
}
each_width = pytest.mark.parametrize("shape", ["qwen3.5", "llama", "smol"])
FP8 = {"kv_fp8": True, "hadamard": True}
each_cache = pytest.mark.parametrize("cache", [{}, FP8], ids=["16-bit", "fp8"])


def request(shape, dtype="float16", **changes):
    return AttentionRequest(dtype=dtype, **SHAPES[shape] | changes)


REQUESTS = [request("qwen3.5", "bfloat16"), request("llama")]
COMPILED = [
    request("smol", "bfloat16", max_rows=2, max_context=32, **FP8),
    request("smol", "float16", max_rows=2, max_context=32, window=19),
]


@pytest.mark.parametrize("case", kit_cases(HOPPER, REQUESTS, compiled=COMPILED))
def test_contract(case):
    case.run()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"head_dim": 96}, "takes heads 64, 128, 256 or 512 wide, not 96"),
        ({"page_size": 32}, "takes pages of 16 tokens, not 32"),
        ({"scale": -1.0}, "takes a positive scale, not -1.0"),
    ],
)
def test_past_a_limit_the_triton_kernels_serve(changes, reason):
    winner, reasons = verdicts(request("smol", **changes))
    assert (winner, reasons[HOPPER]) == (FLASH, [reason])


def test_it_serves_hopper_alone():
    winners = [verdicts(request("twenty"), device)[0] for device in ("a100", "h100", "b200")]
    assert winners == [FLASH, HOPPER, FLASH]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@each_cache
def test_few_and_many_decodes_of_every_shape(shape, cache):
    """A small batch has many splits. A large one has one each, so a warp takes many pages."""
    hopper = trial(HOPPER, request(shape, **cache))
    few = batch_of(hopper, [(0, 1), None, (1, 1), (16, 1), (2500, 1)])
    many = batch_of(hopper, [(n * n // 16, 1) for n in range(130)])
    hopper.check([few, unaligned(few), many])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@each_cache
def test_prompts_of_every_shape(shape, cache):
    """The short prompts at the end of long contexts are split, and one has empty splits."""
    hopper = trial(HOPPER, request(shape, "bfloat16", max_context=16_384, **cache))
    whole = batch_of(hopper, [(7, 1), None, (0, 2900), (5, 0), (1000, 1300), (0, 2)])
    split = batch_of(hopper, [(40, 1), (9000, 21), (0, 3)])
    hopper.check([whole, split, unaligned(whole), unaligned(split)])


@pytest.mark.gpu
@each_width
@pytest.mark.parametrize("window", [None, 1, 100, 1500])
def test_prompts_around_the_edges_of_tiles(shape, window):
    hopper = trial(HOPPER, request(shape, window=window, rotary_scale=1.25))
    edges = [edge + more for edge in (32, 64, 80, 128, 160, 256) for more in (-1, 0, 1)]
    hopper.check(batch_of(hopper, [(0, n), (n, 2), (n, n)]) for n in edges)
    hopper.check(batch_of(hopper, [(2560 + more, 33)]) for more in (-33, -32, -1, 0, 1))


def test_a_prefill_is_split_only_where_it_would_leave_the_card_idle():
    qwen = request("qwen3.5", heads=16, kv_heads=4, max_context=65_536)

    def splits(start, count, **changes):
        batch = Batch.pack([Span(start=start, count=count, slot=0)], "cpu")
        return prefill_splits(attrs.evolve(qwen, **changes), PROFILES["h200"], batch)

    assert [splits(32_768, count) for count in (20, 100, 2048)] == [33, 8, 1]
    assert splits(0, 100) == splits(32_768, 20, window=600) == 1


@pytest.mark.gpu
@each_width
def test_a_lone_decode_around_the_edges_of_pages_and_splits(shape):
    """Splits have their minimum size until every thread block has one, and then they grow."""
    hopper = trial(HOPPER, request(shape, "bfloat16", max_context=16_384))
    pages = (1, 2, 3, 4, 6, 8, 48, 64, 96, 128, 264, 528, 792)
    hopper.check(batch_of(hopper, [(16 * n + more, 1)]) for n in pages for more in (-1, 0, 1))


@pytest.mark.gpu
def test_the_rotation_at_the_end_of_a_very_long_context():
    hopper = trial(HOPPER, request("smol", max_context=2**20))
    hopper.check([batch_of(hopper, [(2**20 - 1, 1)])])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 40])
def test_pages_past_two_to_the_31_elements(count):
    if not has_gpu_memory(gib=10):
        pytest.skip("needs 10 GiB of GPU memory")
    hopper = trial(HOPPER, request("llama"))
    *inputs, near, batch = hopper.exercise.arguments([(100, count)])
    first, (span,) = 2**31 // near.keys[0].numel(), batch.spans
    far = KVCache.allocate(request("llama"), first + len(near.keys), WHERE)
    far.keys[first:], far.values[first:] = near.keys, near.values
    moved = Batch.pack([attrs.evolve(span, pages=[first + page for page in span.pages])], WHERE)
    assert same_bits(hopper.op(*inputs, far, moved), hopper.op(*inputs, near, batch))
    assert same_bits((far.keys[first:], far.values[first:]), near)


@pytest.mark.gpu
@each_width
@pytest.mark.parametrize("starts", [[0], [1010], range(0, 340, 5)], ids=["new", "long", "many"])
def test_consecutive_decodes_in_one_graph(shape, starts):
    """`split_kv` fetches pages early, but must wait for the previous step to write the last."""
    check_consecutive_decodes(trial(HOPPER, request(shape)), starts, steps=20)
