"""Planning speculation: its keywords, the choice of a drafter, and the memory that drafts take."""

import json
import sys
from unittest import mock

import attrs
import pytest

import core
from core.cuda import qpn
from core.device import PROFILES
from core.isolation import Child, ChildError
from core.planning.graphs import verify_shapes
from core.ranks import Ranks
from core.selection.ahead import tune_ahead
from core.units import MiB
from support import ROOT, SHARED, needs_shared
from support.fake_plugins import install, offering
from support.models import head_copy, write_config
from support.tunable import really_timed, tunable  # noqa: F401

CONFIGS = ROOT / "benchmarks/configs"
FOUR_B, TINY, MOE = (CONFIGS / f"Qwen3.5-{name}" for name in ("4B", "tiny", "35B-A3B"))
AS_SERVED = {"max_context": "auto", "max_step_tokens": "auto", "prefix_cache": True}
WITH_DRAFTS = "features=['draft_rows', 'window']"


def plan(model=FOUR_B, speculation="auto", device="h200", **keywords):
    return core.select_backends(model, device=device, speculation=speculation, **keywords)


def drafts(selection):
    return selection.to_dict()["speculation"]


def winners(selection):
    return {name: c.winner.name for c in selection.choices.values() for name in c.layers}


def attention_plugin(declared=""):
    """The source of a plugin whose attention wins. Nothing builds it."""
    return offering(f"backend({declared})", hook="attention_backends")


@pytest.mark.parametrize(
    ("mode", "tokens", "counts", "rows"),
    [
        ("mtp", None, (3,), 128),
        ("ngram", None, (5,), 192),
        ("mtp", 7, (7,), 256),
        ("auto", None, (1, 2, 3, 5, 7), 128),
        ("auto", 4, (1, 2, 3, 4), 128),
        ("auto", 1, (1,), 64),
    ],
)
def test_the_requests_cover_the_drafts(mode, tokens, counts, rows):
    selection = plan(TINY, mode, "cpu", draft_tokens=tokens, max_batch=2)
    model, speculation = selection.model, selection.model.speculation
    assert (speculation.counts, speculation.is_adaptive) == (counts, mode == "auto")
    assert (model.draft_head is None) == (mode == "ngram")
    assert model.head.request.max_rows == model.sampling.max_rows == rows
    mixers = [r for r in selection.choices if r.op in ("attention", "recurrence")]
    assert {request.draft_rows for request in mixers} == {1 + counts[-1]}
    assert (1, counts[-1]) in verify_shapes(model, 2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"speculation": True}, "speculation must be one of off, auto, mtp, ngram, not True"),
        ({"speculation": "off", "draft_tokens": 3}, "draft_tokens needs speculation"),
        ({"draft_tokens": 8}, "draft_tokens must be 1 to 7, not 8"),
        ({"draft_tokens": 0}, "draft_tokens must be"),
        ({"model": None}, "speculation needs a model"),
        ({"speculation": "mtp", "max_step_tokens": 3}, "a max_step_tokens of at least 4, and it"),
        ({"speculation": "ngram", "max_context": 6}, "a max_context of at least 7, and it is 6"),
        ({"speculation": "mtp", "memory_limit": "9GiB"}, 'does not fit .* speculation="auto"'),
    ],
)
def test_what_is_refused(keywords, message):
    with pytest.raises(core.ArchfitError, match=message):
        plan(**keywords)


def test_auto_does_without_drafts_that_a_step_cannot_hold():
    assert (
        "a max_step_tokens of at least 8" in drafts(plan(max_step_tokens=4))["passed_over"]["mtp"]
    )
    assert drafts(plan(max_step_tokens=4, draft_tokens=3))["drafter"] == "mtp"


def test_the_plan_counts_the_head_and_the_verification():
    with head_copy(False):
        off, ngram, mtp = (
            plan(speculation=mode, max_batch=8, draft_tokens=None if mode == "off" else 3)
            for mode in ("off", "ngram", "mtp")
        )
    plain, searching, drafting = (each.memory.parts for each in (off, ngram, mtp))
    layer = 2560 * (2 * 2560 + 3 * 16 * 256 + 2 * 4 * 256 + 3 * 9216) + 5 * 2560 + 2 * 256
    assert drafting["weights"] - plain["weights"] == 2 * layer
    assert searching["weights"] == plain["weights"]
    assert [group["layers"] for group in mtp.to_dict()["model"]["kv_groups"]] == [9]
    assert 8 * drafting["KV cache"] == 9 * plain["KV cache"]
    assert drafting["recurrent state"] - plain["recurrent state"] == 8 * 24 * 3 * 8192 * 2
    updates, masks = 8 * 24 * 4 * 32 * 4 * 257, 32 * 248320 // 8
    assert drafting["drafts"] == updates + masks == searching["drafts"] - 8 * 10 * 4096
    assert drafting["graphs"] - plain["graphs"] > 4 * 8 * MiB + 32 * 248320 * (2 + 12)
    assert "drafts" not in plain


@pytest.mark.parametrize("model", [FOUR_B, CONFIGS / "Qwen3.5-27B-NVFP4", MOE])
def test_steps_with_drafts_do_not_count_the_workspace_of_repacking(model):
    selection = plan(model, "mtp", max_batch=2)
    with head_copy(False):
        without_copy, plain = (plan(model, mode, max_batch=2) for mode in ("mtp", "off"))
    assert selection.memory.parts["activations"] == without_copy.memory.parts["activations"]
    assert selection.memory.parts["graphs"] - plain.memory.parts["graphs"] < 64 * MiB


@pytest.mark.parametrize("workspace", ["2**30", "2**30 + request.max_rows"])
def test_steps_with_drafts_count_the_workspace_of_a_call(plug, workspace):
    """One that does not grow with the rows is a call's too, if the backend does not repack."""
    repacks = ", weight_bytes=lambda request, device: 1" * ("max_rows" in workspace)
    plug("big", offering(f"backend(workspace=lambda request, device: {workspace}{repacks})"))
    assert plan(speculation="ngram").memory.parts["graphs"] > 2**30


def test_the_graphs_of_ranks_hold_the_logits_that_they_gather():
    one, two = (plan(speculation="ngram", max_batch=32, tensor_parallel=n) for n in (1, 2))
    assert two.memory.parts["graphs"] - one.memory.parts["graphs"] > 2 * 192 * 248320 * 2


@pytest.mark.parametrize(("device", "kernel"), [("h200", "weight_only"), ("v100", "qpn")])
def test_a_gpu_drafts_with_a_copy_of_a_dense_head(device, kernel):
    selection = plan(device=device)
    copy = selection.model.draft_head.output
    assert (copy.format, copy.max_rows, copy.norm, copy.alpha) == ("int4", 32, None, 1)
    assert selection.choices[copy].winner.name == f"awq_qpn.{kernel}"
    assert "drafts use a 4-bit copy of the output head" in str(selection)
    with head_copy(False):
        added = selection.memory.weight_bytes - plan(device=device).memory.weight_bytes
    assert added == pytest.approx(copy.record_bytes, rel=0.02)


@pytest.mark.parametrize(
    ("keywords", "why"),
    [
        ({"model": TINY, "device": "cpu"}, "a CPU has no 4-bit kernel"),
        ({"model": CONFIGS / "Qwen3.6-35B-A3B-NVFP4"}, "it is in nvfp4 already"),
        ({"force": {"gemm": "reference"}}, "only the reference backend takes a 4-bit copy"),
    ],
)
def test_otherwise_drafts_use_the_full_head(keywords, why):
    selection = plan(**keywords)
    assert selection.model.draft_head.output is None
    assert f"drafts use the full output head: {why}" in str(selection)


@pytest.mark.parametrize("force", [None, {"attention": "old"}])
def test_auto_keeps_a_winner_that_lacks_the_feature(plug, force):
    plug("old", attention_plugin())
    selection = plan(force=force)
    assert selection.model.speculation is None
    assert winners(selection)["layers.3.self_attn"] == "old.fast"
    reasons = dict.fromkeys(["mtp", "ngram"], "old.fast lacks the feature draft_rows")
    assert drafts(selection)["passed_over"] == reasons
    assert "not ngram: old.fast lacks the feature draft_rows" in str(selection)


def test_auto_keeps_a_forced_backend_that_cannot_run_the_head_for_drafts(plug):
    limits = "lambda r, device: ['is too tall'] * (r.out_features == 248320 and r.max_rows > 32)"
    plug("old", offering(f"backend(formats=['dense', 'int4'], limits={limits})"))
    found = drafts(plan(force={"gemm": "old"}))
    assert found["passed_over"] == dict.fromkeys(["mtp", "ngram"], "old.fast is too tall")


def test_a_named_drafter_takes_the_next_backend(plug):
    plug("old", attention_plugin())
    assert winners(plan(speculation="mtp"))["layers.3.self_attn"] == "paged_attention.hopper"


@pytest.mark.parametrize("context", [4096, "auto"])
def test_auto_keeps_a_winner_that_fails_only_with_drafts(plug, cache, monkeypatch, context):
    def call(self, name, job, *_, on_step):
        if job.request.draft_rows:
            raise ChildError("it is wrong", lasting=True)

    plug("new", attention_plugin(f"tested_on=[], {WITH_DRAFTS}"))
    monkeypatch.setattr(Child, "call", call)
    selection = plan(TINY, device="cpu", max_context=context)
    assert selection.model.speculation is None
    assert "new.fast" in winners(selection).values()
    assert "new.fast failed verification" in drafts(selection)["passed_over"]["ngram"]


def test_auto_keeps_the_graphs(plug, monkeypatch):
    """The head has dense experts, and here no backend for those can be captured."""
    monkeypatch.setattr(qpn, "MOE", qpn.MOE | {"capturable": False})
    plug("new", offering("backend(formats=['nvfp4'])", hook="moe_backends"))
    selection = plan(CONFIGS / "Qwen3.6-35B-A3B-NVFP4", device="v100")
    assert (drafts(selection)["drafter"], selection.cuda_graphs) == ("ngram", True)
    assert drafts(selection)["passed_over"]["mtp"] == "no backend can run its moe in a CUDA graph"


@pytest.mark.parametrize(("tuned_for", "drafter"), [("off", None), ("auto", "ngram")])
def test_auto_keeps_to_frozen_plans(tunable, tmp_path, tuned_for, drafter):  # noqa: F811
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 80, "num_attention_heads": 1}
    model = write_config(tmp_path, {"model_type": "llama", "num_hidden_layers": 1} | sizes)
    tune_ahead(plan(model, tuned_for, "cpu", max_step_tokens=128))
    found = drafts(plan(model, device="cpu", max_step_tokens=128, tuning="frozen"))
    assert found["drafter"] == drafter
    assert drafter or "has no frozen plans" in found["passed_over"]["ngram"]


@pytest.mark.parametrize("keywords", [AS_SERVED, {"max_batch": 12, "max_context": 16384}])
def test_drafts_take_only_spare_memory(keywords):
    found = []
    for mib in range(10_240, 14_400, 512):
        keywords = keywords | {"memory_limit": mib * MiB, "device": "rtx4090"}
        try:
            plain = plan(speculation="off", **keywords)
        except core.ArchfitError:
            continue
        selection = plan(**keywords)
        found.append(drafts(selection)["drafter"])
        assert selection.memory.planned_bytes <= mib * MiB
        assert selection.model.max_context >= min(plain.model.max_context, 32768)
        assert selection.memory.max_batch >= min(
            plain.memory.max_batch, keywords.get("max_batch", 4)
        )
        assert selection.memory.snapshots >= min(plain.memory.snapshots, 12)
    assert found == sorted(found, key=[None, "ngram", "mtp"].index)
    assert set(found) == {None, "ngram", "mtp"}


def test_experts_are_never_offloaded_for_drafts():
    limit = plan(MOE, "off", max_batch=4).memory.needed_bytes + 1024 * MiB
    selection = plan(MOE, max_batch=4, memory_limit=limit)
    assert (drafts(selection)["drafter"], selection.experts.is_offloaded) == ("ngram", False)
    assert drafts(selection)["passed_over"]["mtp"].startswith("it lacks ")
    assert plan(MOE, "mtp", max_batch=4, memory_limit=limit).experts.is_offloaded


def test_a_pool_that_the_user_set_need_not_hold_the_heads_experts():
    selection = plan(CONFIGS / "Qwen3.6-35B-A3B-NVFP4", device="rtx5070", moe_pool="1GiB")
    assert drafts(selection)["drafter"] == "ngram"


@needs_shared
@pytest.mark.parametrize(
    ("name", "device", "drafter", "head"),
    [
        ("Qwen3.5-0.8B", "rtx5070", "mtp", "int4"),
        ("Qwen3.5-4B", "rtx5070", "ngram", None),
        ("Qwen3.5-4B-TextOnly", "v100", "mtp", "int4"),
        ("Qwen3.5-35B-A3B", "h200", "mtp", "int4"),
        ("Qwen3.5-122B-A10B-NVFP4", "gb10", "mtp", "int4"),
        ("Qwen3.6-27B-NVFP4", "gb10", "mtp", "full"),
        ("Qwen3.6-35B-A3B-NVFP4", "rtx5070", "mtp", "full"),
        ("NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4", "h200", "ngram", None),
        ("gpt-oss-20b", "rtx5070", "ngram", None),
    ],
)
def test_what_published_models_get(name, device, drafter, head):
    folder = SHARED / "configs" / name
    plain, selection = (plan(folder, mode, device, **AS_SERVED) for mode in ("off", "auto"))
    assert (drafts(selection)["drafter"], drafts(selection)["head"]) == (drafter, head)
    assert winners(plain).items() <= winners(selection).items()
    assert selection.cuda_graphs == plain.cuda_graphs
    assert selection.memory.planned_bytes <= selection.memory.available_bytes


def select_on_unequal_ranks(rank, site):
    """The second rank lacks a plugin, then the head's copy, and then half of its spare memory."""
    ranks = Ranks(2, "cpu")
    try:
        with mock.patch.object(sys, "path", [str(site)] * (rank == 0) + sys.path):
            with_plugin = plan(tensor_parallel=ranks, max_context="auto")
        with head_copy(rank == 0):
            with_one_copy = plan(tensor_parallel=ranks)
        card = attrs.evolve(PROFILES["h100"], unified_memory=rank == 1)
        tight = plan(device=card, tensor_parallel=ranks, memory_limit="8200MiB", **AS_SERVED)
        return [drafts(each) for each in (with_plugin, with_one_copy, tight)]
    finally:
        ranks.close()


def test_ranks_agree(two, tmp_path):
    install(tmp_path, "lone", attention_plugin())
    first, second = two.run(select_on_unequal_ranks, tmp_path)
    assert first == second
    with_plugin, with_one_copy, tight = first
    assert with_plugin["drafter"] == "mtp"
    assert with_one_copy["why_full_head"].startswith("on rank 1: ")
    assert tight["passed_over"]["mtp"].startswith("on rank 1: ")


def test_the_commands_take_the_options(archfit):
    _, output, _ = archfit("plan", TINY, "--speculation", "ngram", "--draft-tokens", 2, "--json")
    assert json.loads(output)["speculation"]["draft_tokens"] == [2]
    assert "speculation" not in archfit("plan", TINY)[1]


@pytest.mark.parametrize("command", ["serve", "chat"])
def test_conversations_speculate_by_default(archfit, monkeypatch, command):
    load = mock.Mock(side_effect=core.ArchfitError("stop here"))
    monkeypatch.setattr(core, "LLM", load)
    monkeypatch.setattr("core.server.process.ServerProcess", mock.MagicMock())
    archfit(command, TINY, *["--port", 0] * (command == "serve"))
    assert load.call_args.kwargs["speculation"] == "auto"
