"""When the plan keeps the embedding table in host memory, and what that buys."""

import json
import random

import attrs
import pytest

import core
from core.cli.app import FOR_CONVERSATIONS
from core.device import PROFILES
from core.planning.memory import OnHost
from core.units import GiB, MiB
from support import ROOT, SHARED, needs_shared
from support.models import write_config

CONFIGS = ROOT / "benchmarks/configs"
HYBRID, MOE, LLAMA, TIED = (
    CONFIGS / name
    for name in ("Qwen3.5-27B-NVFP4", "Qwen3-30B-A3B", "Llama-3.1-8B-AWQ", "Qwen3.5-4B")
)
HERE = attrs.evolve(PROFILES["h100"], index=0)
HOST_RESERVE = 2 * GiB


def plan(model=LLAMA, device="h100", **keywords):
    return core.select_backends(model, device=device, verify="never", tuning="off", **keywords)


def just_too_little(model=LLAMA, device="h100", **keywords):
    """A limit that is one byte short of one sequence beside all weights."""
    return plan(model, device, max_batch=1, **keywords).memory.needed_bytes - 1


@pytest.fixture
def host_room(monkeypatch):
    def leave(room):
        monkeypatch.setattr(
            "core.planning.shortage.available_host_bytes", lambda: room + HOST_RESERVE
        )

    return leave


@needs_shared
@pytest.mark.parametrize("others", [{}, FOR_CONVERSATIONS], ids=["plan", "serve"])
def test_the_27b_has_49152_tokens_of_16_bit_cache_on_an_rtx_4090(others):
    keywords = others | {"device": "rtx4090", "max_context": 49152}
    data = core.select_backends(SHARED / "configs/Qwen3.6-27B-NVFP4", **keywords).to_dict()
    model, memory = data["model"], data["memory"]
    assert (model["max_context"], model["kv_dtype"]) == (49152, "bfloat16")
    assert (model["max_step_tokens"], data["cuda_graphs"]) == (2048, True)
    assert memory["parts"]["KV cache"] == 3 * GiB
    assert memory["host_embedding_bytes"] == 248320 * 5120 * 2
    assert memory["planned_bytes"] <= memory["available_bytes"]


def test_it_moves_only_if_the_model_does_not_fit_otherwise():
    limit = just_too_little()
    kept, moved = plan(memory_limit=limit + 1), plan(memory_limit=limit)
    assert (kept.memory.on_host, moved.memory.on_host) == (OnHost(), OnHost(embedding=True))
    table = moved.model.embedding.nbytes
    assert moved.memory.weight_bytes == kept.memory.weight_bytes
    assert moved.memory.parts["weights"] == kept.memory.parts["weights"] - table
    assert moved.memory.planned_bytes <= limit


def test_the_plan_says_so(archfit):
    arguments = ["plan", LLAMA, "--device", "h100", "--memory-limit", just_too_little()]
    text, data = archfit(*arguments)[1], json.loads(archfit(*arguments, "--json")[1])
    why = data["model"]["why_host_embedding"]
    assert why.startswith("to keep it on the device, the model needs")
    assert all(words in text for words in ("embedding   in host memory", why, "1002.00 MiB of pin"))
    assert (data["memory"]["host_embedding_bytes"], data["memory"]["host_bytes"]) == (1002 * MiB, 0)
    roomy = plan()
    assert roomy.to_dict()["model"]["why_host_embedding"] is None
    assert "embedding" not in str(roomy)


def test_the_error_counts_on_it_already():
    with pytest.raises(core.ArchfitError, match="with its embedding in host memory: it needs"):
        plan(memory_limit=just_too_little() - GiB)


@pytest.mark.parametrize(("model", "device"), [(TIED, "h100"), (LLAMA, "gb10"), (LLAMA, "cpu")])
def test_it_never_moves_where_that_saves_nothing(model, device):
    if device == "cpu":
        device = core.Device(name="CPU", capability=None, total_bytes=64 * GiB)
    limit = just_too_little(model, device)
    with pytest.raises(core.ArchfitError, match="does not fit") as caught:
        plan(model, device, memory_limit=limit)
    assert "embedding" not in str(caught.value)
    assert not any(plan(model, device, memory_limit=limit + 1, max_context="auto").memory.on_host)


def test_it_goes_before_the_experts_and_with_them_only_if_it_must():
    limit, table = just_too_little(MOE), plan(MOE).model.embedding.nbytes
    for mode in ("auto", "fused"):
        selection = plan(MOE, memory_limit=limit, moe_backend=mode)
        assert selection.memory.on_host == OnHost(embedding=True)
    assert plan(MOE, memory_limit=limit - table).memory.on_host == OnHost(experts=True)
    least = just_too_little(MOE, moe_backend="offload")
    assert plan(MOE, memory_limit=least).memory.on_host == OnHost(experts=True, embedding=True)


def test_it_goes_before_the_step_shrinks():
    selection = plan(memory_limit=just_too_little(), max_step_tokens="auto")
    assert selection.memory.on_host.embedding
    assert selection.model.max_step_tokens >= 2048


def test_each_rank_moves_its_own_part():
    selection = plan(tensor_parallel=2, memory_limit=just_too_little(tensor_parallel=2))
    assert selection.memory.host_embedding_bytes == 501 * MiB
    assert "501.00 MiB of pinned host memory on each rank" in str(selection)


def test_the_host_must_have_room(host_room):
    keywords = {"device": HERE, "force": "reference", "max_step_tokens": 256}
    keywords["memory_limit"] = just_too_little(**keywords)
    host_room(1002 * MiB)
    assert plan(**keywords).memory.on_host.embedding
    host_room(1002 * MiB - 1)
    with pytest.raises(core.ArchfitError, match=r"host memory, but that takes 1002\.00 MiB there"):
        plan(**keywords)
    keywords |= {"memory_limit": keywords["memory_limit"] + 1, "max_context": "auto"}
    assert not plan(**keywords).memory.on_host.embedding


def test_the_hosts_room_counts_offloaded_experts_too(host_room):
    host_room(100 * GiB)
    keywords = {"device": HERE, "moe_backend": "offload"}
    keywords["memory_limit"] = just_too_little(MOE, **keywords)
    memory = plan(MOE, **keywords).memory
    host_room(memory.host_bytes + memory.host_embedding_bytes - 1)
    with pytest.raises(core.ArchfitError, match="there with the experts, and"):
        plan(MOE, **keywords)


def test_prefetched_weights_get_room_of_their_own(tmp_path):
    config = json.loads((LLAMA / "config.json").read_text()) | {"num_hidden_layers": 2}
    keywords = {"model": write_config(tmp_path, config), "max_step_tokens": 1}
    kept = plan(**keywords).memory.parts["loading"]
    moved = plan(**keywords, memory_limit=just_too_little(**keywords)).memory.parts["loading"]
    assert moved == kept + 256 * MiB > 256 * MiB


def in_order_of_spare_memory(selection):
    """What an automatic plan has got, with the first use of spare memory first."""
    memory, model = selection.memory, selection.model
    return (
        not memory.on_host.experts,
        min(model.max_context, 32768),
        min(memory.max_batch, 4),
        min(memory.snapshots, 12),
        [None, "ngram", "mtp"].index(model.speculation and model.speculation.drafter),
        model.max_context,
    )


@pytest.mark.parametrize(
    ("model", "least", "most", "others"),
    [
        (LLAMA, 7.5, 16, {}),
        (HYBRID, 23.5, 33, {"prefix_cache": True, "speculation": "auto"}),
        (MOE, 6.5, 9, {}),
    ],
    ids=["dense", "hybrid", "offloaded"],
)
def test_under_auto_it_moves_exactly_where_that_buys_something(
    host_room, model, least, most, others
):
    rng, seen, places = random.Random(model.name), [], set()
    for limit in sorted(int(rng.uniform(least, most) * GiB) for _ in range(8)):
        keywords = others | {"device": HERE, "max_context": "auto", "memory_limit": limit}
        host_room(100 * GiB)
        selection = plan(model, **keywords)
        memory, got = selection.memory, in_order_of_spare_memory(selection)
        assert memory.planned_bytes <= limit
        host_room(memory.host_bytes)
        try:
            without = in_order_of_spare_memory(plan(model, **keywords))
        except core.ArchfitError:
            without = ()
        assert got >= without
        assert memory.on_host.embedding == (got > without)
        seen.append(got)
        places.add(memory.on_host.embedding)
    assert seen == sorted(seen)
    assert places == {False, True}
