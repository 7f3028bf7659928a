"""The memory plan."""

import json

import pytest

import core
from core.cli.bench.roofline import step_bytes
from support import ROOT, SHARED, described_gpu, needs_shared
from support.fake_plugins import offering
from support.models import FOUR_B, write_config

GiB = 2**30


@pytest.fixture
def plan(tmp_path):
    folder = write_config(tmp_path, FOUR_B)
    return lambda **keywords: core.select_backends(folder, device=described_gpu(), **keywords)


def test_the_4b_shape_fits_11_gib_with_default_settings(plan):
    selection = plan(memory_limit="11GiB")
    memory = selection.memory
    assert selection.cuda_graphs
    assert memory.weight_bytes / GiB == pytest.approx(7.83, abs=0.005)
    assert memory.parts["KV cache"] == 4096 * 32 * 1024
    assert memory.parts["recurrent state"] == memory.max_batch * 49.5 * 2**20
    assert memory.needed_bytes <= memory.planned_bytes <= memory.available_bytes == 11 * GiB


@pytest.mark.parametrize("tied", [False, True])
def test_a_backends_own_layout_counts_for_every_layer(plug, tmp_path, tied):
    padded = """backend(
        options={"padding": core.Option([0, 100])},
        weight_bytes=lambda r, device, padding: 2 * r.in_features * r.out_features + padding,
    )"""
    plug("padded", offering(padded))
    folder = write_config(tmp_path, FOUR_B | {"tie_word_embeddings": tied})
    as_read, packed = (
        core.select_backends(folder, device=described_gpu(), **keywords)
        for keywords in ({"force": "reference"}, {"options": {"padded": {"padding": 100}}})
    )
    gemms = sum(layer.request.op == "gemm" for layer in packed.model.layers)
    copy = tied * packed.model.embedding.nbytes
    assert packed.memory.weight_bytes == as_read.memory.weight_bytes + 100 * gemms + copy


def tokens_each(selection):
    model = selection.to_dict()["model"]
    return model["kv_tokens"] / model["max_batch"]


@pytest.mark.parametrize("limit", ["9.6GiB", "10GiB", "11GiB", "11.7GiB"])
def test_max_batch_is_the_largest_that_leaves_each_sequence_1024_tokens(plan, limit):
    selection = plan(memory_limit=limit)
    batch = selection.memory.max_batch
    assert 1 < batch < 32
    assert tokens_each(selection) >= 1024
    if limit != "9.6GiB":  # where no further state fits at all
        assert tokens_each(plan(memory_limit=limit, max_batch=batch + 1)) < 1024


def test_a_short_context_is_all_that_a_sequence_needs(plan):
    selection = plan(memory_limit="11.7GiB", max_context=128)
    assert (selection.memory.max_batch, tokens_each(selection)) == (32, 128)


@needs_shared
@pytest.mark.parametrize("name", ["Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B-NVFP4", "Qwen3-30B-A3B"])
def test_large_models_on_an_rtx_4090_leave_their_sequences_room(name):
    assert tokens_each(core.select_backends(SHARED / "configs" / name, device="rtx4090")) >= 1024


@pytest.mark.parametrize("model", ["Qwen3.5-4B", "Qwen3.5-35B-A3B"])
def test_4_bits_are_advised_exactly_where_their_plan_fits(tmp_path, model):
    def refusal(folder, limit):
        try:
            core.select_backends(folder, device="gb10", memory_limit=limit)
        except core.ArchfitError as error:
            return str(error)

    dense = ROOT / "benchmarks/configs" / model
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    small = write_config(tmp_path, json.loads((dense / "config.json").read_text()) | awq)
    needed = core.select_backends(small, device="gb10", max_batch=1).memory.needed_bytes
    assert refusal(small, needed) is None
    assert "would fit" in refusal(dense, needed)
    assert refusal(small, needed - 1)
    assert "would fit" not in refusal(dense, needed - 1)


def test_a_context_above_the_models_limit_is_lowered_aloud(editable, archfit):
    for asked in (257, 4096):
        (note,) = core.select_backends(editable, device="cpu", max_context=asked).notes
        assert note == f"max_context is lowered from {asked} to 256, which is the model's limit"
    assert not core.select_backends(editable, device="cpu", max_context=256).notes
    assert not core.select_backends(editable, device="cpu").notes
    assert "lowered" in archfit("plan", editable, "--max-context", 4096)[1]
    assert "lowered" not in archfit("plan", editable)[1]


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"memory_limit": "11GiB", "max_batch": 40}, "up to 31 fits. It fits without memory_limit"),
        ({"memory_limit": "9.2GiB"}, "A smaller max_context"),
        ({"memory_limit": "7 GB"}, r"weights alone.* 4-bit checkpoint, with about \d\.\d+ GiB"),
        ({"memory_limit": "3 GB", "dtype": "float32"}, "16-bit dtype halves them. It fits without"),
    ],
)
def test_a_model_that_does_not_fit_is_told_what_would_help(plan, keywords, advice):
    with pytest.raises(core.ArchfitError, match=advice):
        plan(**keywords)


def test_the_pool_stops_at_a_context_per_sequence(plan):
    assert plan().to_dict()["model"]["kv_tokens"] == 32 * 4096
    assert plan(max_batch=3, max_context=160).to_dict()["model"]["kv_tokens"] == 3 * 160


def test_a_decode_steps_bytes(plan):
    selection = plan()
    state = (2 * 48 + 1.5) * 2**20  # the memories in and out, and the rings once
    expected = selection.memory.weight_bytes + (1000 + 24) * 32 * 1024 + 2 * state
    assert step_bytes(selection.model, [1000, 24]) == expected
