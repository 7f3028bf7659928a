"""`max_step_tokens="auto"`: what a larger step may cost, and when it is smaller than usual."""

import random

import attrs
import pytest

import core
from core.device import PROFILES
from core.isolation import Child, ChildError
from core.ranks import Ranks
from core.selection.ahead import tune_ahead
from core.units import GiB, MiB
from support import ROOT
from support import tunable as plugin
from support.fake_plugins import offering
from support.models import write_config
from support.tunable import really_timed, tunable  # noqa: F401

CONFIGS = ROOT / "benchmarks/configs"
FOUR_B, LLAMA, MOE = (CONFIGS / n for n in ("Qwen3.5-4B", "Llama-3.1-8B-AWQ", "Qwen3.5-35B-A3B"))
NARROW = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1} | {
    "hidden_size": 16,
    "intermediate_size": 16,
    "vocab_size": 16,
}


def auto(model=FOUR_B, device="h200", **keywords):
    return core.select_backends(model, device=device, **{"max_step_tokens": "auto"} | keywords)


def steps(selection):
    return selection.model.max_step_tokens, selection.step_tokens_beside_decodes


def winners(selection):
    return {layer: c.winner.name for c in selection.choices.values() for layer in c.layers}


@pytest.mark.parametrize(
    ("model", "keywords", "expected"),
    [
        (FOUR_B, {"max_context": "auto", "prefix_cache": True}, (16384, 2048)),
        (LLAMA, {"max_context": "auto"}, (16384, 2048)),
        (MOE, {"max_context": "auto"}, (16384, 2048)),
        (FOUR_B, {"max_context": "auto", "device": "rtx5070"}, (2048, 2048)),
        (FOUR_B, {"max_context": 3000, "max_batch": 2}, (4096, 2048)),
        (FOUR_B, {"max_step_tokens": 5000}, (5000, 5000)),
        (LLAMA, {"max_context": 64, "max_batch": 3000}, (16384, 3000)),
        (CONFIGS / "Qwen3.5-tiny", {"device": "cpu"}, (2048, 2048)),
    ],
)
def test_the_step_and_the_step_beside_decodes(model, keywords, expected):
    selection = auto(model, **keywords)
    data = selection.to_dict()["model"]
    assert steps(selection) == expected
    assert (data["max_step_tokens"], data["step_tokens_beside_decodes"]) == expected
    assert f"steps of {expected[0]} tokens" in str(selection)


@pytest.mark.parametrize("context", [33280, "auto"])
@pytest.mark.parametrize(("model", "most"), [(FOUR_B, 40), (MOE, 100)], ids=["dense", "moe"])
def test_a_larger_step_costs_only_a_share_of_the_kv_pool(model, most, context):
    rng, seen = random.Random(most), set()
    for limit in [12 * GiB, most * GiB, *(int(rng.uniform(12, most) * GiB) for _ in range(5))]:
        keywords = {"max_context": context, "memory_limit": limit, "prefix_cache": True}
        chosen, usual = auto(model, **keywords), auto(model, max_step_tokens=2048, **keywords)
        ours, theirs = chosen.memory, usual.memory
        assert ours.planned_bytes <= limit
        assert winners(chosen) == winners(usual)
        assert chosen.model.max_context == usual.model.max_context
        for name in ("max_batch", "snapshots", "pool_bytes", "prefill_graph_bytes"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours.kv_pages >= max(0.75 * theirs.kv_pages, chosen.model.context_pages)
        seen.add(chosen.model.max_step_tokens)
    assert {2048, 16384} <= seen


def test_offloaded_experts_keep_their_pool_at_a_larger_step():
    keywords = {"moe_backend": "offload", "moe_pool": "8GiB"}
    chosen, usual = auto(MOE, **keywords), auto(MOE, max_step_tokens=2048, **keywords)
    ((request, slots),) = chosen.memory.slots.items()
    assert (request.max_rows, request in chosen.choices) == (16384, True)
    assert [slots] == list(usual.memory.slots.values())


def test_the_step_leaves_room_for_trials_and_tuning(tmp_path):
    """The engine could take this model's widest layer at 16,384 rows, but a trial could not."""
    wide = write_config(tmp_path, NARROW | {"intermediate_size": 2**15})
    keywords = {"memory_limit": "20GiB", "force": "reference"}
    assert auto(wide, max_step_tokens=16384, **keywords).memory.max_batch == 32
    assert steps(auto(wide, **keywords)) == (8192, 2048)


def test_a_smaller_step_makes_a_model_fit():
    limit = auto(max_batch=1, max_step_tokens=512).memory.needed_bytes + MiB
    selection = auto(memory_limit=limit)
    assert steps(selection) == (512, 512)
    assert selection.notes[0].startswith('max_step_tokens="auto" stops at 512')


def test_a_model_that_fits_at_no_step_gets_the_usual_error():
    problems = []
    for step in ("auto", 2048):
        with pytest.raises(core.ArchfitError, match="does not fit") as caught:
            auto(memory_limit="8GiB", max_step_tokens=step)
        problems.append(str(caught.value))
    assert problems[0] == problems[1]


@pytest.mark.parametrize(
    ("rows", "force", "step", "wins"),
    [(5000, None, 4096, True), (600, None, 16384, False), (600, "few", 512, True)],
)
def test_a_backends_limit_bounds_the_step_if_it_wins(plug, rows, force, step, wins):
    plug("few", offering(f"backend(max_rows={rows})", hook="attention_backends"))
    selection = auto(force=force)
    assert selection.model.max_step_tokens == step
    assert ("few.fast" in winners(selection).values()) == wins


@pytest.fixture
def gpu_here(monkeypatch):
    """Makes a profile count as this machine's card, so that it is verified."""
    monkeypatch.setattr("core.Device.is_here", True)
    monkeypatch.setattr("core.selection.chooser.shortfalls", lambda need, device: ())
    monkeypatch.setattr("core.verification.verdicts.driver_version", lambda: 13000)


@pytest.mark.parametrize("context", [4096, "auto"])
@pytest.mark.parametrize(
    ("fails_from", "tried", "step"),
    [(10**6, [16384], 16384), (4096, [16384, 2048], 2048), (1, [16384, 2048], 16384)],
)
def test_a_trial_that_fails_only_at_a_larger_step_costs_the_step_and_not_the_backend(
    plug, cache, gpu_here, monkeypatch, context, fails_from, tried, step
):
    def call(self, name, job, *_, on_step):
        rows.append(job.request.max_rows)
        if job.request.max_rows >= fails_from:
            raise ChildError("it is wrong", lasting=True)

    rows = []
    plug("new", offering("backend(tested_on=[])", hook="attention_backends"))
    monkeypatch.setattr(Child, "call", call)
    selection = auto(max_context=context, cuda_graphs=False, tuning="off")
    assert (rows, selection.model.max_step_tokens) == (tried, step)
    assert ("new.fast" in winners(selection).values()) == (fails_from > 1)


@pytest.mark.parametrize(("tuned", "step"), [(None, 2048), (64, 64)])
def test_frozen_tuning_bounds_the_step_by_its_plans(tunable, tmp_path, tuned, step):  # noqa: F811
    model = write_config(tmp_path, NARROW)
    if tuned:
        tune_ahead(auto(model, "cpu", max_step_tokens=tuned))
    assert auto(model, "cpu", tuning="frozen").model.max_step_tokens == step


def test_a_frozen_draw_keeps_a_gpu_at_the_usual_step():
    model = CONFIGS / "Qwen3.5-27B-NVFP4"
    assert [steps(auto(model, tuning=mode))[0] for mode in ("frozen", "off")] == [2048, 16384]


def test_tuning_times_fewer_calls_of_many_rows(tunable, monkeypatch):  # noqa: F811
    def stopwatches(bursts, *others):
        calls.append(len(bursts[0]))
        return plugin.stopwatches(bursts, *others)

    calls = []
    monkeypatch.setattr("core.tuning.timing.stopwatches", stopwatches)
    tune_ahead(plugin.select(attrs.evolve(plugin.GEMM, max_rows=16384)))
    assert calls[-7:] == [8, 7, 6, 5, 4, 2, 1]


def step_on_unequal_cards(rank):
    ranks = Ranks(2, "cpu")
    try:
        # Unified memory lets the second use only half of what is spare.
        card = attrs.evolve(PROFILES["h100"], unified_memory=rank == 1)
        keywords = {"max_context": "auto", "memory_limit": "14GiB", "tensor_parallel": ranks}
        return steps(auto(device=card, **keywords))
    finally:
        ranks.close()


def test_ranks_agree_on_the_smallest_step(two):
    first, second = two.run(step_on_unequal_cards)
    alone = auto(device="h100", max_context="auto", memory_limit="14GiB", tensor_parallel=2)
    assert first == second
    assert 2048 <= first[0] < alone.model.max_step_tokens


def test_another_word_is_refused():
    with pytest.raises(core.ArchfitError, match='max_step_tokens must be a whole number or "auto"'):
        auto(max_step_tokens="most")
