"""Drafts through the kernels and their graphs, in 16 bits.

Rounding could change a token there. So the temperature is so high that the seed alone decides
them, and it is the logprobs that show whether the caches were right.
"""

from unittest import mock

import pytest
import torch

import core
from benchmarks.common import random_llm
from core.engine.speculation.verifier import DraftVerifier
from support.drafts import (
    PlainHead,
    at_random,
    counting,
    drafting,
    require_overflow_to_be_contained,
    with_known_drafts,
)
from support.loop import assert_all_returned
from support.models import (
    FOUR_B,
    add_draft_head,
    head_copy,
    random_tokens,
    write_checkpoint,
    write_config,
)
from support.ranks import World, part_of

pytestmark = pytest.mark.gpu

SMALL = {"max_batch": 4, "max_context": 2100, "max_step_tokens": 64, "tuning": "off"}
PROMPTS = [random_tokens(length, seed=length) for length in (1, 14, 15, 16, 90)]
BY_SEED = {"temperature": 1e9, "seed": 0, "ignore_eos": True, "logprobs": 0}
PORTABLE = {"force": {"attention": "paged_attention.flash", "recurrence": "gdn.packed"}}
COMPARED = 500  # tokens at a time, since a few tied experts would decide among fewer
CASES = {
    "hybrid": ("wide_hybrid", {}),
    "portable kernels": ("wide_hybrid", PORTABLE | {"dtype": "float16"}),
    "no graphs": ("wide_hybrid", {"cuda_graphs": False}),
    "the reference sampler": ("wide_hybrid", {"force": {"sampling": "reference"}}),
    "FP8 KV": ("wide_hybrid", {"kv_dtype": "fp8"}),
    "experts": ("qwen3_5_moe_text", {}),
    "offloaded experts": ("qwen3_5_moe_text", {"moe_backend": "offload"}),
    "Mamba-2": ("nemotron", {}),
    "windows": ("gpt-oss", {}),
}


def write(family, folder):
    model = write_checkpoint(family, folder, max_position_embeddings=4096)
    is_qwen = model.config.model_type.startswith("qwen3_5")
    return model, add_draft_head(folder, stacked=True) if is_qwen else None


def logprobs_of(replies):
    return torch.tensor([value for r in replies for row in r.logprobs for value in row.values()])


def require_plain_accuracy(folder, model, prompts, new_tokens, keywords):
    with core.LLM(folder, **SMALL | keywords) as llm:
        plain = llm.generate(prompts, new_tokens, **BY_SEED)
    with with_known_drafts(folder, **SMALL | keywords) as llm:
        assert llm.selection.cuda_graphs == keywords.get("cuda_graphs", True)
        llm.drafts.tell(prompts, plain, right=0.8)
        with drafting(llm, at_random()), counting(llm) as counts:
            found = llm.generate(prompts, new_tokens, **BY_SEED)
        assert_all_returned(llm)
    assert [reply.token_ids for reply in found] == [reply.token_ids for reply in plain]
    assert counts["accepted_tokens"] > counts["generated_tokens"] / 4

    def exact(prompt, reply):
        tokens = torch.tensor([prompt + reply.token_ids])
        rows = model(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        return rows.gather(1, tokens[0, len(prompt) :, None])[:, 0]

    expected = torch.cat(list(map(exact, prompts, plain)))
    ours, floor = ((logprobs_of(replies) - expected).abs() for replies in (found, plain))
    for some, plain_ones in zip(ours.split(COMPARED), floor.split(COMPARED), strict=True):
        assert some.quantile(0.8) < 1.5 * plain_ones.quantile(0.8)


@pytest.mark.parametrize(("family", "keywords"), CASES.values(), ids=CASES)
def test_steps_with_drafts_are_as_accurate_as_plain_ones(tmp_path, family, keywords):
    require_plain_accuracy(tmp_path, write(family, tmp_path)[0], PROMPTS, 100, keywords)


@pytest.mark.parametrize("case", ["hybrid", "portable kernels", "experts", "Mamba-2"])
def test_a_wrong_draft_that_overflows_harms_nothing(tmp_path, case):
    family, keywords = CASES[case]
    write(family, tmp_path)
    require_overflow_to_be_contained(tmp_path, **SMALL | keywords)


def test_no_error_builds_up_over_2000_tokens(tmp_path):
    require_plain_accuracy(tmp_path, write("wide_hybrid", tmp_path)[0], PROMPTS[1:2], 2000, {})


@pytest.mark.parametrize("is_copied", [False, True], ids=["the full head", "its 4-bit copy"])
def test_the_captured_head_drafts_what_a_plain_one_does(tmp_path, is_copied):
    plain, read, seen = PlainHead(*write("wide_hybrid", tmp_path)), DraftVerifier.read_drafts, []

    def note(verifier):
        drafts, tables = read(verifier), llm._loop.engine.scheduler.cache.block_tables
        for sequence in filter(tables.__contains__, verifier._latest.sequences):
            guessed = llm.drafts.guessed[tables[sequence].sampler_row]
            seen.append((list(sequence.tokens), len(drafts[0]), int(guessed)))
        return drafts

    with head_copy(is_copied), with_known_drafts(tmp_path, **SMALL) as llm:
        with drafting(llm, min):
            llm.drafts.tell(PROMPTS[:3], llm.generate(PROMPTS[:3], 50, **BY_SEED), right=0.7)
        pick = at_random()
        with (
            drafting(llm, lambda counts: pick(counts[:3])),
            mock.patch.object(DraftVerifier, "read_drafts", note),
        ):
            llm.generate(PROMPTS[:3], 50, **BY_SEED)
    agreed = [int(plain.logits(tokens, count)[-1].argmax()) == last for tokens, count, last in seen]
    assert sum(agreed) > 0.8 * len(agreed) > 15


def test_captured_lookup_and_masks_repeat_a_forced_reply(chat_model):
    with core.LLM(chat_model, speculation="ngram", tuning="off", max_batch=4) as llm:
        chats = [[{"role": "user", "content": text}] for text in "abc"]
        replies = llm.generate(
            chats, 200, regex="(xyz7,){20}", template_args={"enable_thinking": False}
        )
        stats = llm.stats()
    assert [reply.text for reply in replies] == ["xyz7," * 20] * 3
    assert stats["accepted_tokens"] > stats["generated_tokens"] / 2


@pytest.mark.parametrize("speculation", ["auto", "ngram"])
def test_the_peak_of_memory_is_within_the_plan(tmp_path, speculation):
    write_config(tmp_path, FOUR_B | {"num_hidden_layers": 4, "mtp_num_hidden_layers": 1})
    keywords = {"max_batch": 16, "max_context": 1024, "max_step_tokens": 256, "tuning": "off"}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with random_llm.load(tmp_path, has_tokenizer=False, speculation=speculation, **keywords) as llm:
        with drafting(llm, max):
            llm.generate([PROMPTS[-1]] * 16, 20, temperature=1.0, top_p=0.9, logprobs=5)
        assert llm.stats()["drafted_tokens"]
        memory = llm.selection.memory
    peak = torch.cuda.max_memory_reserved() - before
    assert peak < memory.planned_bytes - memory.parts["CUDA context"]


def draft_alone_and_in_a_group_of_one(rank, folder):
    found, keywords = [], SMALL | {"speculation": "mtp", "device": "cuda:0"}
    for load in (core.LLM, part_of):
        with load(folder, **keywords) as llm:
            assert llm.selection.cuda_graphs
            found.append((llm.generate(PROMPTS, 40, temperature=0.7, seed=1), llm.stats()))
    return found


def test_drafts_are_captured_with_nccls_collectives(tmp_path):
    write("wide_hybrid", tmp_path / "model")
    with World(1, tmp_path, "nccl") as ranks:
        ((alone, grouped),) = ranks.run(draft_alone_and_in_a_group_of_one, tmp_path / "model")
    assert grouped == alone
    assert grouped[1]["drafted_tokens"]
