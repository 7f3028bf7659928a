"""However a checkpoint's files are laid out, it gives the same logits."""

import json

import pytest
import torch

import core
from core.checkpoint.header import read_header
from support.files import (
    INDEX,
    SINGLE,
    join,
    move_to_hub_cache,
    put_index,
    put_shards,
    put_tensors,
    split,
    take_tensors,
)
from support.models import edit_json, write_tokenizer

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def logits(model):
    return core.LLM(model, device="cpu", max_context=16).logits([1, 2, 3])


@pytest.fixture(scope="module")
def expected(tiny):
    return logits(tiny("qwen3")[0])


@pytest.mark.parametrize(
    "names",
    [
        ["model-00001-of-00001.safetensors"],
        [f"model.safetensors-0000{number}-of-00003.safetensors" for number in (1, 2, 3)],
        ["weights/a.safetensors", "./b..safetensors"],
        ["часть 1.safetensors", "模型\u30002.safetensors"],
    ],
    ids=["one", "three", "subfolder", "scripts"],
)
def test_shards(editable, expected, names):
    put_shards(editable, take_tensors(editable), names)
    assert torch.equal(logits(editable), expected)


def test_a_path_with_spaces_glob_marks_and_other_scripts(editable, expected):
    write_tokenizer(editable)
    folder = editable.rename(editable.with_name("мои модели [模型] *"))
    assert torch.equal(logits(str(folder)), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_writes_it(editable, expected, encoding):
    put_shards(editable, take_tensors(editable))
    for file in editable.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert torch.equal(logits(editable), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_and_its_chat_template_as_windows_writes_them(editable, expected, encoding):
    write_tokenizer(editable)
    for name, text in {
        "tokenizer.json": (editable / "tokenizer.json").read_text("utf-8"),
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "TokenizersBackend", "eos_token": "▁w3"}, ensure_ascii=False
        ),
        "special_tokens_map.json": '{"bos_token": "▁w1"}',
        "chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}\n",
    }.items():
        (editable / name).write_text(text, encoding, newline="\r\n")
    with core.LLM(editable, device="cpu") as llm:
        for prompt in ("w1 w2 w3", [{"role": "user", "content": "w2"}]):
            assert torch.equal(llm.logits(prompt), expected)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_hubs_cache_works_offline_and_without_warnings(
    editable, expected, tmp_path, monkeypatch, caplog, is_sharded
):
    if is_sharded:
        put_shards(editable, take_tensors(editable))
    snapshot = move_to_hub_cache(editable, tmp_path / "hub", monkeypatch)
    assert torch.equal(logits(snapshot), expected)
    assert torch.equal(logits("some/model"), expected)
    assert not caplog.records


def test_a_lone_file_comes_before_an_index_and_the_configs_choice_before_both(editable, expected):
    tensors = take_tensors(editable)
    stale = {key: tensor * 2 for key, tensor in tensors.items()}
    put_tensors(editable, tensors)
    put_shards(editable, stale)
    assert torch.equal(logits(editable), expected)
    (editable / SINGLE).rename(editable / "ema.safetensors")
    put_tensors(editable, stale)
    edit_json(editable / "config.json", transformers_weights="ema.safetensors")
    assert torch.equal(logits(editable), expected)


def test_an_index_need_only_name_the_files(editable, expected):
    put_shards(editable, take_tensors(editable))
    put_index(editable, {"gone": "a.safetensors", HEAD: "b.safetensors", "x": "./b.safetensors"})
    assert torch.equal(logits(editable), expected)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_unrelated_files(editable, expected, is_sharded):
    if is_sharded:
        put_shards(editable, take_tensors(editable))
    for name in ("consolidated.safetensors", "adapter_model.safetensors"):
        put_tensors(editable, {HEAD: torch.zeros(200, 128)}, name)
    for name in ("README.md", "pytorch_model.bin", "params.json", f"._{SINGLE}", f"._{INDEX}"):
        (editable / name).write_bytes(b"\0\5\x16\7")
    (editable / "original").mkdir()
    (editable / "old.safetensors").symlink_to("gone")
    assert torch.equal(logits(editable), expected)


@pytest.mark.parametrize(
    ("prefix", "head"),
    [("", ""), ("model.language_model.", ""), ("language_model.model.", "language_model.")],
)
def test_prefixes(editable, expected, prefix, head):
    tensors = {
        key.replace("model.", prefix): value for key, value in take_tensors(editable).items()
    }
    tensors[head + HEAD] = tensors.pop(HEAD)
    put_tensors(editable, tensors)
    assert torch.equal(logits(editable), expected)


def test_tensors_that_text_generation_does_not_need(editable, expected):
    towers = ("visual", "model.visual", "model.language_model.visual", "vision_tower")
    in_attention = """
        rotary_emb.inv_freq rotary_emb.original_inv_freq rotary_emb.cos_cached rotary_emb.sin_cached
        k_scale v_scale q_scale kv_scale k_zero_point attn.k_scale prob_output_scale
        k_proj.k_scale v_proj.v_scale k_proj.k_bias v_proj.v_bias k_proj.output_scale
        o_proj.input_scale o_proj.input_global_scale o_proj.weight_shape
    """
    extra = {f"model.layers.1.self_attn.{name}": torch.ones(()) for name in in_attention.split()}
    extra |= {f"{tower}.blocks.{i}.norm1.weight": torch.ones(3) for i, tower in enumerate(towers)}
    extra |= {"model.rotary_emb.inv_freq": torch.ones(32), "model.mtp.fc.weight": torch.ones(0, 4)}
    for dtype in (torch.bool, torch.int16, torch.int64, torch.float64, torch.float8_e5m2):
        extra[f"mtp.layers.0.{dtype}"] = torch.ones(3).to(dtype)
    put_tensors(editable, take_tensors(editable) | extra)
    assert torch.equal(logits(editable), expected)


def test_a_draft_head_or_vision_tower_that_is_stored_twice(editable, expected):
    weight_map = put_shards(editable, take_tensors(editable))
    for name, tower in (("old", "model.language_model.visual"), ("new", "model.visual")):
        put_tensors(editable, {f"{m}.fc.weight": torch.ones(3) for m in ("mtp", tower)}, name)
        weight_map[f"{tower}.fc.weight"] = name
    put_index(editable, weight_map)
    assert torch.equal(logits(editable), expected)


def test_tensors_in_any_order_and_at_odd_offsets(editable, expected):
    header, data = split((editable / SINGLE).read_bytes())
    del header["__metadata__"]
    for description in header.values():
        description["data_offsets"] = [offset + 1 for offset in description["data_offsets"]]
    header["mtp.codes"] = {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}
    text = json.dumps(dict(reversed(header.items()))).encode()
    (editable / SINGLE).write_bytes(join(text + b" " * (len(text) % 2), b"\0" + data))
    assert torch.equal(logits(editable), expected)


@pytest.mark.parametrize("start", [b"\x80\x02", b"\x80\x04", b"\n<", b"\0\1"], ids=repr)
def test_a_headers_length_is_not_taken_for_another_formats_signature(tmp_path, start):
    header = json.dumps({"a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}).encode()
    (tmp_path / SINGLE).write_bytes(join(header.ljust(int.from_bytes(start, "little")), b"\1"))
    assert [entry.key for entry in read_header(tmp_path / SINGLE)] == ["a"]


def test_float32_vectors_among_bfloat16_matrices(editable):
    mixed = {k: v.bfloat16() if v.dim() > 1 else v for k, v in take_tensors(editable).items()}
    put_tensors(editable, {key: value.float() for key, value in mixed.items()})
    expected = logits(editable)
    put_tensors(editable, mixed)
    assert torch.equal(logits(editable), expected)


@pytest.mark.parametrize(
    "stored",
    [
        {EMBEDDING: torch.float32},
        {HEAD: torch.float32},
        {EMBEDDING: torch.float32, HEAD: torch.float32},
        {EMBEDDING: torch.bfloat16, HEAD: torch.float32},
        {EMBEDDING: torch.float32, HEAD: torch.bfloat16},
    ],
    ids=str,
)
def test_a_tied_head_under_either_name_or_both(editable, stored):
    tensors = take_tensors(editable)
    shared = tensors.pop(EMBEDDING).bfloat16().float()
    put_tensors(editable, tensors | {EMBEDDING: shared, HEAD: shared.clone()})
    expected = logits(editable)
    del tensors[HEAD]
    edit_json(editable / "config.json", tie_word_embeddings=True)
    put_tensors(editable, tensors | {k: shared.to(dtype, copy=True) for k, dtype in stored.items()})
    assert torch.equal(logits(editable), expected)
