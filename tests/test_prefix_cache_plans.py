"""The memory that a plan gives to the prefix cache: snapshots, and further KV pages."""

import random

import attrs
import pytest

import core
from core.device import PROFILES
from core.ranks import Ranks
from core.units import GiB
from support import ROOT

CONFIGS = ROOT / "benchmarks/configs"
FOUR_B, LLAMA, MOE = (CONFIGS / n for n in ("Qwen3.5-4B", "Llama-3.1-8B-AWQ", "Qwen3.5-35B-A3B"))


def plan(model=FOUR_B, device="h100", prefix_cache=True, **keywords):
    return core.select_backends(model, device=device, prefix_cache=prefix_cache, **keywords)


def test_snapshots_are_counted_and_shown():
    selection, without = plan(), plan(prefix_cache=False)
    memory, size = selection.memory, 96 * selection.model.slot_bytes
    assert (memory.max_batch, memory.snapshots, without.memory.snapshots) == (32, 96, 0)
    assert memory.needed_bytes == without.memory.needed_bytes
    assert memory.planned_bytes == without.memory.planned_bytes + size
    data = selection.to_dict()
    assert (data["model"]["prefix_cache"], data["model"]["snapshots"]) == (True, 96)
    assert data["memory"]["snapshot_bytes"] == size
    assert "96 snapshot(s)" in str(selection)
    assert "prefix cache on" in str(selection)
    assert "prefix cache off" in str(without)


@pytest.mark.parametrize(("batch", "contexts"), [(1, 2), (2, 4), (4, 4), (9, 9)])
def test_a_small_batch_gets_further_contexts(batch, contexts):
    memory = plan(LLAMA, max_batch=batch).memory
    assert (memory.kv_pages * 16, memory.snapshots) == (contexts * 4096, 0)


@pytest.mark.parametrize("context", [4096, "auto"])
@pytest.mark.parametrize(("model", "most"), [(FOUR_B, 20), (MOE, 75)], ids=["dense", "moe"])
def test_the_cache_takes_only_what_comes_after_it(model, most, context):
    rng, tightest = random.Random(most), plan(model, max_batch=1).memory.needed_bytes
    limits = [tightest, *(int(rng.uniform(10, most) * GiB) for _ in range(6))]
    for limit in [*limits, tightest + GiB, tightest + 2 * GiB]:
        selection = plan(model, max_context=context, memory_limit=limit)
        without = plan(model, prefix_cache=False, max_context=context, memory_limit=limit)
        on, off, tokens = selection.memory, without.memory, selection.model.max_context
        assert on.planned_bytes <= limit
        assert bool(on.slots) == bool(off.slots)
        assert on.max_batch >= (min(4, off.max_batch) if context == "auto" else off.max_batch)
        assert tokens >= min(32768, without.model.max_context)
        assert on.kv_pages * 16 >= max(tokens, 1024 * on.max_batch)
        assert on.snapshots <= 3 * on.max_batch
        assert ("no memory is left for snapshots" in str(selection)) == (not on.snapshots)
        if context == "auto" and (on.max_batch > 4 or on.prefill_graph_bytes):
            assert on.snapshots >= 12


def test_four_sequences_snapshots_come_before_the_experts_slots():
    on, off = (plan(MOE, "rtx4090", cache, max_context="auto").memory for cache in (True, False))
    assert (on.max_batch, on.snapshots) == (4, 12)
    assert off.pool_bytes - on.pool_bytes == pytest.approx(on.snapshot_bytes, rel=0.02)


@pytest.mark.parametrize("context", [32768, "auto"])
def test_caches_take_at_most_half_of_the_spare_host_memory(context):
    keywords = {"max_batch": 1, "max_context": context, "memory_limit": "14GiB"}
    memory = plan(device="gb10", **keywords).memory
    caches = memory.parts["KV cache"] + memory.parts["recurrent state"]
    caches += memory.snapshot_bytes + memory.spare_kv_bytes
    free = memory.available_bytes - memory.planned_bytes
    assert memory.snapshots == 3
    assert caches <= free


def plan_on_unequal_cards(rank):
    ranks = Ranks(2, "cpu")
    try:
        # Unified memory lets the second use only half of what is spare.
        card = attrs.evolve(PROFILES["h100"], unified_memory=rank == 1)
        selection = plan(
            device=card, max_context="auto", memory_limit="12GiB", tensor_parallel=ranks
        )
        memory = selection.memory
        assert memory.snapshot_bytes == memory.snapshots * selection.model.slot_bytes
        return memory.snapshots, memory.max_batch, memory.kv_pages
    finally:
        ranks.close()


def test_ranks_get_the_same_numbers(two):
    first, second = two.run(plan_on_unequal_cards)
    assert first == second
    assert 12 <= first[0] < 96


@pytest.mark.parametrize("value", ["off", None, 1])
def test_only_a_bool_is_taken(value):
    with pytest.raises(core.ArchfitError, match="prefix_cache must be True or False"):
        plan(prefix_cache=value)
