"""Whole checkpoints through the loader."""

import gc

import pytest
import torch
from safetensors.torch import load_file, save_file

import core
from archfit_direct_load import load as load_module
from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.ops.load import ReferenceLoad
from support import needs_shared
from support.acceptance import SUPPORTED
from support.rig import WHERE
from support.writers import WRITERS, mixed_checkpoint, quantize_checkpoint

from .load_rig import BACKEND, direct_load


def require_the_references_bits(folder, dtype):
    model = core.select_backends(folder, device="cpu", dtype=dtype).model
    tensors = CheckpointTensors(model.repository)
    tensors.check(model.parameters)
    reference = Reader(tensors, ReferenceLoad(), WHERE)
    with direct_load() as load:
        read = Reader(tensors, load, WHERE, model.parameters, 1 << 17)
        for parameter in model.parameters:
            found, expected = read(parameter), reference(parameter)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


@needs_shared
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("folder", SUPPORTED, ids=lambda folder: folder.name)
def test_third_party_checkpoints_have_the_references_bits(folder, dtype):
    require_the_references_bits(folder, dtype)


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writers_experts_have_the_references_bits(writer, tmp_path, monkeypatch):
    monkeypatch.setattr(load_module, "BUFFER_BYTES", 5000)
    quantize_checkpoint("qwen3_moe", tmp_path, writer, [])
    require_the_references_bits(tmp_path, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["fused", "offload"])
def test_the_engine_takes_it_and_gives_the_same_logits(placement, tmp_path):
    mixed_checkpoint(tmp_path)
    with core.LLM(tmp_path, moe_backend=placement) as llm:
        assert BACKEND in str(llm.selection)
        found = llm.logits([1, 2, 3])
    with core.LLM(tmp_path, moe_backend=placement, force={"load": "reference"}) as llm:
        assert torch.equal(llm.logits([1, 2, 3]), found)


@pytest.mark.gpu
def test_a_load_that_fails_midway_gives_its_memory_back(tmp_path):
    quantize_checkpoint("llama", tmp_path, "modelopt nvfp4", [])
    core.LLM(tmp_path).close()  # for what stays by design, such as cuBLAS's workspace
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight_scale_2"] = torch.tensor(torch.nan)
    save_file(tensors, tmp_path / "damaged")
    (tmp_path / "damaged").replace(file)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    with pytest.raises(core.ArchfitError, match=r"up_proj\.weight_scale_2 holds a NaN") as kept:
        core.LLM(tmp_path)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before, kept
