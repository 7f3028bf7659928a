"""The kit, real kernels on every format, what is refused, and compute-sanitizer."""

import random
from pathlib import Path

import attrs
import pytest
import torch

import core
from core import ArchfitError, testing
from core.device import PROFILES
from core.discovery.plugins import find_offers
from core.formats.registry import BUILT_IN
from core.ops import Moe, MoeRequest, PlacementRequest
from core.testing.tensors import Rng, same_bits
from core.testing.trial import offer_for
from support import described_gpu
from support.architectures import compiled_on
from support.rig import WHERE, randn
from support.sanitizer import TOOLS, run_sanitized
from support.volta_compiler import compile_for_volta, skip_without_nvrtc_12

from .offload_rig import BACKEND, placement, reporter

REQUESTS = [
    PlacementRequest(dtype="float16", experts=8, top_k=2, max_rows=256),
    PlacementRequest(dtype="float32", experts=300, top_k=10, max_rows=600),
]
LARGEST = PlacementRequest(dtype="float16", experts=4096, top_k=1, max_rows=1)
COMPILED = compiled_on(t4=REQUESTS[:1], h100=REQUESTS[:1])


@pytest.mark.parametrize("case", testing.cases(BACKEND, REQUESTS, compiled=COMPILED), ids=str)
def test_the_kit(case):
    case.run()


def test_both_kernels_compile_for_volta(monkeypatch):
    """The kit cannot, with the NVRTC that torch brings."""
    skip_without_nvrtc_12()

    def cubin(source, target, defines):
        compiled[source.stem] = target
        return compile_for_volta(source, dict(defines)).cubin

    compiled, request = {}, REQUESTS[0]
    monkeypatch.setattr("core.cuda.kernel._cubin", cubin)
    pool = offer_for(BACKEND, request).build(request, None, PROFILES["v100"])(request.experts)
    pool.place(Moe(banks=(torch.zeros(request.experts, 4),), route=None, run=None))
    assert pool.slots.banks
    assert compiled == {"lookup": "sm_70", "fetch": "sm_70"}


@pytest.mark.gpu
@pytest.mark.parametrize("format", BUILT_IN, ids=lambda format: format.name)
@pytest.mark.parametrize("kernel", ["reference.torch", "moe_fused.grouped"])
def test_offloaded_layers_give_the_bits_of_resident_ones(kernel, format):
    try:
        find_offers(kernel)
    except ArchfitError:
        pytest.skip(f"needs {kernel}")
    shape = {"hidden": 256, "intermediate": 128, "experts": 12, "top_k": 3}
    weights = {"format": format.name, **attrs.asdict(format.variants[0])}
    request = MoeRequest(dtype="float16", max_rows=300, **shape, **weights)
    selection = core.select_backends(requests=[request], force={"moe": kernel}, verify="never")
    rng, choose = Rng(WHERE), random.Random(0).choice

    resident = [selection.build(request, rng.experts(request)) for _ in range(3)]
    pools = [placement(12)(n) for n in (12, 29)]
    placed = [[pool.place(layer) for pool in pools] for layer in resident]
    for _ in range(30):
        nth, rows = choose(range(3)), choose([0, 1, 1, 2, 16, 127, 128, 300])
        x, logits = randn(rows, 256, dtype=torch.float16), randn(rows, 12, dtype=torch.float16)
        expected = resident[nth](x, logits)
        assert expected.isfinite().all()
        assert all(same_bits(layer(x, logits), expected) for layer in placed[nth])
    assert all(pool.traffic().hits and pool.traffic().misses > 36 for pool in pools)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
def test_compute_sanitizer_finds_nothing(tool):
    run_sanitized(tool, Path(__file__).with_name("launch_offload_kernels.py"))


def described_pool(slots, request=REQUESTS[0]):
    return offer_for(BACKEND, request).build(request, None, described_gpu())(slots)


def test_the_most_experts_compile_and_more_are_refused():
    (backend,) = (offer.backend for offer in find_offers(BACKEND))
    assert not list(backend.limits(LARGEST, described_gpu()))
    pool = described_pool(4096, LARGEST)
    pool.place(reporter((torch.zeros(4096),)))
    assert pool.slots.banks[0].shape == (4096,)
    more = PlacementRequest(dtype="float16", experts=4097, top_k=1)
    assert list(backend.limits(more, described_gpu())) == [
        "places layers of at most 4096 experts, not 4097"
    ]


@pytest.mark.parametrize("slots", [7, 0, -1, 8.5, None])
def test_a_pool_holds_a_whole_layer(slots):
    with pytest.raises(ArchfitError, match=f"each of a layer's 8 experts, and has {slots}"):
        described_pool(slots)


@pytest.mark.parametrize(
    ("banks", "message"),
    [
        ([torch.zeros(8, 3, 2)], r"are \[float32\[2, 3\]\] and this .* \[float32\[3, 2\]\]"),
        ([torch.zeros(8, 2, 3).int()], r"this layer's are \[int32\[2, 3\]\]"),
        ([torch.zeros(8, 2, 3)] * 2, "must have like banks"),
        ([torch.zeros(7, 2, 3)], r"banks of 8 experts, not \[\[7, 2, 3\]\]"),
        ([torch.zeros(())], r"banks of 8 experts, not \[\[\]\]"),
        ([], "has it been placed already"),
    ],
)
def test_a_pool_takes_only_like_banks(banks, message):
    pool = described_pool(8)
    pool.place(reporter((torch.zeros(8, 2, 3),)))
    with pytest.raises(ArchfitError, match=message):
        pool.place(reporter(tuple(banks)))
