import attrs
import pytest
import torch

pytest.importorskip("triton")

from archfit_paged_attention.tiles import limits
from core import testing
from core.ops import AttentionRequest, AttentionWeights, Batch, KVCache, Norm, Span
from core.testing.exercises import Call
from core.testing.rig import Rig
from core.testing.trial import offer_for
from support import described_gpu
from support.architectures import compiled_on
from support.rig import DTYPES, HALF, ON_GPU, WHERE, has_gpu_memory, trial

FLASH = "paged_attention.flash"
FUSED = {"qk_norm": Norm(1e-6, 1.0), "gated": True}
SHAPES = {
    "qwen3.5": {"heads": 4, "kv_heads": 1, "head_dim": 256, "rotary_dim": 64, **FUSED},
    "llama": {"heads": 4, "kv_heads": 2, "head_dim": 128, "rotary_dim": 128},
    "smol": {"heads": 3, "kv_heads": 1, "head_dim": 64, "rotary_dim": 64, "scale": 0.3},
    "plain": {"heads": 2, "kv_heads": 2, "head_dim": 32, "page_size": 8},
    "odd": {"heads": 2, "kv_heads": 1, "head_dim": 80, "rotary_dim": 20, "page_size": 5, **FUSED},
}
LARGEST = {"heads": 64, "kv_heads": 1, "head_dim": 256, "rotary_dim": 256, **FUSED}
# As (start, count), with None for padding.
MIXED = [(0, 1), None, (16, 1), (299, 1), (0, 70), (5, 0), (63, 1), (100, 133)]

# The interpreter is slow, so there one shape takes every call of the kit, and the others one.
REQUESTS = [
    AttentionRequest(dtype=dtype, **shape)
    for shape in (SHAPES.values() if ON_GPU else [SHAPES["odd"]])
    for dtype in DTYPES
]
# The kit would add a request for each feature and another with large pages. This one is all.
FEATURES = {"window": 19, "kv_fp8": True, "hadamard": True, "rotary_scale": 1.25}
FEATURES |= {"sinks": True, "v_norm": Norm(1e-6), "query_growth": 0.3, "query_period": 50}
REQUESTS += [attrs.evolve(REQUESTS[-1], **FEATURES, page_size=48)] * (not ON_GPU)
QWEN, WINDOWED, WIDEST = [
    AttentionRequest(dtype="bfloat16", max_rows=40, **shape)
    for shape in (SHAPES["qwen3.5"], SHAPES["llama"] | FEATURES, LARGEST)
]
COMPILED = compiled_on(
    t4=[WINDOWED, WIDEST],  # products in FMA, by four warps and by eight
    rtx4090=[WIDEST],  # the tiles for little shared memory
    h100=[QWEN, WINDOWED],  # those for much, those for narrow heads, and dependent launches
)


@pytest.mark.parametrize("case", testing.cases(FLASH, REQUESTS, compiled=COMPILED), ids=str)
def test_contract(case):
    case.run()


def check(request, shares):
    flash = trial(FLASH, request)
    flash.check([Call(f"{len(shares)} sequences", lambda: flash.exercise.arguments(shares))])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_mixed_batch_matches_the_reference(shape):
    check(AttentionRequest(dtype="bfloat16", **SHAPES[shape]), MIXED)


@pytest.mark.parametrize("dtype", dict.fromkeys([*DTYPES, HALF]), ids=str)
def test_an_fp8_cache_in_a_mixed_batch(dtype):
    check(AttentionRequest(dtype=dtype, **SHAPES["llama"]).with_fp8_kv(), MIXED)


def test_every_float16_is_cached_as_its_nearest_e4m3_value_or_the_largest():
    request = AttentionRequest(dtype="float16", heads=1, kv_heads=1, head_dim=256, kv_fp8=True)
    every = torch.arange(-(2**15), 2**15, device=WHERE).short().view(torch.float16)
    x = every.nan_to_num(0, torch.inf, -torch.inf).view(256, 1, 256)
    cache = KVCache.allocate(request, 16, WHERE)
    offer = offer_for(FLASH, request)
    op = offer.build(request, AttentionWeights(), Rig.at_hand(offer, request).device)
    batch = Batch.pack([Span(start=0, count=256, slot=0, pages=range(16))], WHERE)
    assert op(torch.ones_like(x), x, x, None, cache, batch).isfinite().all()
    expected = x.float().clamp(-448, 448).to(torch.float8_e4m3fn).float().flatten()
    assert torch.equal(cache.keys.float().flatten(), expected)
    assert torch.equal(cache.values.float().flatten(), expected)


@pytest.mark.parametrize("start", [0, 1, 31, 32, 63, 64, 127, 128, 700])
def test_a_lone_decode_is_split_at_any_length(start):
    check(AttentionRequest(dtype=HALF, **SHAPES["qwen3.5"]), [(start, 1)])


def test_the_largest_group_in_one_tile():
    check(AttentionRequest(dtype=HALF, **LARGEST), [(90, 1), (0, 2)])


@pytest.mark.gpu
def test_long_contexts_and_many_sequences():
    request = AttentionRequest(dtype=HALF, **SHAPES["qwen3.5"] | {"heads": 16, "kv_heads": 4})
    check(request, [(100_000, 1), (30_000, 600)])
    check(request, [(7 * i, 1) for i in range(200)])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 40])
def test_pages_past_two_to_the_31_elements(count):
    if not has_gpu_memory(gib=10):
        pytest.skip("needs 10 GiB of GPU memory")
    request = AttentionRequest(dtype=HALF, **SHAPES["llama"])
    far = 2**31 // (2 * 16 * 128)
    cache = KVCache.allocate(request, far + 3, WHERE)
    flash = trial(FLASH, request)
    inputs = flash.exercise.arguments([(0, count)])[:4]
    spans = (Span(start=0, count=count, slot=0, pages=range(at, at + 3)) for at in (0, far))
    low, high = (flash.op(*inputs, cache, Batch.pack([span], WHERE)) for span in spans)
    assert torch.equal(low, high)
    assert torch.equal(cache.keys[0, :, 0], cache.keys[far, :, 0])


def test_limits_name_what_is_too_large():
    request = AttentionRequest(dtype=HALF, heads=65, kv_heads=1, head_dim=520)
    assert list(limits(request, described_gpu())) == [
        "takes heads up to 512 wide, not 520",
        "takes up to 64 query heads per KV head, not 65",
    ]
