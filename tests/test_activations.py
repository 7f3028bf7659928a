"""What the plan sets aside for a step and for loading, against the tensors that are really live."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import core
from core.units import MiB
from support import ROOT, described_gpu
from support.fake_plugins import offering
from support.models import FOUR_B, write_config

HYBRID = ROOT / "benchmarks/configs/Qwen3.5-27B-NVFP4"


class LiveBytes(TorchDispatchMode):
    """Counts the storages that are made in its block, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for storage in storages(result) - storages((arguments, keywords)):
            self.sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def storages(values):
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_a_full_step_stays_within_its_part(tiny, family):
    with core.LLM(tiny(family)[0], device="cpu", max_batch=1, max_step_tokens=128) as llm:
        with LiveBytes() as live:
            llm._loop.engine.logits([1] * 128)
        assert 128 * 128 * 4 < live.peak <= llm.selection.memory.parts["activations"]


def test_repacking_the_head_counts_neither_for_steps_nor_beside_the_other_weights(plug, tmp_path):
    def parts(tied, repacking):
        folder = write_config(tmp_path, FOUR_B | {"tie_word_embeddings": tied})
        keywords = {"max_batch": 1, "force": {"gemm": f"packing.{repacking}"}}
        return core.select_backends(folder, device=described_gpu(), **keywords).memory.parts

    packed = "weight_bytes=lambda request, device: request.record_bytes"
    for_head = "workspace=lambda request, device: 2**31 * (request.out_features > 200_000)"
    both = f"backend(name='lean', {packed}), backend(name='greedy', {packed}, {for_head})"
    plug("packing", offering(both))
    assert parts(False, "greedy") == parts(False, "lean")
    greedy, lean = parts(True, "greedy"), parts(True, "lean")  # A tied head is built last.
    assert greedy["activations"] == lean["activations"]
    assert greedy["loading"] > 1024 * MiB > lean["loading"]


def test_a_product_before_swiglu_counts_unless_the_backend_fuses_it(plug, tmp_path):
    def activations(name):
        keywords = {"device": described_gpu(), "force": {"gemm": f"plain.{name}"}}
        return core.select_backends(folder, **keywords).memory.parts["activations"]

    folder = write_config(tmp_path, FOUR_B | {"intermediate_size": 32768})
    plug("plain", offering("backend(name='wrapped', fused=False), backend(name='own', fused=True)"))
    assert activations("wrapped") - activations("own") == 2 * 2048 * (2 * 32768) * 2


def test_the_27b_gets_room_for_its_dequantized_mlp_and_little_more():
    selection = core.select_backends(HYBRID, device="rtx4090", max_batch=1)
    stream, weight, product = 2048 * 5120, 34816 * 5120, 2048 * 34816
    live = 2 * (2 * stream + weight + product + product // 2)
    assert 1.3 * live < selection.memory.parts["activations"] < 1.5 * live
