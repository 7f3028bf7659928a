"""A plugin with tactics in plain torch, whose declaration, faults and times a test can set."""

import dataclasses
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import core
from core import ops
from core.errors import warn_once
from core.tuning import TacticSet, timing

NAME = "tunable.gemm"
GEMM = ops.GemmRequest(dtype="float32", in_features=32, out_features=16, max_rows=64)

_SOURCE = """
import core
from support import tunable

ARCHFIT_API = 1

@core.hookimpl
def gemm_backends():
    return [tunable.backend()]
"""


class Tactic(NamedTuple):
    name: str
    warps: int = 4


@dataclasses.dataclass
class Knobs:
    folder: Path | None = None
    times: dict = dataclasses.field(default_factory=lambda: {"default": 10, "quick": 5, "slow": 20})
    """The candidates in their order, with what the stopwatch is to say of each."""

    tactic_set: dict = dataclasses.field(default_factory=dict)
    declared: dict = dataclasses.field(default_factory=dict)
    on_timing: object = lambda: None
    asked: list = dataclasses.field(default_factory=list)
    ran: list = dataclasses.field(default_factory=list)
    races: int = 0


knobs = Knobs()
_jitter = itertools.count()


def candidates(request, device, rows):
    knobs.asked.append((request, rows))
    return [Tactic(name) for name in knobs.times]


def build(request, weights, device, split):
    matrix = weights.weight.dequantize().to(request.dtype)

    def specialize(tactic):
        if tactic.name == "uncompilable":
            raise RuntimeError("ptxas fatal")

        def gemm(x, residual=None):
            knobs.ran.append(tactic.name)
            if tactic.name == "idle":
                return x.new_empty(len(x), len(matrix))
            for _ in range(15 * tactic.name.startswith("wasteful")):
                x @ matrix.T
            y = x @ matrix.T
            if tactic.name == "wrong" or split == 13:
                y *= 1.2
            elif tactic.name == "ragged" and len(x) % 2:
                y[-1] = 0
            elif tactic.name == "racy":
                y *= 1 + next(_jitter) % 2 * 2**-22
            return y

        return gemm

    return specialize


def backend():
    here = {"sources": [__file__]}  # in a child, which has no folder
    if knobs.folder:
        here = {"sources": [knobs.folder / "kernel.cu"], "draws": knobs.folder / "draws"}
    tactics = {"version": 1, "candidates": candidates, "compiler": "torch", "layout": "rows"}
    declared = {
        "build": build,
        "priority": 1000,
        "targets": ["cpu", "sm_70"],
        "tested_on": ["cpu", "sm_90"],
        "capturable": True,
        "dtypes": ["float32", "bfloat16", "float16"],
        "formats": ["dense", "nvfp4"],
        "options": {"split": core.Option([1, 2, 13])},
        "tactics": TacticSet(**tactics | here | knobs.tactic_set),
    }
    return core.Backend(name="gemm", **declared | knobs.declared)


def stopwatches(bursts, device, capturable):
    knobs.races += 1
    knobs.on_timing()

    def stopwatch(burst):
        burst[0]()
        seconds = knobs.times[knobs.ran.pop()] * 1e-6
        return lambda: seconds

    return [stopwatch(burst) for burst in bursts]


@pytest.fixture
def really_timed(plug, cache, tmp_path, monkeypatch):
    """Installs the plugin, and gives its knobs."""
    monkeypatch.setattr(sys.modules[__name__], "knobs", Knobs(tmp_path))
    (tmp_path / "kernel.cu").write_text('#include "tile.cuh"\n')
    (tmp_path / "tile.cuh").write_text("// 64\n")
    warn_once.cache_clear()
    plug("tunable", _SOURCE)
    return knobs


@pytest.fixture
def tunable(really_timed, monkeypatch):
    """The same, with the times that the knobs state."""
    monkeypatch.setattr(timing, "stopwatches", stopwatches)
    return really_timed


def select(request=GEMM, device="cpu", **keywords):
    return core.select_backends(requests=[request], device=device, **keywords)


def layer(request=GEMM, selection=None, **keywords):
    """Gives rows -> the name of the tactic that ran, having checked the result."""
    selection = selection or select(request, **keywords)
    where = selection.device.torch_device
    shape = (request.out_features, request.in_features)
    weight = (torch.randn(shape) / shape[1] ** 0.5).to(where, request.dtype)
    op = selection.build(request, ops.GemmWeights(ops.DenseWeight(weight)))

    def run(rows):
        x = torch.ones(rows, request.in_features, dtype=request.dtype, device=where)
        torch.testing.assert_close(op(x), x @ weight.T)
        return knobs.ran[-1]

    return run


def tuning_of(selection):
    return selection.to_dict()["choices"][0]["tuning"]


def flowing(text):
    """A plan's text without its line breaks."""
    return " ".join(str(text).split())
