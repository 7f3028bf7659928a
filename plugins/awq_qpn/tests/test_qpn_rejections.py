"""Wrong arguments are refused before any launch, so without a GPU a described one will do."""

import attrs
import pytest
import torch

from archfit_awq_qpn.qpn.experts import Experts
from core import ArchfitError, cuda
from core.cuda import kernel
from core.cuda.qpn import moe
from core.cuda.qpn.gemm import QpnGemm
from core.device import PROFILES
from support.qpn import routed, weights_of
from support.rig import ON_GPU, WHERE, here, randn

from .qpn_rig import dense, mixture

REQUEST = mixture(64, 32, 32, experts=4, top_k=2)
BANKS = ["W13's codes", "W13's metadata", "W2's codes", "W2's metadata"]
NAMES = ["out", "intermediate", *BANKS, "x", "ids", "shares"]
ELSEWHERE = "cpu" if ON_GPU else "meta"


@pytest.fixture
def launches(monkeypatch):
    seen = []
    monkeypatch.setattr(kernel, "_cubin", lambda *_: b"")
    monkeypatch.setattr(cuda.Kernel, "launch", lambda self, *_, **__: seen.append(self))
    return seen


@pytest.fixture
def device(launches):
    return here() if ON_GPU else PROFILES["v100"]


class Call:
    """A valid one, of which a test spoils an argument."""

    def __init__(self, device, launches, metadata_bytes):
        self._operator, self._launches = Experts(REQUEST, device, metadata_bytes), launches
        x, ids, shares = routed(REQUEST, 3)
        written = (torch.empty_like(x), x.new_empty((3, 2, 32)))
        banks = self._operator.pack(weights_of(REQUEST))
        self.tensors = dict(zip(NAMES, (*written, *banks, x, ids, shares), strict=True))
        self.run({})

    def run(self, changes):
        out, intermediate, *banks, x, ids, shares = (self.tensors | changes).values()
        self._operator(out, intermediate, tuple(banks), x, ids, shares)

    def require_refusal(self, changes, message):
        self._launches.clear()
        with pytest.raises(ArchfitError, match=message):
            self.run(changes)
        assert not self._launches


@pytest.fixture(params=[4, 3])
def call(request, device, launches):
    return Call(device, launches, request.param)


def placed(tensor, memory, offset):
    """Of the same form, that many bytes into other memory."""
    data = memory.view(-1).view(torch.uint8)
    return data[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)


SPOILERS = {
    "device": lambda t: t.to(ELSEWHERE),
    "dtype": lambda t: t.to(torch.bfloat16 if t.is_floating_point() else torch.int64),
    "shape": lambda t: torch.cat([t, t], dim=1),
    "strides": lambda t: torch.stack([t, t], dim=-1)[..., 0],
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_each_tensor_with_a_wrong(call, cause):
    for name, tensor in call.tensors.items():
        call.require_refusal({name: SPOILERS[cause](tensor)}, f"^{name} must .*the {cause}")


def test_lengths_that_disagree(call):
    for name in ("out", "intermediate", "ids", "shares", *BANKS[1:]):
        call.require_refusal({name: call.tensors[name][1:]}, f"^{name} must have the shape")
    call.require_refusal({"x": call.tensors["x"][0, 0]}, "^x must have the shape")


def test_alignment(call):
    """torch itself aligns ids and shares to their four bytes."""
    for name in ("out", "intermediate", "x", *BANKS):
        tensor = call.tensors[name]
        shifted = placed(tensor, torch.cat([tensor, tensor]), tensor.element_size())
        call.require_refusal({name: shifted}, f"^{name} needs an alignment")


def test_mixed_layouts(device, launches):
    calls = [Call(device, launches, size) for size in (4, 3)]
    for ours, theirs in (calls, calls[::-1]):
        for name in BANKS[1::2]:
            ours.require_refusal({name: theirs.tensors[name]}, "mixed layouts")
        both = {name: theirs.tensors[name] for name in BANKS}
        ours.require_refusal(both, "W13's metadata must have the shape")


@pytest.mark.parametrize("written", NAMES[:2])
def test_an_output_may_touch_another_tensor_but_not_overlap_it(call, written):
    memory, output = torch.empty(2**15, dtype=torch.uint8, device=WHERE), call.tensors[written]
    for name in set(NAMES) - {written}:
        first = {written: placed(output, memory, 0)}
        call.run(first | {name: placed(call.tensors[name], memory, output.nbytes)})
        for offset in (0, output.nbytes - 16):
            aliased = first | {name: placed(call.tensors[name], memory, offset)}
            call.require_refusal(aliased, "must not alias")


def test_what_the_operator_is_not_made_for(device):
    with pytest.raises(ArchfitError, match="none of the layouts and readers"):
        Experts(REQUEST, device, metadata_bytes=5)
    with pytest.raises(ArchfitError, match="groups of a multiple of 32"):
        Experts(mixture(64, 32, 16, experts=4, top_k=2), device)
    for changes in (
        {"dtype": torch.bfloat16},
        {"dtype": torch.float32},
        {"format": "int4_act_order"},
    ):
        with pytest.raises(ArchfitError, match=r"takes float16 with .*int4.* weights, not moe"):
            Experts(attrs.evolve(REQUEST, **changes), device)
    with pytest.raises(ArchfitError, match=r"gate_up\.codes of shape"):
        Experts(REQUEST, device).pack(weights_of(mixture(64, 64, 32, experts=4, top_k=2)))


def test_the_backends_own_calls(device):
    request = dense(64, 40, 32)
    gemm = QpnGemm(request, weights_of(request), device, 4)
    built = moe.build(REQUEST, weights_of(REQUEST), device, 4, "scalar")
    (x, ids, shares), logits = routed(REQUEST, 3), randn(3, 4, dtype=torch.float16)
    for cause in ("device", "dtype", "shape"):
        spoil = SPOILERS[cause]
        for function, *arguments in (
            (gemm, spoil(x)),
            (built, spoil(x), logits),
            (built, x, spoil(logits)),
            (built.run, built.banks, x, spoil(ids), shares),
        ):
            with pytest.raises(ArchfitError, match=f"the {cause}"):
                function(*arguments)
    with pytest.raises(ArchfitError, match="no residual"):
        gemm(x, x[:, :40])
    with pytest.raises(ArchfitError, match="4 tensors, not 3"):
        built.run(built.banks[:3], x, ids, shares)
