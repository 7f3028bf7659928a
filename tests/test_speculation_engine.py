"""Drafts beside the rest of the engine: its caches, failures, running ahead and ranks."""

import math
import random
import shutil
from unittest import mock

import pytest
import torch

import core
from core.engine.network import Network
from core.engine.runner import PendingStep, Runner
from core.engine.sampling_params import SamplingParams
from core.engine.sequence import Sequence
from core.engine.speculation.stages import Stages
from support.draft_pairs import (
    PROMPTS,
    SEEDED,
    SMALL,
    Pair,
    close_to,
    folders,
    outcomes,
    pairs,
    with_pages,
)
from support.drafts import (
    counting,
    drafting,
    with_known_drafts,
)
from support.loop import assert_all_returned
from support.models import random_tokens

__all__ = ["folders", "pairs"]  # fixtures


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt-oss"])
def test_sequences_are_preempted_and_resumed_between_drafts(pairs, family):
    pair = pairs(family)
    with with_pages(pair.drafting, 8):
        expected = pair.plain.generate(PROMPTS[:4], 50, ignore_eos=True, **SEEDED)
        pair.drafting.drafts.tell(PROMPTS[:4], expected, 0.8)
        with drafting(pair.drafting, max), counting(pair.drafting) as counts:
            found = pair.drafting.generate(PROMPTS[:4], 50, ignore_eos=True, **SEEDED)
    assert outcomes(found) == outcomes(expected)
    assert counts["preemptions"]
    assert counts["accepted_tokens"] > 50


def test_pages_that_only_drafts_took_preempt_nobody(pairs):
    """The first ends with its page, and the second then needs the pool's last."""
    pair, prompts = pairs("llama"), [random_tokens(9, seed=1), random_tokens(13, seed=2)]
    texts = [
        pair.plain.generate(p, n, ignore_eos=True)[0] for p, n in zip(prompts, (7, 11), strict=True)
    ]
    pair.drafting.drafts.tell(prompts, texts, right=0.0)
    sequences = [Sequence([*prompts[0]], limit=16), Sequence([*prompts[1]], limit=24)]
    with (
        with_pages(pair.drafting, 3),
        drafting(pair.drafting, max),
        counting(pair.drafting) as counts,
    ):
        list(pair.drafting._loop.engine.generate(sequences))
    assert [s.tokens[s.prompt_length :] for s in sequences] == [text.token_ids for text in texts]
    assert not counts["preemptions"]


@pytest.mark.parametrize("length", [47, 48, 49, 50])
def test_drafts_cost_the_prefix_cache_no_hit(pairs, length):
    """A repeated prompt resumes at its last whole page, and the next turn at the reply's end."""
    pair, prompt = pairs(prefix_cache=True), random_tokens(length, seed=length)
    (whole,), _ = pair.agree([prompt], 50, cache_salt="to see the tokens", **SEEDED)
    stop = next(
        t for i, t in enumerate(whole.token_ids) if i >= 34 and t not in whole.token_ids[:i]
    )
    (first,), _ = pair.agree([prompt], 50, stop_token_ids=[stop], **SEEDED)
    (turn,), _ = pair.agree([[*prompt, *first.token_ids, 7, 8]], 9, logprobs=1)
    assert turn.cached_tokens == length + len(first.token_ids)
    (again,), counts = pair.agree([prompt], 9, logprobs=1)
    assert again.cached_tokens == (length - 1) // 16 * 16
    assert counts["accepted_tokens"]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt-oss"])
@pytest.mark.parametrize("seed", range(3))
def test_sequences_join_stop_and_are_cancelled_and_later_ones_resume_from_them(pairs, family, seed):
    """Whatever a sequence leaves in the prefix cache must be the state after exactly its key."""
    pair, rng = pairs(family, prefix_cache=True), random.Random(seed)
    engine, stops = pair.drafting._loop.engine, frozenset(range(0, 272, 25))
    params, texts, running = SamplingParams(stop_token_ids=stops, logprobs=0), {}, []
    prompts, expected = [], []
    with drafting(pair.drafting, lambda counts: rng.choice([*counts, *counts[-1:] * 5])):
        for _ in range(12):
            earlier = rng.choice([[], *(s.tokens for s in running if len(s.tokens) < 80)])
            prompts.append(earlier + random_tokens(rng.randint(1, 30), rng.randrange(10**6)))
            (reply,) = pair.plain.generate(
                prompts[-1], 40, stop_token_ids=stops, ignore_eos=True, logprobs=0
            )
            expected.append(reply)
            pair.drafting.drafts.tell(prompts, expected, 0.85)
            running.append(Sequence([*prompts[-1]], min(len(prompts[-1]) + 40, 128), params))
            texts[running[-1]] = reply
            engine.add(running[-1])
            for _ in range(rng.randrange(14)):
                engine.step()
            if rng.random() < 0.4:
                engine.cancel(running[-1])
        list(engine.generate([]))
    for sequence, reply in texts.items():
        count = sequence.generated if sequence.finish_reason == "cancelled" else None
        assert sequence.tokens[sequence.prompt_length :] == reply.token_ids[:count]
        assert sequence.logprobs == [*map(close_to, reply.logprobs[:count])]
    assert any(sequence.cached_tokens for sequence in texts)
    assert_all_returned(pair.drafting)


@pytest.mark.parametrize(
    "where", [(Stages, "draft"), (Stages, "forward"), (Stages, "accept"), (Network, "commit")]
)
def test_an_exception_in_a_step_leaves_nothing_for_later_replies(pairs, where):
    pair = pairs()
    pair.agree(PROMPTS[1:2], 12, ignore_eos=True)
    with (
        mock.patch.object(*where, side_effect=ZeroDivisionError),
        drafting(pair.drafting, max),
        pytest.raises(core.ArchfitError, match="ZeroDivisionError"),
    ):
        pair.drafting.generate(PROMPTS[1:2], 12, ignore_eos=True)
    pair.agree(PROMPTS[2:3], 12, ignore_eos=True, logprobs=1)


def test_prompts_are_scored_and_a_reply_fails_beside_others_that_draft(pairs):
    plain, llm = pairs()
    keywords = {"ignore_eos": True, "prompt_logprobs": 1}
    expected = plain.generate(PROMPTS[1:3], 40, **keywords)
    llm.drafts.tell(PROMPTS[1:3], expected, 0.7)
    stuck = {"regex": "aaaab", "logit_bias": {llm.tokenize("b")[0]: -math.inf}}
    with drafting(llm, max):
        going, failing = llm.submit(PROMPTS[1], 40, **keywords), llm.submit(PROMPTS[2], 9, **stuck)
        torch.testing.assert_close(llm.logits(PROMPTS[4]), plain.logits(PROMPTS[4]))
        with pytest.raises(core.ArchfitError, match="allow no token"):
            failing.result()
        found = going.result()
    assert found.token_ids == expected[0].token_ids
    assert found.prompt_logprobs[1:] == [*map(close_to, expected[0].prompt_logprobs[1:])]


def test_steps_with_drafts_are_launched_before_the_last_is_read(pairs, monkeypatch):
    pair, events = pairs(), []
    expected = pair.plain.generate(PROMPTS[:3], 30, ignore_eos=True)
    pair.drafting.drafts.tell(PROMPTS[:3], expected, 0.5)
    launch, read = Runner.forward, PendingStep.read
    monkeypatch.setattr(Runner, "forward", lambda *a: events.append(a[1].drafts) or launch(*a))
    monkeypatch.setattr(PendingStep, "read", lambda step: events.append("v") or read(step))
    counts = iter([3, 1, 2, 3, 3, *[0] * 99])
    with drafting(pair.drafting, lambda _: next(counts)):
        pair.drafting.generate(PROMPTS[:3], 30, ignore_eos=True)
    assert "v3v1v2v3v3vv0" in "".join(map(str, events))


def on_ranks(rank, folder, ranks, expected):
    with with_known_drafts(folder, **SMALL, tensor_parallel=ranks) as llm:
        llm.drafts.tell(PROMPTS, expected, 0.8)
        replies = llm.generate(PROMPTS, 30, ignore_eos=True, **SEEDED)
        return outcomes(replies), llm.stats()


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_ranks_choose_the_same_drafts_by_one_clock(two, folders, pairs, family):
    expected = pairs(family).plain.generate(PROMPTS, 30, ignore_eos=True, **SEEDED)
    first, second = two.run(on_ranks, folders(family), 2, expected)
    assert first == second
    assert first[0] == outcomes(expected)
    assert first[1]["accepted_tokens"]


def test_offloaded_experts_serve_drafts_too(folders, pairs, placement, tmp_path):
    placement()
    folder = shutil.copytree(folders("qwen3_5_moe_text"), tmp_path / "model")
    with with_known_drafts(folder, **SMALL, moe_backend="offload") as llm:
        _, counts = Pair(pairs("qwen3_5_moe_text").plain, llm).agree(PROMPTS, 12, 0.8)
        assert counts["accepted_tokens"]
        assert llm.selection.traffic().misses
