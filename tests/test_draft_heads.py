"""Finding a checkpoint's draft head, and reading it as it is stored."""

import io
import json
import re
import shutil
import sys

import attrs
import pytest
import torch
from safetensors.torch import load_file, save_file

import core
from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.models import Attention, Decoder, Mlp
from core.models.layers import layers_of
from core.ops import Norm
from core.ops.load import ReferenceLoad
from support.hub import MODEL, hub  # noqa: F401
from support.models import (
    FOUR_B,
    add_draft_head,
    edit_json,
    head_copy,
    write_config,
    write_tokenizer,
)
from support.writers import MORE_WRITERS, WRITERS, edit_tensors

DENSE, MOE = "qwen3_5_text", "qwen3_5_moe_text"
FC, QUERY, UP = "mtp.fc", "mtp.layers.0.self_attn.q_proj", "mtp.layers.0.mlp.up_proj"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def grafted(tiny, tmp_path):
    def graft(family=DENSE, **keywords):
        folder = shutil.copytree(tiny(family)[0], tmp_path / "model")
        return folder, add_draft_head(folder, **keywords)

    return graft


def plan(folder, speculation="mtp", **keywords):
    return core.select_backends(folder, **{"device": "cpu"} | keywords, speculation=speculation)


def reader(model):
    return Reader(CheckpointTensors(model.repository), ReferenceLoad(), torch.device("cpu"))


def matrix(model, layer, field="weight"):
    return layer.weights[field].read(reader(model)).dequantize()


def check(model):
    CheckpointTensors(model.repository).check(model.parameters)


def formats(selection):
    layers = layers_of(selection.model.draft_head)
    return {each.name: each.request.format for each in layers if each.request.weight_format}


@pytest.mark.parametrize("prefix", ["", "model.", "model.language_model."])
def test_every_tensor_of_the_head_is_read_into_its_place(grafted, prefix):
    folder, stored = grafted(prefix=prefix)
    model = plan(folder).model
    head, read = model.draft_head, reader(model)
    check(model)
    parts = [part for each in model.parameters for part in each.parts(stored.__contains__)]
    assert {part.name for part in parts if part.name.startswith("mtp.")} == set(stored)
    halves = stored["mtp.fc.weight"].chunk(2, dim=1)
    for half, source in zip(halves, ("embedding", "hidden"), strict=True):
        layer = getattr(head, f"from_{source}")
        assert torch.equal(matrix(model, layer), half)
        assert torch.equal(read(layer.weights["norm"]), stored[f"mtp.pre_fc_norm_{source}.weight"])
        assert (layer.request.norm, layer.request.residual) == (head.norm, source == "hidden")
    assert torch.equal(read(head.gain), stored["mtp.norm.weight"])
    final = load_file(folder / "model.safetensors")["model.norm.weight"]
    assert torch.equal(read(head.final_gain), final)
    assert model.head.request.norm is None
    assert model.parameters[-2:] == [head.gain, model.embedding]
    assert head.append == attrs.evolve(head.attention.mix.request, window=1)


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_are_stored_one_by_one_or_stacked(grafted, stacked):
    folder, stored = grafted(MOE, stacked=stacked)
    model, experts = plan(folder).model, "mtp.layers.0.mlp.experts"
    check(model)
    down = matrix(model, model.draft_head.feed_forward.experts, "down")[4]
    last = stored[f"{experts}.down_proj"][4] if stacked else stored[f"{experts}.4.down_proj.weight"]
    assert torch.equal(down, last)


def test_a_rank_has_all_of_fc_and_its_part_of_the_rest(grafted):
    folder, stored = grafted()
    with head_copy(True):
        model = plan(folder, tensor_parallel=2).model
    head = model.draft_head
    assert torch.equal(matrix(model, head.from_hidden), stored["mtp.fc.weight"][:, 128:])
    down = stored["mtp.layers.0.mlp.down_proj.weight"]
    assert torch.equal(matrix(model, head.feed_forward.down), down[:, :96])
    assert (head.append.heads, head.output.out_features) == (2, model.head.request.out_features)


def strip(tensors):
    for name in [name for name in tensors if name.startswith("mtp.")]:
        del tensors[name]


DAMAGE = {
    "lacks the tensor mtp.fc.weight": strip,
    "lacks the tensor mtp.norm.weight": lambda tensors: tensors.pop("mtp.norm.weight"),
    f"{UP}.weight has shape .3, 3.": lambda t: t.update({f"{UP}.weight": torch.ones(3, 3)}),
    f"{UP}.weight is I8": lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].char()}),
    "mtp.norm.weight is stored twice": lambda t: t.update({"model.mtp.norm.weight": torch.ones(1)}),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_head_is_an_error_only_if_it_was_asked_for(grafted, reason):
    folder, _ = grafted()
    edit_tensors(folder, DAMAGE[reason])
    with pytest.raises(core.ArchfitError, match=f'speculation="mtp" cannot be used: .*{reason}'):
        plan(folder)
    for mode in ("off", "ngram", "auto"):
        check((selection := plan(folder, mode)).model)
    assert selection.model.speculation.drafter == "ngram"
    assert "mtp." in selection.to_dict()["speculation"]["passed_over"]["mtp"]


def test_a_head_with_an_embedding_of_its_own_is_passed_over(grafted):
    folder, _ = grafted()
    edit_json(folder / "config.json", mtp_use_dedicated_embeddings=True)
    assert plan(folder, "auto").model.speculation.drafter == "ngram"


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        (f"{FC}.weight", torch.full((128, 256), 1e6), ["--dtype", "float16"]),
        ("mtp.layers.0.self_attn.k_scale", torch.zeros(()), ["--kv-dtype", "fp8"]),
    ],
)
def test_a_chat_goes_on_without_a_head_whose_values_are_damaged(
    grafted, archfit, monkeypatch, name, value, options
):
    folder, _ = grafted()
    write_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    edit_tensors(folder, lambda tensors: tensors.update({name: value}))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"w1 w2\n")))
    chat = ["chat", folder, "--device", "cpu", "--max-context", 16, *options]

    status, reply, log = archfit(*chat)
    assert (status, bool(reply.strip())) == (0, True)
    assert re.search(f"loading again without drafts: .*{name}", log)

    status, _, log = archfit(*chat, "--speculation", "mtp")
    assert (status, 'which speculation="ngram" and "off" do not read' in log) == (2, True)


@pytest.mark.parametrize("family", [DENSE, "qwen3"])
def test_a_config_without_a_head(tiny, family):
    with pytest.raises(core.ArchfitError, match=f"the family {family} has no draft head"):
        plan(tiny(family)[0])


def quantize_in_place(folder, write, modules):
    """Gives the values that each module's tensors then stand for."""
    values = {}

    def edit(tensors):
        for module in modules:
            values[module], parts = write(*tensors.pop(f"{module}.weight").shape)
            tensors |= {f"{module}.{key}": part.contiguous() for key, part in parts.items()}

    edit_tensors(folder, edit)
    return values


@pytest.mark.parametrize("is_ignored", [False, True])
@pytest.mark.parametrize("writer", [*WRITERS, "qwen fp8_block"])
def test_the_tensors_say_what_is_quantized_whatever_the_config_lists(grafted, writer, is_ignored):
    (folder, _), (write, settings) = grafted(), (WRITERS | MORE_WRITERS)[writer]
    values = quantize_in_place(folder, write, [FC, QUERY])
    listed = ["linear_attn", *["mtp"] * is_ignored]
    lists = {"ignore": listed, "modules_to_not_convert": listed}
    edit_json(folder / "config.json", quantization_config=settings | lists)
    selection = plan(folder)
    model, head = selection.model, selection.model.draft_head
    quantized = {name for name, kind in formats(selection).items() if kind != "dense"}
    assert quantized == {"mtp.fc (embedding)", "mtp.fc (hidden)", QUERY}
    torch.testing.assert_close(matrix(model, head.from_hidden), values[FC][:, 128:])
    torch.testing.assert_close(matrix(model, head.attention.project[0]), values[QUERY])


def test_quantized_experts_beside_a_dense_router(grafted):
    (folder, stored), (write, settings) = grafted(MOE), WRITERS["modelopt nvfp4"]
    experts = [name.removesuffix(".weight") for name in stored if ".experts." in name]
    quantize_in_place(folder, write, experts)
    edit_json(folder / "config.json", quantization_config=settings)
    found = {name: kind for name, kind in formats(plan(folder)).items() if kind != "dense"}
    assert found == {"mtp.layers.0.mlp.experts": "nvfp4"}
    edit_tensors(folder, lambda tensors: tensors.pop(f"{experts[7]}.weight_scale"))
    with pytest.raises(core.ArchfitError, match=f"lacks the tensor {experts[7]}.weight_scale;"):
        plan(folder)


@pytest.mark.parametrize("module", [None, "layers.0.mlp.down_proj", "mtp.layers.0.mlp.down_proj"])
def test_a_lone_config_has_a_dense_head_unless_it_names_a_part_of_that(tmp_path, module):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    if module:
        layers = {module: {"quant_algo": "NVFP4"}}
        settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    write_config(tmp_path, FOUR_B | {"mtp_num_hidden_layers": 1, "quantization_config": settings})
    found = formats(plan(tmp_path, device="h200"))
    quantized = [name for name, kind in found.items() if kind != "dense"]
    assert quantized == [module] * str(module).startswith("mtp.")


def shard(folder, stored):
    """Move the head to a file of its own, and leave an older copy among the model's tensors."""
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(1)}
    save_file(tensors, folder / "body.safetensors")
    save_file(stored, folder / "head.safetensors")
    files = dict.fromkeys(tensors, "body.safetensors") | dict.fromkeys(stored, "head.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def test_the_index_says_which_copy_of_a_head_counts(grafted):
    folder, stored = grafted()
    shard(folder, stored)
    model = plan(folder).model
    check(model)
    found = matrix(model, model.draft_head.from_embedding)
    assert torch.equal(found, stored["mtp.fc.weight"][:, :128])


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_hub_model_is_planned_from_headers(grafted, hub, is_sharded, is_whole):  # noqa: F811
    folder, stored = grafted()
    if not is_whole:
        edit_tensors(folder, lambda tensors: tensors.pop("mtp.norm.weight"))
        del stored["mtp.norm.weight"]
    if is_sharded:
        shard(folder, stored)
    hub.push(folder)
    model = plan(MODEL, "auto").model
    assert model.speculation.drafter == ("mtp" if is_whole else "ngram")
    assert not list(model.repository.folder.glob("*.safetensors"))
    assert "body.safetensors" not in hub.asked


def test_a_family_cannot_declare_a_draft_layer_that_would_not_run():
    attention, mlp = Attention(heads=2, kv_heads=1, head_dim=8, rope=None), Mlp(inner=8)
    for layer in ((mlp, attention), (attention,), (attrs.evolve(attention, window=4), mlp)):
        with pytest.raises(TypeError, match="a draft_layer is an Attention without a window"):
            Decoder(hidden=8, vocabulary=8, layers=[[mlp]], norm=Norm(1e-6), draft_layer=layer)
