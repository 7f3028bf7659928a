"""A damaged checkpoint is refused with the file's name and the cause."""

import errno
import gc
import io
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch

import core
from core.checkpoint.files import MAX_JSON_BYTES
from core.checkpoint.header import read_header
from core.engine.loading import reading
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

SHARD, NORM = "b.safetensors", "model.norm.weight"
JSON_FILES = ["config.json", INDEX, "generation_config.json", "tokenizer_config.json"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 9\n" % 0


def refuses(model, message):
    with pytest.raises(core.ArchfitError, match=message):
        core.LLM(model, device="cpu")


@pytest.fixture
def sharded(editable):
    put_shards(editable, take_tensors(editable))
    write_tokenizer(editable)
    return editable


@pytest.mark.parametrize("name", [SHARD, "tokenizer.json", "hf_quant_config.json", *JSON_FILES])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (bytes(4096), "starts with zeros"),
        (LFS_POINTER, "is a Git LFS pointer; run `git lfs pull`"),
        (b"\n<!DOCTYPE html><title>404</title>", "is a web page"),
    ],
    ids=["empty", "zeros", "lfs", "html"],
)
def test_what_a_failed_download_leaves(sharded, name, content, message):
    (sharded / name).write_bytes(content)
    refuses(sharded, f"{name} {message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [(LFS_POINTER, "is a Git LFS pointer"), (b"caf\xe9 ", "cannot be read as text")],
    ids=["lfs", "latin-1"],
)
def test_what_is_no_chat_template(sharded, content, message):
    (sharded / "chat_template.jinja").write_bytes(content)
    with pytest.raises(core.ArchfitError, match=rf"chat_template\.jinja {message}"):
        core.LLM(sharded, device="cpu").logits([{"role": "user", "content": "w1"}])


@pytest.mark.parametrize("name", [SHARD, SINGLE, *JSON_FILES])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Path.mkdir, "is a folder"),
        (os.mkfifo, "is a pipe"),
        (lambda path: path.symlink_to("gone"), "is a link to gone, which does not exist"),
        (lambda path: path.symlink_to(path), "cannot be read: Too many levels"),
    ],
    ids=["folder", "pipe", "broken link", "loop"],
)
def test_something_else_in_a_files_place(sharded, name, make, message):
    (sharded / name).unlink(missing_ok=True)
    make(sharded / name)
    refuses(sharded, f"{name} {message}")


@pytest.mark.parametrize("name", [SHARD, "config.json", "tokenizer.json"])
def test_an_unreadable_file(sharded, monkeypatch, name):
    def guarded(path, *arguments, original=Path.open, **keywords):  # chmod does not stop root
        if path.name == name:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", guarded)
    refuses(sharded, f"{name} cannot be read: Permission denied")


def test_a_stop_token_that_is_half_a_character(sharded):
    edit_json(sharded / "tokenizer_config.json", eos_token="\ud800")
    refuses(sharded, "the tokenizer of .* failed")


def test_a_missing_shard(sharded):
    (sharded / SHARD).unlink()
    refuses(sharded, f"has no {SHARD}, a shard that its index lists")


@pytest.mark.parametrize("name", [SHARD, "config.json", "generation_config.json"])
def test_a_blob_that_is_gone_from_the_hubs_cache(sharded, tmp_path, monkeypatch, name):
    snapshot = move_to_hub_cache(sharded, tmp_path / "hub", monkeypatch)
    (snapshot / name).resolve().unlink()
    refuses(snapshot, f"{name} is a link to ../../blobs/.*, which does not exist")
    refuses("some/model", "gave no config.json" if name == "config.json" else f"{name} is a link")


def test_a_file_of_the_wrong_length(editable):
    whole = (editable / SINGLE).read_bytes()
    size, start = len(whole), len(whole) - len(split(whole)[1])
    for content, message in [
        (whole[:-1], f"is truncated: it has {size - 1:,} bytes, and its header calls for {size:,}"),
        (whole[:start], f"is truncated: it has {start:,} bytes, and its header calls for {size:,}"),
        (whole[:99], f"is truncated: it has 99 bytes, and its header alone calls for {start:,}"),
        (whole[:5], "is truncated: it has 5 bytes"),
        (whole + b"\r\n", r"has 2 byte\(s\) after its last tensor"),
    ]:
        (editable / SINGLE).write_bytes(content)
        refuses(editable, f"{SINGLE} {message}")


BAD_JSON = {
    "cut": (b'{"a": 1', "cannot be read as JSON: Expecting"),
    "list": (b"[1, 2]", "must hold a JSON object"),
    "latin-1": (b'{"caf\xe9": 1}', "can't decode byte 0xe9"),
    "deep": (b'{"a":' + b"[" * 200_000, "nested too deeply"),
    "long number": (b'{"a":' + b"9" * 200_000 + b"}", "a number is too long"),
}


@pytest.mark.parametrize("name", [SHARD, "config.json", INDEX])
@pytest.mark.parametrize(("text", "message"), BAD_JSON.values(), ids=BAD_JSON)
def test_bad_json(sharded, name, text, message):
    (sharded / name).write_bytes(join(text) if name == SHARD else text)
    refuses(sharded, f"{name} .*{message}")


@pytest.mark.parametrize("name", [SHARD, INDEX])
def test_a_repeated_key(sharded, name):
    text = b'{"weight_map": {"x": "a", "y": "a", "y": "b"}}'
    (sharded / name).write_bytes(join(text) if name == SHARD else text)
    refuses(sharded, f"{name} has the key 'y' more than once")


@pytest.mark.parametrize("name", [SHARD, "config.json", INDEX])
def test_what_is_over_the_limit_is_not_read(sharded, name):
    with (sharded / name).open("wb") as file:
        file.write((MAX_JSON_BYTES + 1).to_bytes(8, "little") + b"{")
        file.truncate(2 * MAX_JSON_BYTES)
    tracemalloc.start()
    try:
        refuses(sharded, f"{name} .* bytes, and the limit is 100,000,000")
        assert tracemalloc.get_traced_memory()[1] < MAX_JSON_BYTES / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "float32"}, "b has the unknown dtype 'float32'"),
        ({"dtype": ["F32"]}, "b has the unknown dtype"),
        ({"dtype": "F16"}, r"b has 8 bytes, but F16 of shape \[2\] takes 4"),
        ({"dtype": "F4", "shape": [17]}, "b has 8 bytes, but .* takes 68 bits"),
        ({"shape": [2**62, 4]}, "b has 8 bytes, but F32"),
        *(
            ({"shape": shape}, "b has the impossible shape")
            for shape in (2, "2", None, [2.0], [True, 2], [-1, -2], [[2]], [10**999], [1] * 65)
        ),
        *(
            ({"data_offsets": span}, "b has the impossible data_offsets")
            for span in (8, [8], [8, 16, 16], [16, 8], [-8, 0], [8.0, 16], [2**64, 2**64 + 8])
        ),
        ({"data_offsets": [0, 8]}, "b overlaps a"),
        ({"data_offsets": [7, 15]}, "b overlaps a"),
        ({"data_offsets": [9, 17]}, r"the 1 byte\(s\) before b are in no tensor"),
        ({"data_offsets": [2**40, 2**40 + 8]}, "the .* before b are in no tensor"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_description_of_a_tensor(tmp_path, changes, message):
    a = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = {"a": a, "b": a | {"data_offsets": [8, 16]} | changes}
    (tmp_path / SINGLE).write_bytes(join(header, bytes(16)))
    with pytest.raises(core.ArchfitError, match=f"{SINGLE} has a damaged header: {message}"):
        read_header(tmp_path / SINGLE)


@pytest.mark.parametrize("value", [None, 1, "F32", [], {"dtype": "F32", "shape": []}], ids=str)
def test_no_description_of_a_tensor(editable, value):
    (editable / SINGLE).write_bytes(join({"a": value}))
    refuses(editable, f"{SINGLE} has a damaged header: a needs a dtype, a shape and data_offsets")
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, "lacks the tensor norm.weight"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({"model.embed_tokens.weight": None}, "lacks the tensor embed_tokens.weight"),
        ({NORM: torch.ones(2, 64)}, rf"{SINGLE}: norm.weight has shape \[2, 64\], but .* \[128\]"),
        (
            {NORM: torch.ones(128).int()},
            f"{SINGLE}: norm.weight is I32, but the config calls for a plain",
        ),
        ({"norm.weight": torch.ones(128)}, f"stored twice: as {NORM} in .* as norm.weight in"),
    ],
)
def test_a_missing_wrong_or_repeated_tensor(editable, changes, message):
    tensors = take_tensors(editable) | changes
    put_tensors(editable, {key: value for key, value in tensors.items() if value is not None})
    refuses(editable, message)


def test_a_tensor_in_two_shards(editable):
    tensors = take_tensors(editable)
    put_tensors(editable, {NORM: tensors[NORM]}, "c.safetensors")
    put_index(editable, put_shards(editable, tensors) | {NORM: "c.safetensors"})
    refuses(editable, r"stored twice: as .*/[ab]\.safetensors, and as .*/c\.safetensors")


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.self_attn.k_proj.bias",
        "model.layers.0.self_attn.q_bias",
        "model.layers.0.self_attn.k_proj.weight_scale",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.self_attn.rotary_emb.weight",
        "model.layers.0.mlp.up_proj.pre_quant_scale",
        "model.layers.0.mlp.up_proj.output_scale",
        "model.layers.0.mlp.k_scale",
        "model.layers.0.visual.weight",
        "model.layers.2.input_layernorm.weight",
        "model.mtp_gate.weight",
        "input_scale",
        "score.weight",
    ],
)
def test_a_tensor_that_might_matter_is_not_skipped(editable, key):
    put_tensors(editable, take_tensors(editable) | {key: torch.ones(1)})
    refuses(editable, f"no place, such as {key.removeprefix('model.')} in {SINGLE}")


@pytest.mark.parametrize(
    "name", ["../outside", "a/../../outside", "..", "..\\outside", "C:outside", "{parent}/outside"]
)
def test_a_name_outside_the_folder(editable, name):
    (editable / SINGLE).rename(editable.parent / "outside")
    name = name.format(parent=editable.parent)
    put_index(editable, {NORM: name})
    refuses(editable, f"{INDEX} of .* points outside the folder")
    edit_json(editable / "config.json", transformers_weights=name)
    refuses(editable, "config.json of .* points outside the folder")


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        *((empty, f"{INDEX} .* has no weight_map") for empty in (None, {}, [SHARD], SHARD)),
        *(({NORM: name}, f"{INDEX} .* as the file of {NORM}") for name in (None, 1, [SHARD], {})),
        *(({NORM: name}, f"{INDEX} .* in place of a file's") for name in ("", "a\0b", "\ud800")),
        ({NORM: "."}, "is a folder"),
        ({NORM: "x" * 5000}, "xxx cannot be read: File name too long"),
        ({NORM: f"{SHARD}/x"}, f"has no {SHARD}/x, a shard"),
        ({NORM: "config.json"}, "config.json is not a safetensors file"),
        ({NORM: SHARD}, "lacks the tensor"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_index(sharded, weight_map, message):
    put_index(sharded, weight_map)
    refuses(sharded, message)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "which is never loaded, .* save_pretrained"),
        ("model.pt", "which is never loaded, .* save_pretrained"),
        ("consolidated.00.pth", "which is never loaded, .* save_pretrained"),
        ("model-Q4_K_M.gguf", "which is never loaded; take .* at about that size: AWQ"),
        ("model-00001-of-00001.safetensors", "so download the index too, or .* rename it"),
        ("consolidated.safetensors", "so if that is the whole model, .* rename it"),
    ],
)
def test_weights_under_another_name_are_pointed_out(editable, name, message):
    (editable / SINGLE).unlink()
    for unrelated in ("training_args.bin", "optimizer.pt", "adapter_model.safetensors", "._a.bin"):
        (editable / unrelated).touch()
    refuses(editable, f"has no {SINGLE} or {INDEX}; weights are read from safetensors only")
    (editable / name).touch()
    refuses(editable, f"has no {SINGLE} or {INDEX}; it has {name}, {message}")


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_never_run_under_any_name(editable, tmp_path):
    payload, archive = Touch(tmp_path / "ran"), io.BytesIO()
    torch.save(payload, archive)
    for content, kind in [
        (archive.getvalue(), "a zip archive, such as torch.save's pickle"),
        *((pickle.dumps(payload, protocol), "a pickle") for protocol in (2, 4, 5)),
        (b"GGUF\x03\0\0\0", "a GGUF file"),
    ]:
        (editable / SINGLE).write_bytes(content)
        refuses(editable, f"{SINGLE} is {kind}, which is never loaded")
        (editable / SINGLE).rename(editable / "pytorch_model.bin")
        refuses(editable, "pytorch_model.bin, which is never loaded")
        put_index(editable, {NORM: "pytorch_model.bin"})
        refuses(editable, f"pytorch_model.bin is {kind}, which is never loaded")
        (editable / INDEX).unlink()
    assert not payload.path.exists()
    pickle.loads(pickle.dumps(payload))
    assert payload.path.exists()


def test_a_checkpoints_own_code_is_never_run(editable, tmp_path):
    marker = tmp_path / "ran"
    (editable / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Own: ...")
    classes = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForCausalLM"], "custom.Own")
    edit_json(editable / "config.json", auto_map=classes, trust_remote_code=True)
    write_tokenizer(editable)
    edit_json(
        editable / "tokenizer_config.json",
        auto_map={"AutoTokenizer": ["custom.Own", "custom.Own"]},
        tokenizer_class="Own",
        trust_remote_code=True,
        chat_template="{{ messages[0].content }} w2",
    )
    llm = core.LLM(editable, device="cpu")
    assert torch.equal(llm.logits([{"role": "user", "content": "w1"}]), llm.logits([1, 2]))
    edit_json(editable / "config.json", model_type="own")
    refuses(editable, "family 'own' is not supported")
    assert not marker.exists()


def replace(file):
    os.replace(shutil.copy2(file, file.with_suffix(".new")), file)


def overwrite(file):
    file.write_bytes(file.read_bytes())


@pytest.mark.parametrize("change", [replace, overwrite])
def test_a_file_that_changes_during_the_load(sharded, change):
    os.utime(sharded / SHARD, (0, 0))  # a file system's clock may not tick within a test
    selection = core.select_backends(sharded, device="cpu")
    *most, last = selection.model.parameters
    with reading(selection, selection.model) as read:
        for parameter in most:
            read(parameter)
        change(sharded / SHARD)
        with pytest.raises(core.ArchfitError, match=f"{SHARD} changed while it was being loaded"):
            read(last)
