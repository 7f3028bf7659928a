"""Several ranks against one process. A function that takes `rank` runs on each of them."""

import contextlib
import io
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from safetensors.torch import load_file, save_file

import core
from core.checkpoint.header import read_header
from core.engine.loading import load_engine
from core.engine.warm_up import warm_up
from core.ops.load import ReferenceLoad
from support import ROOT, needs_shared
from support.acceptance import SUPPORTED, acceptance
from support.models import (
    CONFIGS,
    edit_json,
    stepwise_logits,
    write_checkpoint,
    write_tokenizer,
)
from support.ranks import PROMPTS, TOKENS, load, part_of, refusal, torchrun
from support.writers import WRITERS, mixed_checkpoint, quantize_checkpoint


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
@pytest.mark.parametrize("folder", SUPPORTED, ids=lambda f: f.name)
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


def as_on_a_gpu(selection, model):
    engine = load_engine(selection, model)
    engine.runs_ahead = True
    warm_up(engine, selection, model)
    return engine


def converse(rank, folder, ranks):
    """With room for two sequences, which then take each other's place."""
    keywords = {"max_batch": 2, "max_context": 64, "max_step_tokens": 16}
    with mock.patch("core.engine.llm.load_engine", as_on_a_gpu if ranks > 1 else load_engine):
        llm = core.LLM(folder, device="cpu", tensor_parallel=ranks, **keywords)
    with llm:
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


def lead_or_follow(rank, folder, ranks):
    with core.LLM(folder, device="cpu", tensor_parallel=ranks, max_batch=2) as llm:
        llm._loop.engine.runs_ahead = True
        if rank:
            problems = [refusal(llm.submit, [1]), refusal(llm.follow)]
            llm.follow()
            return problems, llm.stats()
        problem = refusal(llm.generate, [1]) if ranks > 1 else None
        keywords = {"temperature": 1.0, "seed": 5, "presence_penalty": 1.0, "stop": "w17"}
        with ThreadPoolExecutor(3) as threads:
            jobs = list(threads.map(lambda prompt: llm.submit(prompt, 9, **keywords), PROMPTS))
        cancelled = llm.submit([1], 200)
        next(iter(cancelled))
        cancelled.cancel()
        replies = [job.result() for job in jobs], cancelled.result().finish_reason
        return replies, problem, llm.stats()


def test_rank_0_submits_and_cancels_while_the_others_follow(two, editable):
    write_tokenizer(editable)
    (replies, problem, stats), (problems, their_stats) = two.run(lead_or_follow, editable, 2)
    assert replies == lead_or_follow(0, editable, 1)[0]
    assert stats == their_stats
    assert problem.endswith("rank 0 is at generate() and rank 1 at follow()")
    assert problems == ["submit() is rank 0's: rank 1 calls follow()", problem]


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
