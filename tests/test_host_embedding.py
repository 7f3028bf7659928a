"""Running with the embedding table in host memory. A CPU takes the same path, without pinning."""

import contextlib
import functools
import weakref
from unittest import mock

import pytest
import torch

import core
from core.checkpoint.random import random_weights
from core.checkpoint.reader import Reader
from core.device.cap import CONTEXT_BYTES
from core.engine.engine import Engine
from core.planning.arrange import Arranger
from core.units import MiB
from support.files import put_tensors, take_tensors
from support.models import add_draft_head, random_tokens, write_checkpoint, write_config
from support.ranks import part_of

BAND_BYTES = 7 * 1024  # The tiny tables then have several bands, and a shorter last one.
PROMPTS = [random_tokens(length, seed=length) for length in (1, 5, 40)]
SMALL = {"max_batch": 4, "max_step_tokens": 32, "tuning": "off"}


@contextlib.contextmanager
def on_host():
    """Meanwhile plans move the table, on any device and although it fits."""
    moving = functools.partial(Arranger, why_host_embedding="a test asks for it")
    with (
        mock.patch("core.selection.rounds.Arranger", moving),
        mock.patch.object(Arranger, "_gains_by_host_embedding", True),
        mock.patch("core.models.layers._BAND_BYTES", BAND_BYTES),
    ):
        yield


def results(llm):
    """The table's place, and all that must not depend on it."""
    with llm:
        replies = llm.generate(PROMPTS, 8, ignore_eos=True, logprobs=2)
        found = (llm.logits(PROMPTS[-1]).tolist(), replies, llm.stats()["accepted_tokens"])
        return llm.selection.memory.on_host.embedding, found


def require_the_same_results(load):
    kept = results(load())
    with on_host():
        assert (kept[0], results(load())) == (False, (True, kept[1]))


def pinned_of(engine):
    return weakref.ref(engine._runner._network._host_embedding._memory.bytes)


@pytest.mark.parametrize(
    ("family", "changes", "dtype"),
    [
        ("qwen3_5_text", {}, "bfloat16"),
        ("granitemoe", {"tie_word_embeddings": False}, "float32"),  # It scales its embedding.
    ],
)
def test_the_results_are_the_same(tmp_path, family, changes, dtype):
    write_checkpoint(family, tmp_path, **changes)
    require_the_same_results(lambda: core.LLM(tmp_path, device="cpu", dtype=dtype))


def test_the_draft_head_embeds_from_it_too(tmp_path):
    def drafts():
        with core.LLM(tmp_path, device="cpu", speculation="mtp") as llm:
            drafter = llm._loop.engine._runner._verifier._shared.drafter
            with mock.patch.object(drafter, "choose", wraps=drafter.choose) as choose:
                llm.generate(PROMPTS[1:2], 4, ignore_eos=True)
            return torch.cat([call.args[0] for call in choose.call_args_list])

    write_checkpoint("qwen3_5_text", tmp_path)
    add_draft_head(tmp_path)
    expected = drafts()
    with on_host():
        assert torch.equal(drafts(), expected)


def compare_on_a_rank(rank, folder):
    require_the_same_results(lambda: part_of(folder))


def test_ranks_hold_their_parts_of_an_uneven_vocabulary(two, tmp_path):
    write_checkpoint("llama", tmp_path, vocab_size=203)
    two.run(compare_on_a_rank, tmp_path)


def test_it_is_read_a_band_at_a_time_and_freed_on_close(hybrid, monkeypatch):
    def recording(reader, parameter):
        tensor = read(reader, parameter)
        if parameter.parts(bool)[0].name == "embed_tokens.weight":
            assert not reader._ahead
            assert not any(band() is not None for band in bands)
            bands.append(weakref.ref(tensor))
            sizes.append(tensor.nbytes)
        return tensor

    read, bands, sizes = Reader.__call__, [], []
    monkeypatch.setattr(Reader, "__call__", recording)
    with on_host(), core.LLM(hybrid, device="cpu") as llm:
        table, pinned = llm._loop.engine._runner._network._embedding, pinned_of(llm._loop.engine)
        assert table.data_ptr() == pinned().data_ptr()
        assert max(sizes) <= BAND_BYTES < sum(sizes) == pinned().nbytes == table.nbytes
    assert pinned() is None


def test_a_value_beyond_float16_is_refused_in_any_band(editable):
    tensors = take_tensors(editable)
    tensors["model.embed_tokens.weight"][-1, -1] = 7e4
    put_tensors(editable, tensors)
    with on_host(), pytest.raises(core.ArchfitError, match=r"embed_tokens.* beyond float16"):
        core.LLM(editable, device="cpu", dtype="float16")


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", ["off", "mtp"])
def test_graphs_gather_from_the_host(tmp_path, speculation):
    def load():
        llm = core.LLM(tmp_path, speculation=speculation, **SMALL)
        assert llm.selection.memory.graph_sizes
        assert llm.selection.memory.prefill_graph_bytes
        return llm

    write_checkpoint("wide_hybrid", tmp_path, tie_word_embeddings=False)
    add_draft_head(tmp_path)
    require_the_same_results(load)


@pytest.mark.gpu
def test_the_device_never_holds_the_table(tmp_path):
    config = {
        "model_type": "llama",
        "vocab_size": 262144,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 1,
        "num_attention_heads": 16,
    }
    keywords = SMALL | {"model": write_config(tmp_path, config)}
    needed = core.select_backends(**keywords).memory.needed_bytes
    selection = core.select_backends(**keywords, memory_limit=needed - 512 * MiB)
    assert selection.memory.host_embedding_bytes == 1024 * MiB
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    weights = random_weights(selection.device.torch_device)
    with contextlib.closing(Engine(selection, selection.model, weights)) as engine:
        pinned = pinned_of(engine)
        logits = torch.cat([engine.logits([token]) for token in (0, 131072, 262143)])
    assert logits.isfinite().all()
    assert logits.abs().amax(1).min() > 0  # Rows that never arrived would be zeros.
    peak = torch.cuda.max_memory_reserved() - before
    assert peak <= selection.memory.planned_bytes - CONTEXT_BYTES < selection.memory.weight_bytes
    assert pinned() is None
