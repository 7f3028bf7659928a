"""Tuning and verification are in no plan, and keep to `memory_limit` all the same."""

import contextlib
import types

import attrs
import pytest
import torch

import core
from core import ops
from core.checkpoint.random import random_weights
from core.cli.check import check
from core.device import PROFILES
from core.device.cap import CONTEXT_BYTES, capped
from core.engine.engine import Engine
from core.errors import warn_once
from core.isolation import Child, ChildError
from core.selection import ahead
from core.testing.tensors import Rng
from support.fake_plugins import offering
from support.models import write_config
from support.trials import GEMM, running
from support.tunable import layer, really_timed, tunable

__all__ = ["really_timed", "tunable"]  # fixtures

GiB = 2**30
HERE = attrs.evolve(PROFILES["rtx5070"], index=0)


@pytest.fixture
def caps(tunable, monkeypatch):
    """The limits that were in force while tactics were timed."""

    @contextlib.contextmanager
    def recording(device, limit, held):
        in_force.append(limit)
        yield
        in_force.pop()

    seen, in_force = set(), [None]
    tunable.on_timing = lambda: seen.add(in_force[-1])
    monkeypatch.setattr("core.device.cap.capped", recording)
    return seen


def test_the_engine_tunes_before_it_loads_and_never_after(tunable, caps, hybrid, monkeypatch):
    def read(parameter):
        races.add(tunable.races)
        return weights(parameter)

    races, weights = set(), random_weights(torch.device("cpu"))
    monkeypatch.setattr("core.engine.llm.load_engine", lambda *both: Engine(*both, read))
    with core.LLM(hybrid, device="cpu", max_step_tokens=8, memory_limit="1GiB") as llm:
        for length in (1, 2, 3, 8):
            llm.logits([1] * length)
    assert races == {tunable.races} != {0}
    assert caps == {GiB}


def test_tuning_that_a_built_layer_starts_is_capped(tunable, caps):
    assert layer(memory_limit=GiB)(3) == "quick"
    assert caps == {GiB}


@pytest.mark.parametrize("tuning", ["frozen", "off"])
def test_the_other_modes_tune_nothing_ahead(tunable, hybrid, tuning):
    ahead.tune_ahead(core.select_backends(hybrid, device="cpu", tuning=tuning))
    assert tunable.races == 0


@pytest.mark.parametrize(("own", "inside"), [(1.0, 0.5), (0.25, 0.25)])
def test_the_cap_is_on_top_of_what_is_held_and_ends_with_its_block(monkeypatch, own, inside):
    fractions = [own]
    fakes = {
        "memory_allocated": lambda index: GiB,
        "get_device_properties": lambda index: types.SimpleNamespace(total_memory=8 * GiB),
        "get_per_process_memory_fraction": lambda index: fractions[-1],
        "set_per_process_memory_fraction": lambda fraction, index: fractions.append(fraction),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with pytest.raises(ZeroDivisionError), capped(HERE, 3 * GiB + CONTEXT_BYTES):
        raise ZeroDivisionError
    assert fractions == [own, inside, own]


@pytest.fixture
def shares(plug, cache, monkeypatch):
    """Of each child, on 16 cores and a card that is said to be here. Under 4 GiB a trial fails."""

    def call(self, name, job, device, share, on_step):
        found.append(share)
        if share is not None and share < 4 * GiB:
            raise ChildError("out of memory", lasting=False)

    found, host = [], types.SimpleNamespace(available=100 * GiB)
    monkeypatch.setattr(Child, "call", call)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    monkeypatch.setattr("core.verification.verdicts.driver_version", lambda: 13000)
    for name, dtype in (("one", "float32"), ("two", "float16")):
        plug(name, offering(f"backend(tested_on=[], dtypes=[{dtype!r}])"))
    return found


def select(**keywords):
    requests = [attrs.evolve(GEMM, dtype=dtype) for dtype in ("float32", "float16")]
    keywords |= {"cuda_graphs": False, "force": {"layer_ops": "reference"}}
    return core.select_backends(requests=requests, device=HERE, **keywords)


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (20, {None}),  # above what is free
        (10, {5 * GiB}),
        (7, {3.5 * GiB, 7 * GiB}),  # and then each alone
        (5, {5 * GiB}),
    ],
)
def test_the_children_share_the_limit(shares, room, expected):
    selection = select(memory_limit=room * GiB + CONTEXT_BYTES)
    assert set(shares) == expected
    assert [c.winner.plugin for c in selection.choices.values()][:2] == ["one", "two"]


def test_a_trial_that_exceeds_the_limit_is_noted_with_the_way_out(shares):
    assert (
        "`archfit check MODEL` does that without memory_limit" in select(memory_limit=GiB).notes[0]
    )
    select()
    shares.clear()
    assert next(iter(select(memory_limit=GiB).choices.values())).winner.plugin == "one"
    assert not shares


def test_check_keeps_to_the_limit_too(shares):
    check(device=HERE, memory_limit=5 * GiB + CONTEXT_BYTES, force="one", dtype="float32")
    assert set(shares) == {5 * GiB}


@pytest.mark.gpu
def test_a_real_child_cannot_exceed_the_limit(plug, cache):
    plug("greedy", running("torch.empty(2**31, dtype=torch.uint8, device=x.device)"))
    keywords = {"requests": [GEMM], "device": "cuda", "cuda_graphs": False}
    assert "out of memory" in core.select_backends(**keywords, memory_limit="3GiB").notes[0]
    # Room for two such blocks, as cuBLAS's workspace is cut from the first once it is free.
    roomy = core.select_backends(**keywords, memory_limit="7GiB")
    assert roomy.choices[GEMM].winner.plugin == "greedy"


@pytest.mark.gpu
@pytest.mark.parametrize(("spare", "is_tuned"), [(16 * 2**20, False), (2 * GiB, True)])
def test_a_built_layer_tunes_in_what_its_weights_leave_of_the_limit(cache, caplog, spare, is_tuned):
    shape = {"in_features": 8192, "out_features": 16384, "max_rows": 1}
    request = ops.GemmRequest(dtype="float16", format="int4", group_size=128, **shape)
    room = 2 * sum(field.nbytes for field in request.fields(16384, 8192).values()) + spare
    warn_once.cache_clear()
    selection = core.select_backends(requests=[request], memory_limit=room + CONTEXT_BYTES)
    before, where = torch.cuda.memory_allocated(), selection.device.torch_device
    weights = ops.GemmWeights(Rng(where).weight(request, 16384, 8192))
    gemm = selection.build(request, weights)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert gemm(torch.ones(1, 8192, dtype=torch.float16, device=where)).isfinite().all()
    assert torch.cuda.max_memory_allocated() - before <= room
    assert ("no memory to tune" not in caplog.text) == is_tuned


@pytest.mark.gpu
def test_a_first_start_that_tunes_stays_within_the_limit(tmp_path, cache):
    config = {
        "model_type": "llama",
        "vocab_size": 1024,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
    }
    keywords = {"max_batch": 2, "max_context": 4096, "max_step_tokens": 16}
    needed = core.select_backends(write_config(tmp_path, config), **keywords).memory.needed_bytes
    selection = core.select_backends(tmp_path, memory_limit=needed, **keywords)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    Engine(selection, selection.model, random_weights(selection.device.torch_device)).close()
    assert torch.cuda.max_memory_reserved() - before <= needed - CONTEXT_BYTES
    assert torch.cuda.get_per_process_memory_fraction() == 1
    plans = [c["tuning"]["plans"] for c in selection.to_dict()["choices"] if c["tuning"]]
    assert plans
    assert all(counts["stored"] and not counts["missing"] for counts in plans)
