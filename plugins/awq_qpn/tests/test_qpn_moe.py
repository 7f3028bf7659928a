import attrs
import pytest
import torch

from core.cuda.qpn import moe
from core.formats import tensors_of
from core.ops import Int4Weight, MoeWeights
from core.ops.moe import reference_moe
from core.testing.tensors import same_bits
from support import relative_error
from support.qpn import routed, weights_of
from support.rig import WHERE, has_gpu_memory, here, randn

from . import qpn_oracle as oracle
from .qpn_rig import VARIANTS, Layer, captured, mixture

pytestmark = pytest.mark.gpu

QWEN = mixture(2560, 640, 32, experts=512, top_k=10)
RANKS = 4
SHAPES = {
    "a rank": mixture(2560, 160, 32, experts=64, top_k=10),
    "w2 in parts": mixture(384, 1408, 128, experts=8, top_k=2, zero_points=False),
    "routes in turns": mixture(192, 64, 64, experts=100, top_k=23),
    "ragged rows": mixture(70, 38, None, experts=20, top_k=3),
}
each_shape = pytest.mark.parametrize("request_", SHAPES.values(), ids=SHAPES)


def partition(weights, rank):
    """A tensor-parallel rank's gates and ups, and the inputs of W2 that they feed."""

    def share(weight, cut):
        return Int4Weight(**{name: cut(t).contiguous() for name, t in tensors_of(weight).items()})

    return MoeWeights(
        gate_up=share(weights.gate_up, lambda t: torch.cat(t.chunk(2 * RANKS, 1)[rank::RANKS], 1)),
        down=share(weights.down, lambda t: t.chunk(RANKS, 2)[rank]),
    )


@each_shape
@pytest.mark.parametrize("tokens", [1, 2, 3, 5, 8, 9, 16, 33])
def test_readers_and_layouts_agree_bit_for_bit_eagerly_and_replayed(request_, tokens):
    """With 4 shapes, 8 batch sizes and 8 random inputs, that is 256 cases."""
    weights = weights_of(request_)
    layers = [Layer(request_, weights, variant) for variant in VARIANTS]
    replays = [captured(layer, *routed(request_, tokens)) for layer in layers]
    for _ in range(8):
        arguments = routed(request_, tokens)
        first, *others = (run(*arguments) for run in (*layers, *replays))
        assert all(same_bits(first, other) for other in others)
    oracle.require_stages(weights, *arguments, *first)


def test_every_tensor_parallel_partition():
    if not has_gpu_memory(4):
        pytest.skip("needs 4 GiB")
    whole, request = weights_of(QWEN), attrs.evolve(QWEN, intermediate=QWEN.intermediate // RANKS)
    calls = [routed(request, tokens) for tokens in (1, 8, 26)]  # the last one's routes are sorted
    sums = [0] * len(calls)
    for rank in range(RANKS):
        weights = partition(whole, rank)
        layers = [Layer(request, weights, variant) for variant in VARIANTS]
        for index, arguments in enumerate(calls):
            first, *others = (layer(*arguments) for layer in layers)
            assert all(same_bits(first, other) for other in others)
            oracle.require_stages(weights, *arguments, *first)
            sums[index] += first[0].float()
        require_exact_intermediate(layers[-1], weights)
    unsplit = Layer(QWEN, whole)
    for arguments, total in zip(calls, sums, strict=True):
        assert relative_error(total, unsplit(*arguments)[0]) < 2e-3


def require_exact_intermediate(layer, weights):
    """One-hot tokens leave nothing to the order of a sum, and only a last bit to `exp`."""
    experts, places = layer.request.experts, [0, 31, 32, layer.request.hidden - 1]
    chosen = [0, 1, experts // 2 + 1, experts - 1]
    x = 64 * torch.eye(layer.request.hidden, dtype=torch.float16, device=WHERE)[places]
    ids = torch.full((len(x), layer.request.top_k), -1, dtype=torch.int32, device=WHERE)
    ids[:, : len(chosen)] = torch.tensor(chosen)
    _, intermediate = layer(x, ids, torch.ones_like(ids, dtype=torch.float32))

    columns = 64 * oracle.decoded(oracle.select(weights.gate_up, chosen))[..., places]
    gate, up = columns.permute(2, 0, 1).chunk(2, -1)
    silu = gate.double() * gate.double().sigmoid()
    low, high = ((silu * (1 + slack)).half() * up for slack in (-(2**-21), 2**-21))
    found, strays = intermediate.tensor_split([len(chosen)], dim=1)
    assert ((found == low) | (found == high)).all()
    assert not strays.any()


@each_shape
@pytest.mark.parametrize("tokens", [1, 12])
def test_routes_are_rounded_and_then_summed_in_order_in_float32(request_, tokens):
    layer, (x, ids, shares) = Layer(request_, weights_of(request_)), routed(request_, tokens)
    total = torch.zeros(x.shape, device=WHERE)
    for rank, alone in enumerate(torch.eye(request_.top_k, device=WHERE)):
        output, _ = layer(x, ids, alone.repeat(tokens, 1))
        total = (shares[:, rank, None].double() * output + total).float()
    assert torch.equal(layer(x, ids, shares)[0], total.half())


@each_shape
def test_a_token_has_the_same_bits_alone_in_any_batch_and_in_any_banks(request_):
    layer, (x, ids, shares) = Layer(request_, weights_of(request_)), routed(request_, 21)
    together = layer(x, ids, shares)
    alone = [layer(*token) for token in zip(x.split(1), ids.split(1), shares.split(1), strict=True)]
    assert same_bits(together, tuple(map(torch.cat, zip(*alone, strict=True))))

    slots = torch.randperm(3 * request_.experts, device=WHERE)
    layer.banks = tuple(bank[slots % request_.experts] for bank in layer.banks)
    is_known = (ids >= 0) & (ids < request_.experts)
    moved = torch.where(is_known, slots.argsort()[ids.where(is_known, 0).long()], -1).int()
    assert same_bits(together, layer(x, moved, shares))


@pytest.mark.parametrize("tokens", [1, 12])
def test_a_stray_adds_nothing_whatever_its_share_and_a_duplicate_counts(tokens):
    request = SHAPES["ragged rows"]
    layer, x = Layer(request, weights_of(request)), randn(tokens, 70, dtype=torch.float16)

    def run(ids, shares):
        ids, shares = (torch.tensor([row] * tokens, device=WHERE) for row in (ids, shares))
        return layer(x, ids.int(), shares.float())

    once, _ = run([7, -1, 20], [1, torch.nan, torch.inf])
    assert once.isfinite().all()
    assert once.any()
    assert torch.equal(run([7, 3, 7], [1, 0, 1])[0], 2 * once)
    assert not any(tensor.any() for tensor in run([-1, 20, -(2**31)], [1, 1, 1]))


def test_subnormal_stages():
    request = SHAPES["routes in turns"]
    weights, (x, ids, shares) = weights_of(request), routed(request, 4)
    out, intermediate = Layer(request, weights)(x := x / 1024, ids, shares)
    assert 0 < intermediate.abs().max() < 2**-14
    oracle.require_stages(weights, x, ids, shares, out, intermediate)


def test_an_expert_beyond_4_gib():
    if not has_gpu_memory(8):
        pytest.skip("needs 8 GiB")
    request, slots = mixture(2560, 160, None, experts=2, top_k=2), 10_600
    layer, (x, _, shares) = Layer(request, weights_of(request)), routed(request, 2)
    ids = torch.tensor([[0, 1], [1, 0]], dtype=torch.int32, device=WHERE)
    expected, short = layer(x, ids, shares), layer.banks
    layer.banks = tuple(bank.new_empty((slots, *bank.shape[1:])) for bank in short)
    assert layer.banks[0][:-2].nbytes > 2**32
    for long, bank in zip(layer.banks, short, strict=True):
        long[-2:] = bank
    assert same_bits(expected, layer(x, ids + (slots - 2), shares))


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (5, 5), (512, 10), (70, 40), (8192, 3)])
def test_routing_matches_the_reference_with_ties_and_extremes(experts, top_k, renormalize):
    request = mixture(32, 32, 32, experts=experts, top_k=top_k, renormalize=renormalize)
    weights = weights_of(request)
    route = moe.build(request, weights, here(), *VARIANTS[0]).route
    logits = (randn(9, experts + 3, dtype=torch.float16, scale=8).round() / 4)[:, 1:-2]
    logits[0] *= 0  # zeros of both signs
    logits[1, 1:] = -torch.inf
    logits[2] = 60_000
    ids, shares = reference_moe(request, weights).route(logits)
    for found_ids, found_shares in (route(logits), route(logits.T.contiguous().T)):
        assert torch.equal(found_ids, ids)
        torch.testing.assert_close(found_shares, shares, rtol=1e-5, atol=0)

    logits[:, 0] = torch.nan
    ids, shares = route(logits)
    assert ((ids >= 0) & (ids < experts)).all()
    assert shares.isnan().all()


def test_no_tokens():
    request = SHAPES["ragged rows"]
    built = moe.build(request, weights_of(request), here(), *VARIANTS[0])
    assert built(*(randn(0, width, dtype=torch.float16) for width in (70, 20))).shape == (0, 70)
