"""`archfit bench` when steps give several tokens, at a synthetic rate and on real text."""

import ast
import inspect
import itertools
import json
import shutil

import pytest
import torch
import typer

import core
from benchmarks.common.context import TINY
from benchmarks.end_to_end import speculation
from core.cli.app import app
from core.cli.bench.synthetic import SyntheticAcceptance
from support import ROOT
from support.models import edit_json, write_tokenizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = ["--input-tokens", 9, "--repeats", 1, "--max-context", 64]
THREE_DRAFTS = ["--speculation", "mtp", "--draft-tokens", 3]
VOCABULARY = json.loads((TINY / "config.json").read_text())["vocab_size"]


def rig(rate, device="cpu"):
    keywords = {"speculation": "ngram", "draft_tokens": 3, "max_batch": 8, "verify": "never"}
    return SyntheticAcceptance(core.select_backends(TINY, device=device, **keywords), rate)


def outcomes(acceptance, steps):
    """Whether each draft was right, where the model itself would have accepted all of them."""
    sampled = torch.tensor([[0, 1, VOCABULARY - 1, 7]] * 8)
    rigged = torch.stack([acceptance(sampled, sampled[:, :3], sampled) for _ in range(steps)])
    assert 0 <= rigged.min() <= rigged.max() < VOCABULARY
    assert rigged[..., 3].eq(7).all()
    return rigged[..., :3] == sampled[:, :3]


def test_each_draft_is_right_at_the_rate_whatever_the_others_are():
    right = outcomes(rig(0.8), 1500)
    assert torch.equal(right, outcomes(rig(0.8), 1500))  # as on another rank
    assert right.float().mean() == pytest.approx(0.8, abs=0.01)
    for axis in range(3):
        along = right.movedim(axis, 0)
        assert (along[1:] & along[:-1]).float().mean() == pytest.approx(0.8**2, abs=0.015)


def test_the_rate_can_change_and_errors_stay():
    acceptance = rig(1)
    assert outcomes(acceptance, 200).all()
    sampled, drafts = torch.tensor([[5, -1, -2]]), torch.tensor([[8, 9]])
    assert acceptance(sampled, drafts, sampled).tolist() == [[8, -1, -2]]
    acceptance.set_rate(0)
    assert not outcomes(acceptance, 200).any()


@pytest.mark.gpu
def test_a_graph_sees_new_outcomes_and_a_new_rate():
    acceptance, sampled = rig(0.5, "cuda"), torch.ones(8, 4, dtype=torch.int64, device="cuda")
    acceptance(sampled, sampled[:, :3], sampled)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rigged = acceptance(sampled, sampled[:, :3], sampled)

    def replay():
        graph.replay()
        return rigged.tolist()

    assert replay() != replay()
    acceptance.set_rate(1)
    assert replay() == sampled.tolist()


@pytest.fixture
def bench(archfit):
    def run(*arguments):
        status, out, err = archfit("bench", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rate", "steps", "accepted"), [(0, 10, 0), (1, 3, 7)])
def test_decode_counts_the_tokens_that_replies_gain(
    bench, monkeypatch, device, rate, steps, accepted
):
    """After their first tokens, replies lack 10. Steps of 4 tokens make 12, of which 2 are cut."""
    clock = type("Clock", (), {"perf_counter": itertools.count().__next__})
    monkeypatch.setattr("core.cli.bench.timeline.time", clock)
    options = ["--batch", 2, "--output-tokens", 11, "--synthetic-acceptance", rate]
    result = bench(TINY, *SIZES, *THREE_DRAFTS, *options, "--device", device, "--max-batch", 4)

    assert result["synthetic_acceptance"] == rate
    assert (result["decode_batch"], result["decode_steps"]) == (2, steps)
    assert result["accepted_tokens"] == 2 * accepted
    assert result["drafts_per_step"] == 3
    assert result["tokens_per_step"] == pytest.approx(10 / steps)
    assert result["decode_tokens_per_s"] == pytest.approx(2 * 10 / steps)
    assert result["time_per_token_s"] == pytest.approx(steps / 10)


def test_serving_reports_drafts_against_the_plain_roofline(archfit, bench, monkeypatch):
    monkeypatch.setattr("core.cli.bench.measure.matmul_rate", lambda *_: 1e11)
    options = [TINY, *SIZES, "--requests", 3, "--max-batch", 2, "--output-tokens", 12]
    options += ["--device", "cpu"]
    rigged = [*options, *THREE_DRAFTS, "--synthetic-acceptance", 0.6]
    plain, result = bench(*options), bench(*rigged)

    assert (plain["drafted_tokens"], plain["tokens_per_step"]) == (0, 1)
    assert plain["synthetic_acceptance"] is None
    assert 0 < result["accepted_tokens"] < result["drafted_tokens"]
    assert result["tokens_per_step"] > 1
    assert result["prefill_flops"] == plain["prefill_flops"]
    assert result["decode_bytes"] == pytest.approx(plain["decode_bytes"], rel=1e-4)
    assert (
        "synthetic: each draft is right with a probability of 0.6" in archfit("bench", *rigged)[1]
    )


@pytest.fixture
def with_text(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3")[0], tmp_path / "model")
    write_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", chat_template="w5 {{ messages[0].content }} w6")
    return folder


def test_replies_to_real_prompts_are_those_of_a_chat(archfit, bench, with_text, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("w1 w2 w1 w2\n\n  \nw3\n")
    chats = [[{"role": "user", "content": text}] for text in ("w1 w2 w1 w2", "w3")]
    keywords = {"device": "cpu", "max_context": 64, "speculation": "ngram"}
    with core.LLM(with_text, **keywords) as llm:
        stop = llm.generate(chats[:1], 20)[0].token_ids[5]
    edit_json(with_text / "generation_config.json", eos_token_id=stop)
    with core.LLM(with_text, **keywords, max_batch=1) as llm:
        llm.generate(chats, 20)
        stats = llm.stats()
    options = ["--prompts", file, "--real-weights", "--speculation", "ngram", "--device", "cpu"]
    options += ["--output-tokens", 20, "--repeats", 1, "--max-batch", 1]

    result = bench(with_text, *options)

    assert (result["mode"], result["requests"]) == ("text", 2)
    assert result["generated_tokens"] < 2 * 20
    for key in ("generated_tokens", "drafted_tokens", "accepted_tokens"):
        assert result[key] == stats[key]
    assert "acceptance   measured on these prompts" in archfit("bench", with_text, *options)[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"\xff", "cannot be read"),
        (b"\n \n", "has no prompts"),
        (b"w1\n" + b"w1 " * 200, "line 2 of"),
        (("w1\r\nw1\r" + "w1 " * 200).encode("utf-16"), "line 3 of"),
    ],
)
def test_prompts_that_cannot_be_used(archfit, with_text, tmp_path, content, message):
    file = tmp_path / "prompts.txt"
    if content:
        file.write_bytes(content)
    status, _, err = archfit("bench", with_text, "--real-weights", "--prompts", file)
    assert (status, message in err) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--synthetic-acceptance 0", "this plan makes none"),
        ("--synthetic-acceptance 1.1 --speculation mtp", "from 0 to 1, not 1.1"),
        ("--synthetic-acceptance nan --speculation mtp", "from 0 to 1, not nan"),
        ("--synthetic-acceptance 0 --speculation mtp --real-weights", "for random weights"),
        ("--synthetic-acceptance 0 --url unused", "--url takes no --synthetic-acceptance"),
        ("--prompts file --url unused", "--url takes no --prompts"),
        ("--prompts file", "needs --real-weights"),
        ("--prompts file --real-weights --batch 2", "replaces --batch"),
    ],
)
def test_what_would_mean_nothing_is_refused(archfit, options, message):
    status, _, err = archfit("bench", TINY, *options.split())
    assert (status, message in err) == (2, True)


def test_only_bench_can_set_an_acceptance(hybrid):
    commands = typer.main.get_command(app).commands
    having = [n for n, each in commands.items() if any("accept" in p.name for p in each.params)]
    assert having == ["bench"]
    for keyword in ("rig", "synthetic_acceptance"):
        assert keyword not in inspect.signature(core.select_backends).parameters
        with pytest.raises((TypeError, core.ArchfitError), match=keyword):
            core.LLM(hybrid, speculation="ngram", **{keyword: 0.5})

    sources = {path: path.read_text() for path in (ROOT / "core").rglob("*.py")}
    rigging = {
        path.parent
        for path, source in sources.items()
        for node in ast.walk(ast.parse(source if "Engine(" in source else ""))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "Engine"
        and len(node.args + node.keywords) > 3
    }
    assert rigging == {ROOT / "core/cli/bench"}


def test_the_speculation_benchmark_runs_every_case(capsys):
    sizes = {"input_tokens": 5, "output_tokens": 8, "rounds": 1}
    speculation.main(TINY, batches=[1, 2], rates=[1, 0], **sizes, memory_limit="1GiB")
    title, *lines = capsys.readouterr().out.splitlines()
    assert title.endswith("mtp drafts")
    assert [line.partition(":")[0] for line in lines] == [
        f"batch {batch}, synthetic rate {rate}" for batch in (1, 2) for rate in (1, 0)
    ]
    assert all("and 1.00 tokens" in line for line in lines[1::2])
