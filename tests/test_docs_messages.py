"""Each message under Troubleshooting is provoked or, if that takes a GPU or a child, looked up."""

import ast
import functools
import inspect
import math
import os
from types import SimpleNamespace

import attrs
import pytest
import torch
from safetensors.torch import load_file, save_file

import core
from core.device import PROFILES, detect, runtime
from support import ROOT
from support.fake_plugins import offering
from support.manual import Page, quotes, spans
from support.models import edit_json, write_tokenizer

ROWS = Page.at("docs/troubleshooting.md").rows("message")
MESSAGES = [message for row in ROWS for message in spans(row["message"])]
MOE = ROOT / "benchmarks/configs/Qwen3-30B-A3B"


def plan(model=None, device="cpu", **keywords):
    return core.select_backends(model, device=device, **keywords)


def load(model):
    return core.LLM(model, device="cpu")


def old_driver(monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    return runtime.obstacle(PROFILES["a100"], driver_cuda=12)


def no_driver(monkeypatch):
    def fail(flags):
        raise RuntimeError

    monkeypatch.setattr(detect, "cuda", SimpleNamespace(cuInit=fail))
    plan(device="cuda")


def no_bindings(monkeypatch):
    monkeypatch.setattr(detect, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    plan(device=None)


def no_plugins(monkeypatch):
    monkeypatch.setattr("core.discovery.plugins._entry_points", dict)
    plan(device="h100")


def bare_machine(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("core.discovery.toolchain._PYTHON_H", "")
    monkeypatch.setattr("core.cuda.compiler.version", lambda: None)
    plan(device=attrs.evolve(PROFILES["h100"], index=0), verify="never", tuning="off")


def small_host(monkeypatch):
    monkeypatch.setattr("core.planning.shortage.available_host_bytes", lambda: 2**30)
    here = attrs.evolve(PROFILES["rtx4090"], index=0)
    plan(MOE, here, verify="never", force={"moe": "reference"})


def unwritable_cache(plug, trials, editable, monkeypatch):
    monkeypatch.setenv("ARCHFIT_CACHE_DIR", str(editable / "config.json"))
    plug("untested", offering("backend(tested_on=[])"))
    plan(editable)


def broken_plugin(plug):
    plug("bad", "import absent")
    plan()


def greedy_kernel(plug, editable):
    greedy = "def greedy(*_):\n    import torch\n    raise torch.OutOfMemoryError\n"
    plug("greedy", greedy + offering("backend(build=lambda *_: greedy)"))
    load(editable).logits([1])


def configured(**changes):
    def provoke(editable):
        edit_json(editable / "config.json", **changes)
        plan(editable)

    return provoke


def lfs_pointer(editable):
    (editable / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    load(editable)


def truncated(editable):
    os.truncate(editable / "model.safetensors", 100_000)
    load(editable)


def no_weights(editable):
    (editable / "model.safetensors").unlink()
    load(editable)


def adapter(editable):
    (editable / "adapter_config.json").write_text("{}")
    load(editable)


def chat_with_a_base_model(editable):
    write_tokenizer(editable)
    load(editable).generate([{"role": "user", "content": "w1"}])


def damaged_weights(editable):
    file = editable / "model.safetensors"
    save_file({name: tensor * math.nan for name, tensor in load_file(file).items()}, file)
    load(editable).generate([1])


def every_token_banned(editable):
    llm = load(editable)
    banned = dict.fromkeys(range(llm.selection.model.vocabulary), -math.inf)
    llm.generate([1], logit_bias=banned)


def faulty_kernel(plug, editable):
    plug("faulty", offering("backend(build=lambda *_: lambda *_: 1 / 0)"))
    load(editable).generate([1])


def as_in_a_fork(editable, monkeypatch):
    """tests/test_loop.py forks for real."""
    with load(editable) as llm, monkeypatch.context() as patch:
        patch.setattr("core.engine.feed.os", SimpleNamespace(getpid=os.getppid))
        llm.generate([1])


MISTAKES = {
    "cannot run on": old_driver,
    "running on the CPU": no_bindings,
    "no NVIDIA driver": no_driver,
    "only a description": lambda editable: core.LLM(editable, device="h100"),
    "has no bfloat16": lambda: plan(device="v100", dtype="bfloat16"),
    "cannot be kept": unwritable_cache,
    "falls back": lambda: plan(device="v100", dtype="float32"),
    "no plugin offers": no_plugins,
    "C compiler": bare_machine,
    "Python.h": bare_machine,
    "needs NVRTC": bare_machine,
    "without CUDA graphs": lambda: plan(device="v100", dtype="float32"),
    "broken plugin": broken_plugin,
    "cannot force": lambda: plan(force="dence"),
    "was forced": lambda: plan(force="dense"),
    "does not fit on": lambda: plan(MOE, "rtx4090", moe_backend="fused"),
    "not fit in host memory": small_host,
    "moe_pool is": lambda: plan(MOE, "rtx4090", moe_pool="1MiB"),
    "ran out of memory": greedy_kernel,
    "model folder": lambda tmp_path: plan(tmp_path / "absent"),
    "is a file": lambda: plan(MOE / "config.json"),
    "no model.safetensors": no_weights,
    "Git LFS": lfs_pointer,
    "truncated": truncated,
    "cannot be used": lambda: plan(MOE, speculation="mtp"),
    "model family": configured(model_type="gpt2"),
    "quant_method": configured(quantization_config={"quant_method": "hqq"}),
    "sliding window": configured(model_type="llama", sliding_window=16, use_sliding_window=None),
    "the context of": lambda editable: load(editable).generate([1] * 300),
    "no tokenizer.json": lambda editable: load(editable).generate("text"),
    "characters, and": lambda editable: load(editable).generate("a" * 10**7),
    "LoRA": adapter,
    "no chat template": chat_with_a_base_model,
    "not finite": damaged_weights,
    "allow no token": every_token_banned,
    "engine failed": faulty_kernel,
    "process that loaded": as_in_a_fork,
}
"""By a piece of the message. Their parameters are fixtures."""

PROVOKED = {m: mistake for m in MESSAGES for piece, mistake in MISTAKES.items() if piece in m}


def test_every_mistake_has_one_entry():
    assert {p: sum(p in m for m in MESSAGES) for p in MISTAKES} == dict.fromkeys(MISTAKES, 1)


@pytest.mark.parametrize("message", PROVOKED)
def test_a_mistake_gives_its_message(message, request, caplog):
    mistake = PROVOKED[message]
    try:
        said = mistake(*map(request.getfixturevalue, inspect.signature(mistake).parameters))
    except core.ArchfitError as error:
        said = error
    lines = [str(said), *caplog.messages]
    assert any(quotes(message, line) for line in lines), lines


@functools.cache
def strings_of(file):
    """With a gap for each field of an f-string."""

    def text(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(map(text, node.values))
        return str(node.value) if isinstance(node, ast.Constant) else "{}"

    nodes = ast.walk(ast.parse(file.read_text()))
    return [text(node) for node in nodes if isinstance(node, ast.JoinedStr | ast.Constant)]


@pytest.mark.parametrize("message", [m for m in MESSAGES if m not in PROVOKED])
def test_the_source_has_the_other_messages(message):
    files = [*ROOT.glob("core/**/*.py"), *ROOT.glob("plugins/*/archfit_*/**/*.py")]
    assert any(quotes(message, text) for file in files for text in strings_of(file))
