"""`load`: checkpoints of every format as transformers models."""

import gc
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from core import ArchfitError, Device
from core.integrations import transformers as hf
from support import described_gpu, needs_shared, relative_error
from support.acceptance import SUPPORTED, acceptance
from support.integration import generated, logits_in_steps, padded_batch, plugins_of
from support.models import OTHER_CONFIGS, edit_json, oracle_logits, random_tokens
from support.writers import WRITERS, edit_tensors, quantize_checkpoint

ACCEPTED = [folder.name for folder in SUPPORTED]
ONLY_IN_TRANSFORMERS = ["gemma3-bf16", "phi3-bf16", "qwen3_next-bf16"]


def require_same_logits(model, oracle):
    tokens = random_tokens(20)
    assert relative_error(oracle_logits(model, tokens), oracle_logits(oracle, tokens)) < 1e-5


@needs_shared
@pytest.mark.parametrize("name", ACCEPTED + ONLY_IN_TRANSFORMERS)
def test_acceptance_checkpoints_in_float32(name):
    folder, tokens, expected, _ = acceptance(name)
    model = hf.load(folder, device="cpu", dtype="float32")
    assert relative_error(logits_in_steps(model, tokens, [90, 91]), expected) < 1e-4


@needs_shared
@pytest.mark.gpu
@pytest.mark.parametrize("name", ACCEPTED)
def test_acceptance_checkpoints_through_the_plugins(name):
    folder, tokens, expected, floor = acceptance(name)
    # FP4 tensor cores would round the activations, which `expected` does not.
    force = {"gemm": "nvfp4.weight_only"} if "nvfp4" in name else None
    model = hf.load(folder, force=force, tuning="off")
    assert "reference" not in plugins_of(model)
    assert not any("reference" in reason for reason in hf.apply(model).left.values())
    for cuts in ([], range(1, len(tokens))):
        assert relative_error(logits_in_steps(model, tokens, cuts), expected) < 2 * floor


@pytest.mark.gpu
@pytest.mark.parametrize("writer", ["autoawq int4", "modelopt nvfp4"])
@pytest.mark.parametrize("family", ["wide_llama", "wide_moe"])
def test_weights_stay_4_bit_on_a_gpu(tmp_path, family, writer):
    oracle = quantize_checkpoint(family, tmp_path, writer, ["lm_head"])
    in_16_bits = 2 * sum(parameter.numel() for parameter in oracle.parameters())

    def taken():
        torch.cuda.synchronize()
        gc.collect()
        return torch.cuda.memory_allocated()

    generated(hf.load(tmp_path, tuning="off"), padded_batch())  # libraries keep workspaces
    before = taken()
    model = hf.load(tmp_path, tuning="off")
    generated(model, padded_batch())
    assert "reference" not in plugins_of(model)
    assert 0.25 < (taken() - before) / in_16_bits < 0.4
    del model
    assert taken() - before < 0.01 * in_16_bits


@pytest.mark.parametrize("family", ["granitemoe", "qwen2", *OTHER_CONFIGS])
def test_other_families_and_their_renamed_tensors(tiny, family):
    folder, oracle = tiny(family)
    model = hf.load(folder, device="cpu")
    assert type(model) is type(oracle)
    require_same_logits(model, oracle)


@pytest.mark.parametrize(
    ("family", "writer"),
    [
        *(("llama", writer) for writer in WRITERS),
        ("phi3", "autoawq int4"),
        ("gemma3_text", "modelopt nvfp4"),
        ("mixtral", "autoawq int4"),
        ("qwen3_next", "compressed-tensors nvfp4"),
    ],
)
def test_quantized_checkpoints(tmp_path, family, writer):
    oracle = quantize_checkpoint(family, tmp_path, writer, ["layers.1.self_attn.o_proj"])
    model = hf.load(tmp_path, device="cpu")
    require_same_logits(model, oracle)
    formats = {request.weight_format for request in hf.apply(model).selection.choices}
    assert writer.split()[1] in formats
    kept = [name for name, p in model.named_parameters() if "_proj" in name and p.dim() > 1]
    assert [name for name in kept if "in_proj" not in name] == [
        "model.layers.1.self_attn.o_proj.weight"
    ]


def test_a_quantized_layer_says_why_it_has_no_weight(tmp_path):
    quantize_checkpoint("llama", tmp_path, "autoawq int4", [])
    layer = hf.load(tmp_path, device="cpu", dtype="auto").model.layers[0].mlp.up_proj
    assert not hasattr(layer, "weight")
    with pytest.raises(ArchfitError, match="must be stored unquantized"):
        layer.weight @ torch.ones(128)
    with pytest.raises(ArchfitError, match="cannot be saved"):
        layer.state_dict()


def test_threads_take_turns_at_offloaded_experts(tiny, placement):
    placement()
    folder, oracle = tiny("mixtral")
    model = hf.load(folder, device="cpu", moe_backend="offload")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: require_same_logits(model, oracle), range(24)))
    assert hf.apply(model).selection.traffic().misses


def test_configs_as_people_save_them(editable, tiny):
    config = editable / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    (editable / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    model = hf.load(editable, device="cpu")
    require_same_logits(model, tiny("qwen3")[1])
    assert model.generate(torch.tensor([[1]])).shape == (1, 4)


def test_a_tied_head_that_is_stored_too(tiny, tmp_path):
    source, oracle = tiny("qwen2")
    folder = shutil.copytree(source, tmp_path / "model")
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": oracle.lm_head.weight.clone()}))
    model = hf.load(folder, device="cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].neg_())
    with pytest.raises(ArchfitError, match=r"lm_head\.weight differs from model\.embed_tokens"):
        hf.load(folder, device="cpu")


def config_with(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors_with(edit):
    return lambda folder: edit_tensors(folder, edit)


DAMAGE = {
    "lacks the tensor norm.weight": tensors_with(lambda t: t.pop("model.norm.weight")),
    "gives no place, such as extra": tensors_with(lambda t: t.update(extra=torch.ones(1))),
    "but the config calls for": config_with(intermediate_size=64),
    "no family 'mine', and remote code is never run": config_with(model_type="mine"),
    "has no causal language model": config_with(model_type="vit"),
    "transformers cannot build": config_with(hidden_act="nothing"),
    "the limit is 1024": config_with(num_hidden_layers=10**9),
    "'hqq' is not supported": config_with(quantization_config={"quant_method": "hqq"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused(editable, message):
    DAMAGE[message](editable)
    with pytest.raises(ArchfitError, match=message):
        hf.load(editable, device="cpu")


def test_quantized_experts_that_no_backend_computes_are_refused(tmp_path):
    quantize_checkpoint("olmoe", tmp_path, "autoawq int4", [])
    with pytest.raises(ArchfitError, match=r"experts is quantized, but .* not silu"):
        hf.load(tmp_path, device="cpu")


def test_weights_that_do_not_fit_are_refused_before_any_is_read(tiny):
    folder, oracle = tiny("mixtral")
    weights = sum(parameter.nbytes for parameter in oracle.parameters())
    hf.load(folder, device=Device(name="cpu", capability=None, total_bytes=weights))
    with pytest.raises(ArchfitError, match="does not fit on cpu: its weights take"):
        hf.load(folder, device=Device(name="cpu", capability=None, total_bytes=weights - 1))


def test_a_described_device_is_refused(tiny):
    with pytest.raises(ArchfitError, match="only described"):
        hf.load(tiny("llama")[0], device=described_gpu())
