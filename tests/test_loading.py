"""From checked headers to tensors: reading ahead, converting, the order, and the progress."""

import logging
import re

import pytest
import torch

import core
from benchmarks.common import random_checkpoint
from core.checkpoint import reader as reader_module
from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.engine import progress
from core.ops.load import ReferenceLoad, Transfer
from support.files import put_tensors, take_tensors
from support.models import edit_json
from support.page_cache import cached_share, evict_or_skip
from support.writers import WRITERS, mixed_checkpoint, quantize_checkpoint

CPU = torch.device("cpu")


class LateLoad(ReferenceLoad):
    """Moves nothing until it is waited for, which the contract allows."""

    def __init__(self):
        self.pending, self.peak, self.starts, self.is_open = 0, 0, [], False

    def start(self, transfers):
        nbytes = sum(transfer.into.nbytes for transfer in transfers)
        self.pending, self.is_open = self.pending + nbytes, True
        self.starts.append(nbytes)
        for transfer in transfers:
            transfer.into.view(torch.uint8).fill_(255)

        def wait():
            assert self.is_open
            ReferenceLoad().start(transfers)
            self.pending -= nbytes
            self.peak = max(self.peak, self.pending)

        return wait

    def close(self):
        self.is_open = False


@pytest.fixture
def late(monkeypatch):
    """The load that engines on the CPU get."""
    load = LateLoad()
    monkeypatch.setattr("core.ops.load.ReferenceLoad", lambda: load)
    return load


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "granitemoe"], ids=["untied", "tied"])
def test_reading_ahead_keeps_to_the_room_of_the_embedding_which_comes_last(tiny, family, request):
    folder, _ = tiny(family)
    expected = core.LLM(folder, device="cpu").logits([1, 2, 3])
    late = request.getfixturevalue("late")
    llm = core.LLM(folder, device="cpu")
    model = llm.selection.model
    assert torch.equal(llm.logits([1, 2, 3]), expected)
    assert 0 < late.peak <= model.embedding.nbytes == late.starts[-1]
    assert sum(late.starts) == sum(parameter.nbytes for parameter in model.parameters)
    assert (late.pending, late.is_open) == (0, False)


@pytest.mark.parametrize("writer", [name for name in WRITERS if "fp8" not in name])
def test_a_bank_is_one_start_and_converts_alike_in_any_steps(writer, tmp_path, monkeypatch):
    quantize_checkpoint("qwen3_moe", tmp_path, writer, [])
    model = core.select_backends(tmp_path, device="cpu").model
    tensors, load = CheckpointTensors(model.repository), LateLoad()
    parameters = list(model.blocks[-1].experts.parameters)
    together = list(map(Reader(tensors, load, CPU), parameters))
    assert len(load.starts) == len(parameters)
    monkeypatch.setattr(reader_module, "_AT_ONCE_BYTES", 1)
    for parameter, expected in zip(parameters, together, strict=True):
        found = Reader(tensors, ReferenceLoad(), CPU)(parameter)
        assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


def test_a_value_beyond_float16_is_refused_and_the_load_is_closed(editable, late):
    tensors = take_tensors(editable)
    tensors["model.layers.1.mlp.up_proj.weight"].fill_diagonal_(7e4)
    put_tensors(editable, tensors)
    with pytest.raises(core.ArchfitError, match=r"layers\.1\.mlp\.up_proj.* beyond float16"):
        core.LLM(editable, device="cpu", dtype="float16")
    assert not late.is_open
    assert core.LLM(editable, device="cpu", dtype="bfloat16").logits([1]).isfinite().all()


@pytest.mark.parametrize("is_unified", [False, True])
def test_the_reference_evicts_the_page_cache_only_on_unified_memory(
    tmp_path, monkeypatch, is_unified
):
    monkeypatch.setattr("core.ops.load._is_on_unified_memory", lambda tensor: is_unified)
    path, into = tmp_path / "weights", torch.zeros(1 << 20, dtype=torch.uint8)
    path.write_bytes(b"\7" * len(into))
    evict_or_skip(path)
    ReferenceLoad().start([Transfer(file=path, offset=0, dtype=torch.uint8, into=into)])()
    assert (into.min(), cached_share(path)) == (7, 0 if is_unified else 1)


def test_progress_shows_bytes_and_rate(hybrid, monkeypatch, capsys, caplog):
    monkeypatch.setenv("TERM", "xterm")
    console = progress.Console
    monkeypatch.setattr(
        progress, "Console", lambda stderr: console(stderr=True, force_terminal=True)
    )
    with caplog.at_level(logging.INFO, "archfit"):
        weights = core.LLM(hybrid, device="cpu").selection.memory.weight_bytes
    size = f"{weights / 2**20:.2f} MiB"
    assert re.search(rf"{size} of {size}, [\d.]+ \w+/s", capsys.readouterr().err)
    assert re.search(rf"loaded {size} in [\d.]+ s, at [\d.]+ \w+/s", caplog.text)


def test_awq_outputs_that_fill_no_whole_word_are_refused(tmp_path):
    quantize_checkpoint("llama", tmp_path, "autoawq int4", [])
    settings = WRITERS["autoawq int4"][1] | {"lm_head": True}
    edit_json(tmp_path / "config.json", vocab_size=100, quantization_config=settings)
    with pytest.raises(core.ArchfitError, match="eight outputs to a word, and lm_head has 100"):
        core.LLM(tmp_path, device="cpu")


def test_the_benchmarks_checkpoint_loads_and_runs(tmp_path):
    mixed_checkpoint(tmp_path / "config")
    folder = random_checkpoint.write(tmp_path / "config", tmp_path / "random", layers=2)
    llm = core.LLM(folder, device="cpu")
    assert len(llm.selection.model.blocks) == 4
    assert llm.logits([1, 2]).isfinite().all()
