"""Long runs, many loads, the sanitizer and accuracy on tiny models, and how each check fails."""

import ctypes
import functools
import json
import os
import shutil
import sys
import threading

import pytest
import torch
from triton import knobs

import core
from archfit_dense.layer_ops import TritonLayerOps
from benchmarks.common.context import CONFIGS, TINY
from benchmarks.common.resources import first_uses, resource_usage
from benchmarks.common.runner import run_sections
from benchmarks.end_to_end import accuracy, sanitizer, sanitizer_process
from benchmarks.end_to_end.reload import cycle
from benchmarks.end_to_end.soak import soak
from core.cli.bench.loaded import Loaded
from core.cuda import Kernel
from core.cuda.pinned import Pinned
from core.device import resolve_device
from core.engine.cache.manager import CacheManager
from core.engine.runner import Runner
from core.units import MiB
from support import ROOT, warm_python
from support.models import write_config
from support.tunable import layer, really_timed, tunable

__all__ = ["really_timed", "tunable"]

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
DEVICES = [CPU, pytest.param(GPU, marks=pytest.mark.gpu)]
SHARES_THE_CARD = "PYTEST_XDIST_WORKER" in os.environ
needs_sanitizer = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="it is absent")

# The heads and the experts, which choose the kernels, keep their true numbers.
NARROW = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
}

# The MiB that each figure may be without a leak. All the others must be 0.
ALLOCATOR_SLACK = {
    "soak: growth of device memory": 32,  # torch reserves 20 MiB at a time for middling tensors.
    "soak: growth of host memory": 32,
    "load and close: leaked device memory": 2,  # This is the driver's unit.
    "load and close: leaked pinned memory": 1,  # torch caches a block for each copy in flight.
    "load and close: leaked resident memory": 32,  # malloc keeps some of what is freed.
}


def faults(figures):
    return [each.name for each in figures if each.value > ALLOCATOR_SLACK.get(each.name, 0)]


def after_each(monkeypatch, owner, method, act):
    original = getattr(owner, method)

    def acting(*arguments):
        result = original(*arguments)
        act()
        return result

    monkeypatch.setattr(owner, method, acting)


def variants(folder, shape, *arguments):
    write_config(folder, json.loads((CONFIGS / shape / "config.json").read_text()) | NARROW)
    command = [sys.executable, "-P", ROOT / "tests/support/variants.py", folder, *arguments]
    return json.loads(warm_python.compiling(command))


@pytest.mark.parametrize(
    ("shape", "graphs"),
    [
        ("Qwen3.5-4B", "graphs"),
        ("Qwen3.5-4B", "eager"),
        ("Qwen3.5-4B", "drafts"),
        ("Llama-3.1-8B-AWQ", "graphs"),
        ("Qwen3-30B-A3B", "graphs"),
    ],
)
def test_loading_meets_every_kernel_variant(tmp_path, shape, graphs):
    found = variants(tmp_path, shape, graphs, "warm")
    assert len(found["at_load"]) > 10
    assert found["later"] == []


def test_without_the_warm_up_variants_come_later(tmp_path):
    assert variants(tmp_path, "Qwen3.5-4B", "graphs", "cold")["later"]


@pytest.fixture(autouse=True)
def only_our_memory(monkeypatch):
    """The driver counts all of the card, so its figure is read only without other workers."""

    def own_resource_usage(where):
        return resource_usage(where)._replace(device_bytes=0)

    if SHARES_THE_CARD:
        for section in ("soak", "reload"):
            monkeypatch.setattr(
                f"benchmarks.end_to_end.{section}.resource_usage", own_resource_usage
            )


@pytest.fixture
def tight_heap():
    """Otherwise a leak could settle in memory that earlier tests have freed, and not show."""
    ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture
def soaked(hybrid):
    def run(where, requests):
        selection = core.select_backends(hybrid, device=str(where), max_context=96)
        loaded = Loaded.start(selection, selection.model)
        try:
            return faults(soak(hybrid, loaded, requests))
        finally:
            loaded.engine.close()

    return run


@pytest.mark.parametrize("where", DEVICES, ids=str)
def test_ragged_requests_compile_nothing_and_keep_memory_flat(soaked, where):
    assert soaked(where, 100 if where == CPU else 1000) == []


@pytest.mark.parametrize("where", DEVICES, ids=str)
def test_a_soak_finds_a_leak(tight_heap, soaked, monkeypatch, where):
    kept = []
    after_each(monkeypatch, Runner, "sample", lambda: kept.append(torch.ones(MiB, device=where)))
    assert f"soak: growth of {'host' if where == CPU else 'device'} memory" in soaked(where, 20)


def test_a_soak_finds_pages_that_stay_held(soaked, monkeypatch):
    monkeypatch.setattr(CacheManager, "release", lambda pool, sequence: None)
    with pytest.raises(core.ArchfitError, match="pages held"):
        soaked(CPU, 10)


def test_a_soak_finds_a_kernel_that_loads_late(soaked, monkeypatch):
    load = functools.partial(knobs.runtime.kernel_load_start_hook, None, None, "late", {}, "")
    after_each(monkeypatch, Runner, "sample", load)
    assert "soak: compiled or tuned" in soaked(CPU, 10)


def test_tuning_a_bucket_is_a_first_use(tunable):
    run = layer()
    with first_uses() as names:
        run(5), run(7), run(9)
    assert [name.split(":")[0] for name in names] == ["tuning", "tuning"]


@pytest.mark.gpu
def test_only_a_kernels_first_launch_is_a_first_use(tmp_path):
    device, source = resolve_device("cuda")[0], tmp_path / "idle.cu"
    source.write_text('extern "C" __global__ void idle_for_first_uses(int unused) {}')
    x = torch.ones(1, 2 * 1237, device=GPU)  # a width that nothing else has
    with first_uses() as names:
        for _ in range(2):
            TritonLayerOps(device).swiglu(x)
            Kernel(source, "idle_for_first_uses", device).launch(1, 32, 0)
    assert names == ["Triton: epilogue_kernel", "NVRTC: idle_for_first_uses"]


@pytest.mark.parametrize("where", DEVICES, ids=str)
def test_ten_loads_leave_nothing_behind(hybrid, where):
    assert faults(cycle(hybrid, where, 10)) == []


@pytest.mark.parametrize("where", DEVICES, ids=str)
def test_cycles_find_each_kind_of_leak(tight_heap, hybrid, monkeypatch, where):
    descriptors, memory, done = [], [], threading.Event()

    def leak():
        threading.Thread(target=done.wait).start()
        descriptors.append(os.open(os.devnull, os.O_RDONLY))
        memory.extend([Pinned(64 * MiB, where, "a test"), torch.ones(4 * MiB, device=where)])

    after_each(monkeypatch, core.LLM, "close", leak)
    try:
        found = {name.split("leaked ")[1] for name in faults(cycle(hybrid, where, 2))}
    finally:
        done.set()
        for descriptor in descriptors:
            os.close(descriptor)
    on_gpu = {"tensors"} if SHARES_THE_CARD else {"tensors", "device memory"}
    on_device = set() if where == CPU else on_gpu
    assert found == {"pinned memory", "resident memory", "threads", "files", *on_device}


@pytest.mark.parametrize("step_tokens", sorted({one.step_tokens for one in sanitizer.PASSES}))
def test_the_sanitized_run_has_every_kind_of_step(step_tokens):
    assert (+sanitizer_process.exercise("cpu", step_tokens, graphs=False)).keys() == set(
        sanitizer_process.KINDS
    )


def test_a_sanitized_run_that_lacks_a_kind_of_step_fails(monkeypatch):
    monkeypatch.setattr(sanitizer_process, "_REQUESTS", ((5, 2),))
    with pytest.raises(core.ArchfitError, match=r"no step of these kinds: .*mixed.*preempted"):
        sanitizer_process.exercise("cpu", 64, graphs=False)


@pytest.mark.gpu
@needs_sanitizer
def test_memcheck_finds_nothing_in_a_whole_run():
    assert sanitizer.check(sanitizer.PASSES[0], "cuda").value == 0


@pytest.mark.gpu
@needs_sanitizer
def test_memcheck_finds_a_write_past_a_tensor(tmp_path):
    source = tmp_path / "past.cu"
    source.write_text('extern "C" __global__ void past(float* x) { x[threadIdx.x + 1] = 0; }')
    program = f"""
import pathlib, torch
from core.cuda import Kernel, driver
from core.device import resolve_device
driver.cuda.cuDriverGetVersion()
kernel = Kernel(pathlib.Path({str(source)!r}), "past", resolve_device("cuda")[0])
kernel.launch(1, 128, torch.zeros(128, device="cuda"))
torch.cuda.synchronize()
"""
    findings, log = sanitizer.sanitize("memcheck", ["-c", program], caching=False)
    assert findings
    assert "Invalid __global__ write" in log


@pytest.mark.parametrize(
    ("output", "status", "outcome"),
    [
        ("========= ERROR SUMMARY: 0 errors", 0, 0),
        ("========= ERROR SUMMARY: 9 errors\n========= ERROR SUMMARY: 4 errors were not", 1, 9),
        ("========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", 0, 2),
        ("========= ERROR SUMMARY: 0 errors", 1, "did not finish"),
        ("", 0, "did not finish"),
        ("========= Error: Device not supported\n========= ERROR SUMMARY: 1 error", 1, "support"),
    ],
)
def test_only_a_finished_run_without_findings_is_clean(
    tmp_path, monkeypatch, output, status, outcome
):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(f"#!/bin/sh\necho '{output}'\nexit {status}")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if isinstance(outcome, int):
        assert sanitizer.sanitize("memcheck", [], caching=True)[0] == outcome
    else:
        with pytest.raises(core.ArchfitError, match=outcome):
            sanitizer.sanitize("memcheck", [], caching=True)


def test_a_failed_pass_costs_no_other_its_figure(monkeypatch, tmp_path):
    def sanitize(tool, program, caching):
        if tool == "initcheck":
            raise core.ArchfitError("it did not finish")
        return 0, ""

    monkeypatch.setattr(sanitizer, "sanitize", sanitize)
    results = run_sections(["sanitizer"], resolve_device("cpu")[0], tmp_path / "out.json")
    assert len(results.figures) == len(sanitizer.PASSES) - 1
    assert "did not finish" in results.sections["sanitizer"].error


def decode_errors(where):
    selection = core.select_backends(TINY, device=str(where), dtype="bfloat16", max_context=128)
    return list(accuracy.compare(TINY, selection, accuracy.QUICK_CASES))


@pytest.mark.parametrize("where", DEVICES, ids=str)
def test_decode_is_as_close_to_float32_as_transformers(where):
    assert [figure.value <= 1.5 for figure in decode_errors(where)] == [True, True]


def test_the_accuracy_check_finds_a_state_that_fades(monkeypatch):
    allocate, states = core.ops.RecurrentState.allocate, []

    def keep(*arguments):
        states.append(allocate(*arguments))
        return states[-1]

    monkeypatch.setattr(core.ops.RecurrentState, "allocate", keep)
    after_each(monkeypatch, Runner, "forward", lambda: states[0].memory.mul_(0.98))
    assert [figure.value <= 1.5 for figure in decode_errors(CPU)] == [False, False]
