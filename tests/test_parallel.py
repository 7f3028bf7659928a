"""Several ranks against one process. A function that takes `rank` runs on each of them.

D is a fault seen in other engines.
"""

import collections
import contextlib
import io
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from types import MappingProxyType
from unittest import mock

import attrs
import numpy as np
import pytest
import torch
import torch.distributed as dist
from numpy.lib.stride_tricks import as_strided
from safetensors.torch import load_file, save_file

import core
from core.checkpoint.header import read_header
from core.device import resolve_device
from core.engine.network import Network
from core.engine.prefill import PrefillGraphs
from core.engine.warm_up import warm_up
from core.isolation import Child, ChildError
from core.ops.load import ReferenceLoad
from core.ranks import Ranks, world
from core.selection.graphs import prefill_sizes
from core.tuning import timing
from core.tuning.document import Document
from support import ROOT, SHARED, described_gpu, needs_shared, relative_error, tunable
from support.acceptance import acceptance
from support.fake_plugins import install, offering
from support.models import (
    CONFIGS,
    FOUR_B,
    edit_json,
    random_tokens,
    stepwise_logits,
    write_checkpoint,
    write_config,
    write_tokenizer,
)
from support.ranks import World
from support.writers import WRITERS, mixed_checkpoint, quantize_checkpoint

TOKENS = [*random_tokens(20), 0, 199]
PROMPTS = [random_tokens(count, seed=count) for count in (3, 40, 17)]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with World(2, tmp_path_factory.mktemp("two")) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with World(4, tmp_path_factory.mktemp("four")) as ranks:
        yield ranks


def part_of(folder, **keywords):
    return core.LLM(
        folder, **{"device": "cpu", "tensor_parallel": dist.get_world_size()} | keywords
    )


def refusal(call, *arguments, **keywords):
    with pytest.raises(core.ArchfitError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def logits_and_reads(rank, folder, tokens):
    """The reads are, for each file, how often each of its bytes was moved."""
    reads = {file: np.zeros(file.stat().st_size, np.uint8) for file in folder.glob("*.safetensors")}
    start = ReferenceLoad.start

    def counting(load, transfers):
        for each in transfers:
            rows, size = len(each.into) if each.pitch else 1, each.dtype.itemsize
            shape, pitch = (rows, each.into.numel() // rows * size), (each.pitch or 0) * size
            moved = as_strided(reads[each.file][each.offset :], shape, (pitch, 1))
            moved += 1
        return start(load, transfers)

    with mock.patch.object(ReferenceLoad, "start", counting), part_of(folder) as llm:
        (decoded,) = stepwise_logits(llm, [tokens], len(tokens) - 2)
        return {"prefill": llm.logits(tokens), "decode": decoded, "reads": reads}


def require_the_logits_of_one_process(ranks, folder, tokens=TOKENS):
    results = ranks.run(logits_and_reads, folder, tokens)
    with core.LLM(folder, device="cpu") as llm:
        expected = llm.logits(tokens)
    for result in results:
        assert (result["prefill"] - expected).abs().max() < 1e-4
        assert (result["decode"] - expected[-3:]).abs().max() < 1e-4
        assert torch.equal(result["prefill"], results[0]["prefill"])
    return [result["reads"] for result in results]


def require_disjoint_halves(reads):
    """Of every tensor but those that each rank needs whole: each of its bytes goes to one rank."""
    whole = r"norm|\.gate\.|router|expert_gate|(o|down)_proj\.bias"
    halved = 0
    for file in reads[0]:
        entries = sorted(read_header(file), key=lambda entry: entry.offset)
        ends = [*(entry.offset for entry in entries[1:]), None]
        for entry, end in zip(entries, ends, strict=True):
            first, second = (each[file][entry.offset : end] for each in reads)
            scales_whole_rows = entry.shape[-1:] == (1,) and re.search("(o|down)_proj", entry.key)
            if not (first.any() or second.any()):
                assert re.search("visual|weight_shape|input_(global_)?scale", entry.key)
            elif len(first) <= 4 or scales_whole_rows or re.search(whole, entry.key):
                assert first.all(), entry.key
                assert second.all(), entry.key
            else:
                assert (first + second == 1).all(), entry.key
                assert first.sum() == second.sum(), entry.key
                halved += len(first)
    assert halved > 0.9 * sum(map(len, reads[0].values()))


@needs_shared
@pytest.mark.parametrize("folder", sorted(SHARED.glob("checkpoints/*-*")), ids=lambda f: f.name)
def test_two_ranks_on_the_acceptance_checkpoints(two, folder):
    require_the_logits_of_one_process(two, folder, acceptance(folder.name)[1])


@needs_shared
@pytest.mark.parametrize("name", ["qwen3_5-bf16", "qwen3_moe-awq-autoawq"])
def test_four_ranks_on_acceptance_checkpoints(four, name):
    require_the_logits_of_one_process(four, *acceptance(name)[:2])


@pytest.fixture
def reshape(monkeypatch):
    """Changes a tiny family, whose vocabulary then falls into halves of whole words."""

    def change(family, **changes):
        monkeypatch.setitem(CONFIGS, family, CONFIGS[family] | {"vocab_size": 208} | changes)

    return change


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5_moe_text", "granitemoe"])
def test_each_rank_reads_its_half_of_a_plain_checkpoint(two, tmp_path, reshape, family):
    """Biases, a tied head, gated queries, a recurrence, a shared expert and fused experts."""
    reshape(family)
    write_checkpoint(family, tmp_path)
    require_disjoint_halves(require_the_logits_of_one_process(two, tmp_path))


@pytest.mark.parametrize("writer", WRITERS)
def test_each_rank_reads_its_half_of_a_quantized_checkpoint(two, tmp_path, reshape, writer):
    reshape("qwen3_moe", moe_intermediate_size=64)
    quantize_checkpoint("qwen3_moe", tmp_path, writer, ["layers.0.mlp.up_proj"])
    require_disjoint_halves(require_the_logits_of_one_process(two, tmp_path))


def test_a_quantized_recurrence_and_shared_expert(two, tmp_path, reshape):
    reshape("qwen3_5_moe_text", shared_expert_intermediate_size=64)
    mixed_checkpoint(tmp_path)
    require_disjoint_halves(require_the_logits_of_one_process(two, tmp_path))


def test_four_ranks_share_two_kv_and_key_heads_and_an_odd_tied_vocabulary(four, tmp_path, reshape):
    reshape("qwen3_5_text", vocab_size=203, linear_num_value_heads=8, tie_word_embeddings=True)
    write_checkpoint("qwen3_5_text", tmp_path)
    edges = [55, 56, 111, 112, 146, 147, 167, 168, 202]  # the last rank holds 147 to 202
    require_the_logits_of_one_process(four, tmp_path, [*edges, *TOKENS])


def test_a_packed_head_whose_halves_overlap(two, tmp_path):
    quantize_checkpoint("llama", tmp_path, "compressed-tensors int4", [])
    require_the_logits_of_one_process(two, tmp_path)


def load(rank, folder, *keywords_by_rank):
    with part_of(folder, **keywords_by_rank[rank] if keywords_by_rank else {}) as llm:
        return llm.selection.to_dict()


def test_a_stored_copy_of_a_tied_head_is_compared_by_the_rank_that_holds_it(two, editable):
    edit_json(editable / "config.json", tie_word_embeddings=True)
    tensors = load_file(file := editable / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, file)
    two.run(load, editable)
    tensors["lm_head.weight"][-1] += 1
    save_file(tensors, file)
    first, second = map(str, two.errors(load, editable))
    assert "lm_head.weight differs from the embedding" in second
    assert first == f"rank 1 failed: {second}"


def converse(rank, folder, ranks):
    """With room for two sequences, which then take each other's place."""
    keywords = {"max_batch": 2, "max_context": 64, "max_step_tokens": 16}
    with core.LLM(folder, device="cpu", tensor_parallel=ranks, **keywords) as llm:
        if ranks > 1:  # as on a GPU
            llm._engine.runs_ahead = True
            warm_up(llm._engine, llm.selection, llm.selection.model)
        said = [llm.generate(PROMPTS, 6), llm.generate(PROMPTS, 6, temperature=0.8, seed=3)]
        kept, dropped, late = (llm.stream(prompt, 6) for prompt in PROMPTS)
        said.append([next(kept), next(dropped)])
        if rank == 0:  # as the garbage collector may
            dropped.close()
        said += [list(late), list(kept)]
        return said, llm.generate([PROMPTS[0]] * 2, 8, temperature=5.0)


def test_ranks_generate_what_one_process_does_and_agree_without_a_seed(two, hybrid):
    first, second = two.run(converse, hybrid, 2)
    assert first == second
    assert first[0] == converse(0, hybrid, 1)[0]
    assert first[1][0] != first[1][1]


def disagree(rank, folder):
    with part_of(folder) as llm:
        problems = [
            refusal(llm.generate, [[1, 2, 3], [4, 5 + rank]]),
            refusal(llm.generate, [[1]] * (1 + rank)),
            refusal(llm.generate, [1], 4 + rank),
            refusal(llm.stream, [1], temperature=1.0, seed=rank),
            refusal(llm.stream, [1], top_k=1 + rank),
            refusal(llm.logits, [rank]),
            refusal([llm.logits, llm.generate][rank], [1]),
            refusal(llm.generate, [1 + 1000 * rank]),
            refusal(llm.logits, []),
        ]
        return problems, llm.generate(PROMPTS, 4)


def test_ranks_that_disagree_all_get_an_error_and_can_go_on(two, hybrid):
    (problems, completions), (theirs, their_completions) = two.run(disagree, hybrid)
    assert problems[:6] == [
        f"the ranks disagree in {method}(): {name} is {ours} on rank 0, and {other} on rank 1"
        for method, name, ours, other in [
            ("generate", "prompts[1][1]", 5, 6),
            ("generate", "prompts", [[1]], [[1], [1]]),
            ("generate", "max_new_tokens", 4, 5),
            ("stream", "seed", 0, 1),
            ("stream", "top_k", 1, 2),
            ("logits", "prompt[0]", 0, 1),
        ]
    ]
    assert problems[6].endswith("same calls, but rank 0 is at logits() and rank 1 at generate()")
    assert theirs[:7] == problems[:7]
    assert theirs[7].startswith("prompt 0 has the token id 1001")
    assert problems[7] == f"rank 1 refused generate(): {theirs[7]}"
    assert problems[8] == theirs[8] == "the prompt is empty"
    with core.LLM(hybrid, device="cpu") as llm:
        assert completions == their_completions == llm.generate(PROMPTS, 4)


def read_another_stream(rank, folder):
    with part_of(folder, options=MappingProxyType({})) as llm:
        streams = [llm.stream([1, 2], 3), llm.stream([1, 2], 3)]
        return refusal(next, streams[rank]), refusal(llm.generate, [1])


def test_ranks_that_read_different_streams_cannot_go_on(two, hybrid):
    for problem, later in two.run(read_another_stream, hybrid):
        assert re.search(r"rank 0 is at step 0 of call \d+ and rank 1 at step 0 of call", problem)
        assert later == "this LLM has been closed"


def fail_after_the_last_collective(rank, folder):
    """As when NCCL is aborted: its kernels end without an error, and leave garbage."""
    with part_of(folder) as llm:
        ranks, gather = llm.selection.ranks, Ranks.gather

        def cut_off(x):
            gathered = gather(ranks, x)
            ranks.fail(ZeroDivisionError("by design"))
            return gathered

        with mock.patch.object(ranks, "gather", cut_off):
            return refusal(next, llm.stream([1, 2], 1))


def test_no_token_comes_from_a_step_that_was_cut_off(hybrid, tmp_path):
    with World(1, tmp_path) as ranks:
        (problem,) = ranks.run(fail_after_the_last_collective, hybrid)
    assert problem == "rank 0 failed: ZeroDivisionError: by design"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"max_context": 64}, "max_context is 4096 on rank 0, and 64 on rank 1"),
        ({"tensor_parallel": 4}, "tensor_parallel is 4, but there are 2 ranks"),
        ({"memory_limit": "1MiB"}, "each of 2 ranks needs"),
        ({"memory_limit": "plenty"}, "memory_limit"),
        ({"device": "h200"}, "is only a description"),
        ({"colour": "red"}, "unexpected keyword argument 'colour'"),
    ],
)
def test_one_ranks_bad_keyword_ends_every_load(two, hybrid, second, message):
    errors = two.errors(load, hybrid, {}, second)
    assert isinstance(errors[0], core.ArchfitError)
    assert all(message in str(error) for error in errors)


def load_here(rank, *folders):
    with contextlib.chdir(folders[rank]):
        return load(rank, ".")


def test_machines_with_other_files_under_the_same_name(two, editable, tiny):
    (editable / "model.safetensors").write_bytes(b"half")
    first, second = map(str, two.errors(load_here, tiny("qwen3")[0], editable))
    assert "model.safetensors is truncated" in second
    assert first == f"rank 1 failed: {second}"
    edit_json(editable / "config.json", rms_norm_eps=0.5)
    for error in two.errors(load_here, tiny("qwen3")[0], editable):
        assert "config.rms_norm_eps is 1e-06 on rank 0, and 0.5 on rank 1" in str(error)


@contextlib.contextmanager
def installed(site, cache):
    with (
        mock.patch.object(sys, "path", [str(site), *sys.path]),
        mock.patch.dict(os.environ, ARCHFIT_CACHE_DIR=str(cache)),
    ):
        yield


def load_with_own_plugins(rank, folder, home):
    """Every trial passes on rank 0, and fails on rank 1."""
    outcome = ChildError("is wrong here", lasting=False) if rank else None
    with (
        installed(home / f"site{rank}", home / f"cache{rank}"),
        mock.patch.object(Child, "call", side_effect=outcome),
    ):
        return load(rank, folder)


def gemms(plan):
    return [choice for choice in plan["choices"] if choice["op"] == "gemm"]


def test_ranks_settle_on_the_best_backend_that_all_can_run(two, hybrid, tmp_path):
    common = ["backend('untested', priority=850, tested_on=[])", "backend('good', priority=800)"]
    picky = "backend('picky', priority=900, limits=lambda request, device: {})"
    for rank, backends in enumerate([["backend()", picky.format([])], [picky.format(["no"])]]):
        install(tmp_path / f"site{rank}", "fake", offering(*backends, *common))
    first, second = two.run(load_with_own_plugins, hybrid, tmp_path)
    assert {choice["backend"] for choice in gemms(first) + gemms(second)} == {"fake.good"}
    reasons = {each["backend"]: each["reasons"] for each in gemms(first)[0]["rejected"]}
    assert reasons["fake.fast"] == ["on rank 1: is not installed, or its plugin is broken"]
    assert reasons["fake.picky"] == ["on rank 1: no"]
    assert reasons["fake.untested"] == ["on rank 1: was not verified: is wrong here"]


def offload(rank, folder, site):
    with installed(site, site), part_of(folder, moe_backend="offload") as llm:
        return {"logits": llm.logits(TOKENS), "moved": llm.selection.traffic().bytes_moved}


def test_each_rank_offloads_its_half_of_the_experts(two, tiny, placement):
    folder, site = tiny("qwen3_moe")[0], placement()
    with core.LLM(folder, device="cpu", moe_backend="offload") as llm:
        expected, moved = llm.logits(TOKENS), llm.selection.traffic().bytes_moved
    for result in two.run(offload, folder, site):
        assert (result["logits"] - expected).abs().max() < 1e-4
        assert result["moved"] == moved / 2 > 0


def tune_and_run(rank, folder, site, caches):
    with (
        installed(site, caches[rank]),
        mock.patch.object(tunable, "knobs", tunable.Knobs()),
        mock.patch.object(timing, "stopwatches", tunable.stopwatches),
        part_of(folder, max_step_tokens=2) as llm,
    ):
        return tunable.knobs.races, llm.generate([1, 2, 3], 3)


def test_d2_a_warm_rank_and_a_cold_one_start_together_and_keep_all_plans(two, tiny, tmp_path):
    def plans(cache):
        (file,) = cache.rglob("*.stored.json")
        return set(Document.decode(file.read_bytes()).plans)

    install(site := tmp_path / "site", "tunable", tunable._SOURCE)
    warm, cold, llama = tmp_path / "warm", tmp_path / "cold", tiny("llama")[0]
    (_, expected), _ = two.run(tune_and_run, llama, site, [warm, warm])
    (hits, first), (misses, second) = two.run(tune_and_run, llama, site, [warm, cold])
    assert hits == 0 < misses
    assert first == second == expected
    assert plans(cold) == (before := plans(warm))
    two.run(tune_and_run, tiny("qwen3")[0], site, [cold, warm])
    assert plans(cold) == plans(warm) > before


def select_on(rank, folder, devices, **keywords):
    """As if the ranks had those devices, and NCCL."""
    with contextlib.closing(Ranks(2, "cpu")) as ranks:
        ranks.without_nccl, ranks.on_memory = keywords.pop("without_nccl", None), 1
        selection = core.select_backends(
            folder, device=devices[rank], tensor_parallel=ranks, **keywords
        )
    winners = {layer: c.winner.name for c in selection.choices.values() for layer in c.layers}
    memory = selection.memory
    sizes = (memory.max_batch, memory.kv_pages, memory.graph_sizes, memory.prefill_graph_bytes > 0)
    return {"plan": (winners, sizes, selection.cuda_graphs), "notes": selection.notes}


def test_ranks_with_unlike_cards_come_to_one_plan(two, tmp_path):
    write_config(tmp_path, FOUR_B)
    small = described_gpu((8, 6), gib=7, shared_memory=101_376, multiprocessors=82)
    first, second = two.run(select_on, tmp_path, ["h200", small])
    assert first["plan"] == second["plan"]
    alone = core.select_backends(tmp_path, device=small, tensor_parallel=2)
    roomy = core.select_backends(tmp_path, device="h200", tensor_parallel=2)
    winners, (_, pages, *_), graphs = first["plan"]
    assert set(winners.values()) == {c.winner.name for c in alone.choices.values() if c.layers}
    assert pages <= alone.memory.kv_pages < roomy.memory.kv_pages
    assert graphs
    for error in two.errors(select_on, tmp_path, ["h200", "v100"]):
        assert "dtype is torch.bfloat16 on rank 0, and torch.float16 on rank 1" in str(error)


def select_with(rank, site, *arguments):
    with installed(site, site):
        return select_on(rank, *arguments)


def test_ranks_schedule_by_the_card_on_which_equal_memory_goes_least_far(two, tmp_path, plug):
    site = plug("fake", offering("backend(workspace=lambda _, gpu: gpu.multiprocessors << 23)"))
    cards = [described_gpu(gib=8, multiprocessors=count) for count in (16, 240)]
    write_config(tmp_path, FOUR_B)
    roomy, tight = (
        core.select_backends(tmp_path, device=c, tensor_parallel=2).memory for c in cards
    )
    assert tight.max_batch < roomy.max_batch
    assert tight.kv_pages < roomy.kv_pages
    assert tight.prefill_graph_bytes == 0 < roomy.prefill_graph_bytes
    for result in two.run(select_with, site, tmp_path, cards):
        assert result["plan"][1] == (tight.max_batch, tight.kv_pages, tight.graph_sizes, False)


def test_ranks_do_without_graphs_if_one_cannot_capture_or_nccl_cannot_run(two, tmp_path):
    write_config(tmp_path, FOUR_B)
    cramped = described_gpu(shared_memory=1024)  # so the references run attention
    first, second = two.run(select_on, tmp_path, ["h200", cramped])
    assert first["plan"] == second["plan"]
    assert not first["plan"][2]
    assert any(note.startswith("running without CUDA graphs") for note in first["notes"])

    cause = {"without_nccl": "they share"}
    for result in two.run(select_on, tmp_path, ["h200"] * 2, **cause):
        assert not result["plan"][2]
        assert result["notes"] == ("the ranks talk over gloo, without CUDA graphs: they share",)
    for error in two.errors(select_on, tmp_path, ["h200"] * 2, cuda_graphs=True, **cause):
        assert str(error) == "cuda_graphs=True needs NCCL, but they share"


def test_ranks_on_one_memory_divide_what_the_poorest_finds_free(two, hybrid):
    cpu = resolve_device("cpu")[0]
    devices = [attrs.evolve(cpu, available_bytes=gib << 30) for gib in (4, 2)]
    for plan in two.run(load, hybrid, *({"device": device} for device in devices)):
        assert plan["memory"]["available_bytes"] == 1 << 30


def test_gpus_are_dealt_out_by_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for local_rank, dealt in (("0", "cuda:0"), ("1", "cuda:1"), ("2", "cuda:0")):
        monkeypatch.setenv("LOCAL_RANK", local_rank)
        found = [world.own_device(wanted) for wanted in (None, "cuda", "cuda:1", "cpu")]
        assert found == [dealt, dealt, "cuda:1", "cpu"]


def break_down(rank, folder, how):
    """The last rank does, in the middle of a step."""

    def mix(*_):
        if how == "raises":
            raise ZeroDivisionError("by design")
        os.kill(os.getpid(), {"dies": signal.SIGKILL, "freezes": signal.SIGSTOP}[how])

    silence = timedelta(seconds=5 if how == "freezes" else 60)
    with mock.patch("core.ranks.watch.SILENCE", silence), part_of(folder) as llm:
        network = llm._engine._runner._network
        if rank == dist.get_world_size() - 1:
            network.run = lambda tokens, _: Network.run(network, tokens, mix)
        with pytest.raises(Exception) as caught:  # noqa: PT011 - it is the result
            llm.generate(PROMPTS, 4)
        return caught.value, refusal(llm.logits, [1])


def test_a_rank_that_fails_in_a_step_ends_the_others_and_tells_why(four, tiny):
    *others, (own, _) = four.run(break_down, tiny("llama")[0], "raises")
    assert isinstance(own, ZeroDivisionError)
    for error, later in others:
        assert isinstance(error, core.ArchfitError)
        assert str(error) == "rank 3 failed: ZeroDivisionError: by design"
        assert later == "this LLM has been closed"


@pytest.mark.parametrize(("how", "size"), [("dies", 4), ("freezes", 2)])
def test_a_dead_rank_ends_the_others(tiny, tmp_path, how, size):
    with World(size, tmp_path) as ranks:
        *others, last = ranks.start(break_down, tiny("llama")[0], how)
        for future in others:
            error, _ = future.result(100)  # a sum alone would wait for ten minutes
            assert isinstance(error, core.ArchfitError)
            assert str(error).startswith("a rank has died, or does not answer")
    assert isinstance(last.exception(100), BrokenProcessPool)


def leave_early(rank, folder):
    with part_of(folder) as llm:
        problem = refusal(llm.generate, [1]) if rank else None
    return problem, [thread.name for thread in threading.enumerate() if "archfit" in thread.name]


def test_a_rank_that_closes_early_leaves_none_waiting(four, tiny):
    results = four.run(leave_early, tiny("llama")[0])
    assert results == [(None, []), *[("rank 0 has closed its LLM", [])] * 3]


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    where = ["--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", 2]
    command = [sys.executable, "-m", "torch.distributed.run", *where, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=ROOT, env=environment
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_command_under_torchrun_answers_once(editable, archfit):
    write_tokenizer(editable)
    command = ("generate", editable, "--device", "cpu", "--prompt", "w1 w2", "--max-new-tokens", 5)
    done = torchrun("-m", "core.cli", *command, "--tensor-parallel", 2)
    assert done.stdout == archfit(*command)[1] != "\n"
    assert done.stderr.count("5 tokens on CPU") == done.stderr.count("loaded ") == 1


def run_the_manual(rank, folder):
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/parallel.md").read_text(), re.S)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(block.replace('"Qwen/Qwen3.5-35B-A3B"', f"{str(folder)!r}, device='cpu'"), {})
    return printed.getvalue()


def test_the_example_in_the_manual(two, editable):
    write_tokenizer(editable)
    first, second = two.run(run_the_manual, editable)
    assert (len(first.split()), second) == (8, "")


@pytest.mark.gpu
def test_the_command_under_torchrun_finds_the_gpus(editable):
    write_tokenizer(editable)
    options = ("--tensor-parallel", 2, "--max-new-tokens", 5, "--max-step-tokens", 16)
    done = torchrun("-m", "core.cli", "generate", editable, "--prompt", "w1 w2", *options)
    assert len(done.stdout.split()) == 5
    assert done.stderr.count(f"5 tokens on {torch.cuda.get_device_name()}") == 1
    assert done.stderr.count("ranks share a card") == (torch.cuda.device_count() == 1)


def run_on_the_card(rank, folder, tokens, tuning):
    force = {"gemm": "nvfp4.weight_only"} if "nvfp4" in folder.name else None  # on any card
    keywords = {"max_batch": 4, "max_step_tokens": 256, "force": force, "tuning": tuning}
    free = resolve_device("cuda:0")[0].available_bytes
    with part_of(folder, device="cuda:0", **keywords) as llm:
        return {
            "plan": llm.selection.to_dict(),
            "share": llm.selection.memory.available_bytes / free,
            "prefill": llm.logits(tokens),
            "decode": stepwise_logits(llm, [tokens], 1)[0],
            "batched": stepwise_logits(llm, [tokens] * 3, 1)[2],
            "said": llm.generate(PROMPTS, 8) + llm.generate(PROMPTS, 8, temperature=1.0),
        }


@needs_shared
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "plugins"),
    [
        ("llama-bf16", []),
        ("qwen3_5-bf16", ["gdn"]),
        ("qwen3_5_moe-bf16", ["gdn", "moe_fused"]),
        ("llama-awq-autoawq", ["awq_qpn"]),
        ("qwen3_moe-awq-autoawq", ["awq_qpn", "moe_fused"]),
        ("qwen3-nvfp4-modelopt", ["nvfp4"]),
        ("qwen3_moe-nvfp4-compressed-tensors", ["nvfp4", "moe_fused"]),
    ],
)
def test_two_ranks_on_one_card_run_the_kernels(two, name, plugins, record_property):
    folder, tokens, expected, floor = acceptance(name)
    tuning = "read-write" if name == "llama-awq-autoawq" else "off"
    first, second = two.run(run_on_the_card, folder, tokens, tuning)
    for result in (first, second):
        used = {choice["plugin"] for choice in result["plan"]["choices"]}
        assert used == {"dense", "paged_attention", "direct_load", *plugins}
        assert not result["plan"]["cuda_graphs"]
        assert any("ranks share a card" in note for note in result["plan"]["notes"])
        assert result["share"] < 0.6
    paths = ("prefill", "decode", "batched")
    floors = [relative_error(first[path], expected) / floor for path in paths]
    record_property("prefill, decode and batched decode over the floor", floors)
    assert max(floors) < 2
    assert all(torch.equal(first[path], second[path]) for path in paths)
    assert first["said"] == second["said"]


def results_of(llm):
    logits = torch.cat([llm.logits(TOKENS), *stepwise_logits(llm, [TOKENS] * 3, 5)])
    return logits, llm.generate(PROMPTS, 8) + llm.generate(PROMPTS, 8, temperature=1.0, seed=1)


def run_in_a_group_of_one(rank, folder, device):
    """Counts the collectives on a GPU, by whether they were captured."""
    keywords = {"device": device, "max_batch": 4, "max_step_tokens": 64, "tuning": "off"}
    with core.LLM(folder, **keywords) as llm:
        alone = results_of(llm)
    counts = collections.Counter()

    def counted(name):
        collective = getattr(dist, name)

        def call(*arguments, group):
            if dist.get_backend(group) == "nccl":
                counts[name, torch.cuda.is_current_stream_capturing()] += 1
            collective(*arguments, group=group)

        return mock.patch.object(dist, name, call)

    with counted("all_reduce"), counted("all_gather"), part_of(folder, **keywords) as llm:
        assert llm.selection.ranks.size == 1
        at_load = counts.copy()
        logits, said = results_of(llm)
        assert torch.equal(logits, alone[0])
        assert said == alone[1]
        model, memory = llm.selection.model, llm.selection.memory
        has_graphs = isinstance(llm._engine._runner._prefill, PrefillGraphs)
        graphs = len(memory.graph_sizes), len(prefill_sizes(model)) * has_graphs
    return at_load, counts - at_load, graphs, len(model.blocks)


def test_a_group_of_one_changes_no_bit(hybrid, tmp_path):
    with World(1, tmp_path) as ranks:
        ((*_, graphs, _),) = ranks.run(run_in_a_group_of_one, hybrid, "cpu")
    assert graphs == (0, 0)


def fail_between_replays(rank, folder):
    with part_of(folder, device="cuda:0", max_batch=1, max_step_tokens=16, tuning="off") as llm:
        pieces, ranks = llm.stream([1, 2, 3], 50), llm.selection.ranks
        next(pieces), next(pieces)
        ranks.fail(ZeroDivisionError("by design"))  # as if another had, so NCCL is aborted
        problem = refusal(list, pieces)
    return problem, ranks._watch._thread.is_alive(), torch.ones(3, device="cuda").sum().item()


@pytest.mark.gpu
def test_nccl_collectives_are_captured_and_replayed(tiny, tmp_path):
    with World(1, tmp_path, "nccl") as ranks:
        (result,) = ranks.run(run_in_a_group_of_one, tiny("qwen3_5_moe_text")[0], "cuda:0")
    at_load, later, (decodes, prefills), blocks = result
    assert min(decodes, prefills) > 0
    assert at_load["all_reduce", True] == (decodes + prefills) * (1 + blocks)
    assert at_load["all_gather", True] == decodes
    assert set(later) == {("all_gather", False)}  # for a prompt's head, and the sampled tokens


@pytest.mark.gpu
def test_nccl_can_be_aborted_while_its_graphs_live(hybrid, tmp_path):
    with World(1, tmp_path) as ranks:
        (result,) = ranks.run(fail_between_replays, hybrid)
    assert result == ("rank 0 failed: ZeroDivisionError: by design", False, 3)
