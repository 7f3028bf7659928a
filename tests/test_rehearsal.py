"""Rehearsals: their plans with a made-up H200, and on a GPU the acceptance checkpoints."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

import attrs
import pytest
import torch

import core
from benchmarks.common.processes import in_a_new_process
from core import ops
from core.cuda import Kernel, cache, compiler
from core.device import PROFILES, rehearsal, resolve_device
from core.device.files import dump_device, load_device
from core.discovery.plugins import find_offers
from core.discovery.toolchain import needs
from core.selection.judge import against_stand_in
from core.units import GiB
from support import ROOT, needs_shared, rehearsals
from support.acceptance import BLOCK_FP8, GPTQ, INT4, MORE_FAMILIES, NVFP4, UNQUANTIZED
from support.manual import backend_support
from support.rig import ON_GPU, needs_nvrtc

H200 = attrs.evolve(PROFILES["h200"], index=0)
REHEARSED = ["v100", "t4", "rtx3090", "rtx4090", "rtx5070", "gb10"]
CONFIGS = ROOT / "benchmarks" / "configs"


@pytest.fixture
def on_an_h200(monkeypatch):
    monkeypatch.setattr("core.device.resolve.detect_gpu", lambda index: (H200, []))
    monkeypatch.setattr("torch.cuda.memory_allocated", lambda index: 0)


def rehearsed(profile):
    """Without an index it is only planned for, whatever is installed here."""
    return attrs.evolve(resolve_device(f"rehearse:{profile}")[0], index=None)


@pytest.mark.parametrize("profile", REHEARSED)
@pytest.mark.parametrize("name", ["Llama-3.1-8B-AWQ", "Qwen3.6-35B-A3B-NVFP4"])
def test_a_rehearsal_has_the_cards_own_plan(on_an_h200, profile, name):
    theirs, ours = (
        core.select_backends(CONFIGS / name, device=device)
        for device in (profile, rehearsed(profile))
    )
    assert rehearsals.winners(ours) == rehearsals.winners(theirs)
    assert (ours.model.dtype, ours.cuda_graphs) == (theirs.model.dtype, theirs.cuda_graphs)
    assert ours.to_dict()["memory"] == theirs.to_dict()["memory"]


def test_what_only_the_card_can_run_is_named(on_an_h200):
    request = ops.GemmRequest(
        dtype="bfloat16", format="nvfp4", in_features=256, out_features=256, quantized_inputs=True
    )
    theirs, ours = (
        core.select_backends(requests=[request], device=device)
        for device in ("rtx5070", rehearsed("rtx5070"))
    )
    assert theirs.choices[request].winner.name == "nvfp4.native"
    assert ours.notes == (
        "nvfp4.native cannot be rehearsed on sm_90, as it needs sm_120f, "
        "so nvfp4.weight_only takes its layers",
    )


def test_precompiled_kernels_must_run_on_both(on_an_h200):
    (offer,) = find_offers("dense.triton")
    reasons = [
        against_stand_in(attrs.evolve(offer.backend, compiled_for=code), rehearsed("rtx3090"))
        for code in (["sm_80", "sm_90"], ["compute_80"])
    ]
    assert reasons == ["cannot be rehearsed on sm_90, as it needs sm_80f", None]


def test_a_rehearsal_needs_the_stand_ins_compiler(on_an_h200):
    (offer,) = find_offers("sampling.radix")
    assert "nvrtc<13" in map(str, needs(offer.backend, PROFILES["v100"]))
    assert "nvrtc<13" not in map(str, needs(offer.backend, rehearsed("v100")))


@needs_nvrtc
@pytest.mark.parametrize(("profile", "arch"), [("v100", 700), ("rtx4090", 890), ("gb10", 1210)])
def test_kernels_take_the_cards_paths_and_none_of_hoppers(
    on_an_h200, tmp_path, monkeypatch, profile, arch
):
    source, built = tmp_path / "arch.cu", []
    source.write_text(
        f'static_assert(__CUDA_ARCH__ == {arch}); extern "C" __global__ void f() {{}}'
    )
    monkeypatch.setattr(cache, "cubin", lambda *recipe: built.append(compiler.compile(*recipe)))
    Kernel(source, "f", device := rehearsed(profile))
    assert ".target sm_90\n" in built[0].ptx
    with pytest.raises(core.ArchfitError, match="bytes of shared memory"):
        Kernel(source, "f", device, shared=device.shared_memory + 1)
    with pytest.raises(core.ArchfitError, match="cannot run f compiled for sm_90a"):
        Kernel(source, "f", device, target="sm_90a")


def test_a_card_of_the_same_architecture_keeps_its_targets(on_an_h200):
    assert compiler.for_stand_in(rehearsed("h100"), "sm_90a", {"A": 1}) == ("sm_90a", {"A": 1})


def test_a_rehearsals_caches_are_neither_cards(on_an_h200):
    """Verdicts and tactics go by the name."""
    assert rehearsed("h200").name != H200.name
    assert rehearsed("t4").name == "NVIDIA T4, rehearsed on NVIDIA H200"


def test_a_device_file_can_be_rehearsed_and_keeps_its_format(on_an_h200, tmp_path):
    (path := tmp_path / "card.json").write_text(dump_device(rehearsed("t4")))
    assert load_device(path).stand_in is None
    device, _ = resolve_device(f"rehearse:{path}")
    assert (device.capability, device.index, device.stand_in) == ((7, 5), 0, H200)


def test_a_fuller_gpu_is_named(on_an_h200):
    gpu = attrs.evolve(H200, available_bytes=20 * GiB)
    device, notes = rehearsal.rehearsal_of(PROFILES["v100"], gpu)
    assert device.available_bytes == 20 * GiB
    assert "20.00 GiB that are free here, and the card would have 31.73 GiB" in notes[-1]


@pytest.mark.parametrize(
    ("card", "gpu", "reason"),
    [
        ("b200", "h200", "instructions of its tensor cores"),
        ("h100", "b200", "instructions of its tensor cores"),
        ("rtx4090", "rtx3090", "instructions that this GPU lacks"),
        ("rtx5070", "rtx4090", "instructions that this GPU lacks"),
        ("v100", "t4", "96.00 KiB of shared memory for a block, and this GPU 64.00 KiB"),
    ],
)
def test_a_gpu_cannot_stand_in_for_every_card(card, gpu, reason):
    with pytest.raises(core.ArchfitError, match=f"cannot be rehearsed on .*{reason}"):
        rehearsal.rehearsal_of(PROFILES[card], attrs.evolve(PROFILES[gpu], index=0))


@pytest.mark.parametrize("name", ["", "cpu", "cuda", "rehearse:t4", "rtx3070"])
def test_only_a_described_card_is_rehearsed(name):
    with pytest.raises(core.ArchfitError, match="a rehearsal takes a profile or a device file"):
        resolve_device(f"rehearse:{name}")


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
def test_a_rehearsal_needs_a_gpu():
    with pytest.raises(core.ArchfitError, match="a rehearsal needs a GPU, but "):
        resolve_device("rehearse:v100")


def on_hopper(test):
    """The support table's rehearsals are for an H200, which holds the largest of those cards."""
    is_hopper = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
    return pytest.mark.gpu(pytest.mark.skipif(not is_hopper, reason="needs Hopper")(test))


@on_hopper
@pytest.mark.parametrize("profile", ["t4", "rtx5070"])
def test_a_rehearsal_on_a_gpu_is_held_to_the_cards_limits(profile):
    found = in_a_new_process(rehearsals.limits_of, profile)
    assert "wgmma" not in found["ptx"]
    assert ("mma.sync" in found["ptx"]) == (profile == "rtx5070")
    assert f"Hardware limit: {PROFILES[profile].shared_memory}" in found["shared memory"]
    assert "out of memory" in found["memory"]
    assert "a rehearsal needs a process of its own" in found["another card"]


@needs_shared
@on_hopper
@pytest.mark.parametrize("profile", REHEARSED)
def test_acceptance_checkpoints_in_a_rehearsal_on_a_gpu(profile, record_property):
    names = [*MORE_FAMILIES, *UNQUANTIZED, *INT4, *NVFP4, *GPTQ, *BLOCK_FP8]
    workers = min(4, os.cpu_count())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        errors, used = zip(*pool.map(rehearsals.rehearse, repeat(profile), names), strict=True)
    found = dict(zip(names, errors, strict=True))
    record_property("prefill, decode and batched decode over the floor", found)

    card = PROFILES[profile]
    for name in () if card.has_bfloat16 else ("gpt_oss-mxfp4", "gemma3-bf16", "gemma4-bf16"):
        assert "activations overflow float16" in found.pop(name)
    for name, runs in found.items():
        assert not isinstance(runs, str), runs
        assert all(error < 2 for errors in runs.values() for error in errors), (name, runs)
    used = set().union(*used)
    assert not [name for name, _ in used if name.startswith("reference")]
    cells = backend_support()
    claimed = {backend for backend, row in cells.items() if row[card.arch] == "rehearsed"}
    assert claimed
    assert claimed <= used
