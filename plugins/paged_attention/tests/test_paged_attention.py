import pytest
import torch

pytest.importorskip("triton")

from archfit_paged_attention.attention import PagedAttention
from archfit_paged_attention.tiles import limits
from core.ops import PADDING, AttentionRequest, Batch, KVCache, Norm, Span
from support import relative_error, same_bits
from support.compiling import CARDS, shared_memory_by_kernel
from support.inputs import attention_inputs, attention_weights
from support.rig import DEVICE, DTYPES, HALF, TOLERANCE, WHERE, reference, widen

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


def scatter(request, shares):
    """Spans on shuffled pages, and a cache that is NaN wherever no token has been."""
    size = request.page_size
    needs = [-(-sum(share or ()) // size) for share in shares]
    order = torch.randperm(sum(needs) + 2).tolist()
    cache = KVCache.allocate(request, len(order), WHERE)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    spans = []
    for slot, (share, need) in enumerate(zip(shares, needs, strict=True)):
        if share is None:
            spans.append(PADDING)
            continue
        start, count = share
        pages = [order.pop() for _ in range(need)]
        spans.append(Span(start=start, count=count, slot=slot, pages=pages))
        past = torch.arange(start)
        for pool in (cache.keys, cache.values):
            place = (torch.tensor(pages)[past // size], slice(None), past % size)
            pool[place] = torch.randn_like(pool[place])
    return Batch.pack(spans, WHERE), cache


def check(request, shares):
    batch, cache = scatter(request, shares)
    weights, wide = attention_weights(request), widen(cache)
    inputs = attention_inputs(request, len(batch.positions))
    found = PagedAttention(request, weights, DEVICE)(*inputs, cache, batch)
    expected = reference(widen(request), widen(weights))(*map(widen, inputs), wide, batch)

    tolerance = TOLERANCE[request.dtype]
    for _, rows in batch.real_spans():
        assert relative_error(found[rows], expected[rows]) < tolerance
    assert not found[batch.positions < 0].any()
    assert same_bits(cache.values.float().nan_to_num(), wide.values.nan_to_num())
    assert torch.equal(cache.keys.isnan(), wide.keys.isnan())
    assert relative_error(cache.keys.nan_to_num(), wide.keys.nan_to_num()) < tolerance


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_mixed_batch_matches_the_reference(dtype, shape):
    check(AttentionRequest(dtype=dtype, **SHAPES[shape]), MIXED)


@pytest.mark.parametrize("start", [0, 1, 31, 32, 63, 64, 127, 128, 700])
def test_a_lone_decode_is_split_at_any_length(start):
    check(AttentionRequest(dtype=HALF, **SHAPES["qwen3.5"]), [(start, 1)])


def test_the_largest_group_of_the_widest_heads():
    check(AttentionRequest(dtype=HALF, **LARGEST), [(90, 1), (0, 2)])


@pytest.mark.gpu
def test_long_contexts_and_many_sequences():
    request = AttentionRequest(dtype=HALF, **SHAPES["qwen3.5"] | {"heads": 16, "kv_heads": 4})
    check(request, [(100_000, 1), (30_000, 600)])
    check(request, [(7 * i, 1) for i in range(200)])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 40])
def test_pages_past_two_to_the_31_elements(count):
    request = AttentionRequest(dtype=HALF, **SHAPES["llama"])
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    far = 2**31 // (2 * 16 * 128)
    cache = KVCache.allocate(request, far + 3, WHERE)
    attend = PagedAttention(request, attention_weights(request), DEVICE)
    inputs = attention_inputs(request, count)
    low, high = (
        attend(*inputs, cache, Batch.pack([Span(start=0, count=count, slot=0, pages=pages)], WHERE))
        for pages in (range(3), range(far, far + 3))
    )
    assert torch.equal(low, high)
    assert torch.equal(cache.keys[0, :, 0], cache.keys[far, :, 0])


def test_limits_name_what_is_too_large():
    request = AttentionRequest(dtype=HALF, heads=65, kv_heads=1, head_dim=512)
    assert list(limits(request, DEVICE)) == [
        "takes heads up to 256 wide, not 512",
        "takes up to 64 query heads per KV head, not 65",
    ]


def launch_everything(device):
    for shape in (SHAPES["qwen3.5"], SHAPES["llama"], LARGEST):
        request = AttentionRequest(dtype=torch.bfloat16, **shape)
        batch, cache = scatter(request, [(3, 1), (0, 2)])
        attend = PagedAttention(request, attention_weights(request), device)
        attend(*attention_inputs(request, 3), cache, batch)


@pytest.mark.parametrize("capability", CARDS, ids=str)
def test_kernels_compile_and_fit_shared_memory(capability):
    needs = shared_memory_by_kernel(__file__, capability)
    assert len(needs) == 4
    assert max(needs.values()) <= CARDS[capability], needs
