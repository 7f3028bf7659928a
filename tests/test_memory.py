"""The memory plan."""

import pytest

import core
from core.cli.bench.roofline import step_bytes
from support import described_gpu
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


def test_max_batch_is_the_largest_that_fits(plan):
    batch = plan(memory_limit=10 * GiB).memory.max_batch
    assert 1 < batch < 32
    with pytest.raises(
        core.ArchfitError, match=r"needs 10\.\d+ GiB.*10\.00 GiB.*smaller max_batch"
    ):
        plan(memory_limit=10 * GiB, max_batch=batch + 1)


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"memory_limit": "11GiB", "max_batch": 40}, "up to 30 fits. It fits without memory_limit"),
        ({"memory_limit": "9.2GiB"}, "A smaller max_context"),
        ({"memory_limit": "7 GB"}, r"weights alone.* 4-bit checkpoint, with about 3\.06 GiB"),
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
