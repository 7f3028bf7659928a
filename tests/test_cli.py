import json
import subprocess
from importlib import metadata

import pytest
import typer
from safetensors.torch import load_file, save_file

import core
from core.cli.app import app
from support import ROOT
from support.fake_plugins import offering
from support.models import edit_json, write_tokenizer


def test_plan_as_text_and_as_json(archfit, hybrid):
    options = ["--device", "cpu", "--max-batch", 3, "--memory-limit", "1GiB", "--dtype", "bf16"]
    status, out, _ = archfit("plan", hybrid, *options)
    assert status == 0
    assert "not gdn.packed: needs sm_70 or later, not cpu" in out
    assert "2 x linear_attn\n" in out
    plan = json.loads(archfit("plan", hybrid, *options, "--json", "--force", "moe=reference")[1])
    keywords = {"device": "cpu", "max_batch": 3, "memory_limit": 2**30, "dtype": "bfloat16"}
    assert plan == core.select_backends(hybrid, **keywords).to_dict()


def test_plugins_lists_the_working_and_the_broken(archfit, plug):
    plug("bad", "raise SystemExit('no licence')")
    plug("good", offering("backend(capturable=False, tested_on=[])"))
    status, out, _ = archfit("plugins")
    assert status == 0
    assert "broken: SystemExit: no licence" in out
    assert "needs a CPU or sm_70 or later; run on nothing; not capturable; priority 1000" in out


def test_generate_streams_the_reply_and_reports_its_rate(archfit, editable):
    write_tokenizer(editable)
    (editable / "chat_template.jinja").write_text("w1 {{ messages[0].content }} w3")
    command = ["generate", editable, "--device", "cpu", "--prompt", "w2", "--max-new-tokens", 5]
    chat, raw = core.LLM(editable, device="cpu").generate([[1, 2, 3], [2]], 5)
    status, out, err = archfit(*command)
    assert (status, out) == (0, f"{chat.text}\n")
    assert "5 tokens on CPU" in err
    assert "tokens/s" in err
    assert "the reply was cut off by --max-new-tokens\n" in err
    _, out, err = archfit(*command, "--no-chat", "--max-context", 4)
    assert out == "".join(f" w{token}" for token in raw.token_ids[:3]) + "\n"
    assert "the reply was cut off by the end of the context" in err
    edit_json(editable / "generation_config.json", eos_token_id=chat.token_ids[-1])
    assert "cut off" not in archfit(*command)[2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_needs_only_a_config(archfit, editable, device):
    (editable / "model.safetensors").unlink()
    sizes = ["--batch", 3, "--input-tokens", 20, "--output-tokens", 6, "--repeats", 1]
    result = json.loads(archfit("bench", editable, *sizes, "--device", device, "--json")[1])
    assert (result["decode_batch"], result["decode_steps"]) == (3, 5)
    moved = result["bytes_per_step"] / result["time_per_token_s"]
    assert result["roofline_share"] == pytest.approx(moved / result["read_bytes_per_s"])
    assert result["peak_bytes"] > result["plan"]["memory"]["weight_bytes"]
    assert "roofline" in archfit("bench", editable, *sizes, "--device", device)[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_serves_real_weights(archfit, editable, device):
    sizes = ["--requests", 5, "--max-batch", 2, "--input-tokens", 20, "--output-tokens", 6]
    command = ["bench", editable, *sizes, "--repeats", 1, "--device", device, "--real-weights"]
    result = json.loads(archfit(*command, "--json")[1])
    assert (result["mode"], result["weights"], result["concurrency"]) == ("serving", "real", 2)
    assert result["output_tokens_per_s"] * result["time_s"] == pytest.approx(5 * 6)
    assert result["total_tokens_per_s"] * result["time_s"] == pytest.approx(5 * 26)
    prefill = result["prefill_flops"] / result["matmul_flops_per_s"]
    decode = result["decode_bytes"] / result["read_bytes_per_s"]
    assert result["roofline_share"] == pytest.approx((prefill + decode) / result["time_s"])
    assert "tokens/s, prompts included" in archfit(*command)[1]

    weights = load_file(file := editable / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] / 0}, file)
    status, _, err = archfit(*command)
    assert status == 2
    assert "logits are not finite" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--requests", 4, "--batch", 2], "concurrency from --max-batch"),
        (["--requests", 4, "--output-tokens", 1], "output_tokens must be"),
        (["--requests", 4, "--max-context", 64], "1152 tokens in and out are past the context"),
    ],
)
def test_bench_refuses_what_it_cannot_measure(archfit, hybrid, options, message):
    status, _, err = archfit("bench", hybrid, "--device", "cpu", *options)
    assert status == 2
    assert message in err


def test_an_error_is_one_message_and_status_2(archfit, tmp_path):
    status, out, err = archfit("generate", tmp_path / "gone")
    assert (status, out) == (2, "")
    assert err == f"error: the model folder '{tmp_path / 'gone'}' does not exist\n"


@pytest.mark.parametrize(
    ("script", "message"),
    [(None, "was not found"), ('[ "$1" = -V ] && echo Python 3.9.1; exit 1', "is Python 3.9.1")],
)
def test_make_names_a_missing_or_old_python(tmp_path, script, message):
    python = tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
    command = ["make", "install", f"PYTHON={python}", f"VENV={tmp_path / 'venv'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Python 3.11 or later" in done.stderr


def test_the_version(archfit):
    assert archfit("--version") == (0, f"archfit {metadata.version('archfit')}\n", "")


def test_every_option_has_help():
    commands = typer.main.get_command(app).commands.values()
    assert [p.name for command in commands for p in command.params if not p.help] == []
