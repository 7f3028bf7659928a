"""Checks that the backends on core's chunk_scan.cuh share."""

import copy
import gc
import re

import torch

from core import cuda
from core.cuda import squares
from core.ops import RecurrenceRequest
from core.testing.tensors import same_bits
from core.testing.trial import offer_for
from support.hopper import batch_of, recipes_of
from support.rig import here, trial
from support.sass import loops_of, spills
from support.volta_compiler import compile_for_volta, disassemble, skip_without_nvrtc_12

# As (start, count), with None for padding. The last prompt ends the batch in a short chunk.
RAGGED = [(0, 1), None, (77, 1), (0, 70), (5, 0), (9, 1), (1, 2), (3, 32), (0, 31), (130, 97)]


def require_lean(binary):
    assert not spills(binary), binary.log
    assert int(re.search(r"(\d+) bytes smem", binary.log)[1]) <= squares.SCAN_SHARED_MEMORY


def require_lean_for_turing(backend, request):
    for source, defines in recipes_of(backend, request, "t4"):
        require_lean(cuda.compile(source, "sm_75", defines))


def volta_products(backend, request, folder):
    """By kernel, how many products of squares the sm_70 assembly has, and how many are in loops."""
    skip_without_nvrtc_12()
    found = {}
    for source, defines in recipes_of(backend, request, "v100"):
        require_lean(binary := compile_for_volta(source, defines))
        for name, code in disassemble(binary.cubin, folder).items():
            found[name] = (_products(code), sum(map(_products, loops_of(code))))
    return found


def _products(code):
    """A warp's share of a product is eight mma.m8n8k4, each of which takes four steps."""
    return code.count("HMMA.884") / 32


def require_nan_to_stay_in_its_sequence(layer):
    *inputs, clean, batch = layer.exercise.arguments([(0, 9), (7, 70), (3, 33), (0, 2), (9, 40)])
    spoiled = copy.deepcopy(clean)
    expected = layer.op(*inputs, clean, batch)
    for span, rows in batch.real_spans()[1::2]:
        spoiled.memory[span.slot] = torch.nan
        for x in (x for x in inputs if x is not None):
            x[rows] = torch.nan
    found = layer.op(*inputs, spoiled, batch)
    for span, rows in batch.real_spans()[::2]:
        assert torch.equal(found[rows], expected[rows])
        assert same_bits(spoiled.memory[span.slot], clean.memory[span.slot])


def require_the_declared_workspace(backend, layer):
    """A prompt of `max_rows` holds what is declared, to the byte."""
    request = layer.exercise.request
    arguments = layer.exercise.arguments([(0, request.max_rows)])
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = layer.op(*arguments)
    held = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes
    assert held == offer_for(backend, request).backend.workspace(request, here())


def launch_ragged(backend, mamba2=False):
    sizes = {"key_heads": 1, "value_heads": 5, "key_dim": 64, "value_dim": 64, "max_rows": 256}
    layer = trial(backend, RecurrenceRequest(dtype="float16", mamba2=mamba2, **sizes))
    assert layer.op(*batch_of(layer, RAGGED).make_arguments()).isfinite().all()
