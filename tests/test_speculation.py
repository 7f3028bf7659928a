"""Drafts change no token. In float32, on tiny models, against the same model without drafts."""

import functools
import math
import random
import shutil
from typing import NamedTuple
from unittest import mock

import attrs
import pytest
import torch

import core
from core.engine.cache.manager import CacheManager
from core.engine.network import Network
from core.engine.runner import PendingStep, Runner
from core.engine.sampling_params import SamplingParams
from core.engine.sequence import Sequence
from core.engine.speculation.stages import Stages
from support.drafts import (
    as_in_graphs,
    at_random,
    counting,
    drafting,
    require_overflow_to_be_contained,
    with_known_drafts,
)
from support.loop import assert_all_returned
from support.models import add_draft_head, random_tokens, write_checkpoint
from support.scripted import saying, scripted
from support.tokenizers import byte_level, write_files

END = "<|end|>"
SMALL = {"device": "cpu", "max_batch": 4, "max_context": 128, "max_step_tokens": 24}
PROMPTS = [random_tokens(length, seed=length) for length in (1, 14, 15, 16, 40)]
SEEDED = {"temperature": 0.8, "top_p": 0.9, "seed": 3}
DRAFTERS = {
    "qwen3_5_text": "mtp",
    "qwen3_5_moe_text": "mtp",
    "nemotron": "ngram",  # Mamba-2
    "gpt-oss": "ngram",  # windows, in pools of their own
    "llama": "ngram",
}


class Pair(NamedTuple):
    plain: core.LLM
    drafting: core.LLM

    def agree(self, prompts, new_tokens, right=1.0, pick=max, **keywords):
        """Return the replies, and what the drafts added to `stats()`."""
        expected = self.plain.generate(prompts, new_tokens, **keywords)
        self.drafting.drafts.tell(prompts, expected, right)
        with drafting(self.drafting, pick), counting(self.drafting) as counts:
            found = self.drafting.generate(prompts, new_tokens, **keywords)
        assert_all_returned(self.drafting)
        assert outcomes(found) == outcomes(expected)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.logprobs == (theirs.logprobs and [*map(close_to, theirs.logprobs)])
        return found, counts


def outcomes(replies):
    return [(reply.token_ids, reply.text, reply.finish_reason) for reply in replies]


def with_pages(llm, pages):
    scheduler = llm._loop.engine.scheduler
    tight = attrs.evolve(scheduler.cache.layout, pages=(pages,) * len(scheduler.cache.groups))
    return mock.patch.object(scheduler, "cache", CacheManager(tight))


close_to = functools.partial(pytest.approx, abs=1e-4)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("drafts")
        write_checkpoint(family, folder, vocab_size=272, max_position_embeddings=4096)
        if DRAFTERS[family] == "mtp":
            add_draft_head(folder)
        return write_files(folder, byte_level([END]), eos_token=END)

    return make


@pytest.fixture(scope="module")
def pairs(folders):
    made = {}

    def make(family="qwen3_5_text", **keywords):
        if (key := (family, *keywords.items())) not in made:
            plain = core.LLM(folders(family), **SMALL | keywords | {"prefix_cache": False})
            made[key] = Pair(plain, with_known_drafts(folders(family), **SMALL | keywords))
            assert made[key].drafting.selection.model.speculation.drafter == DRAFTERS[family]
        return made[key]

    yield make
    for pair in made.values():
        for llm in pair:
            llm.close()


@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("family", DRAFTERS)
def test_right_wrong_and_mixed_drafts_of_any_number_give_the_same_tokens(pairs, family, sampling):
    agree = functools.partial(pairs(family).agree, PROMPTS, 20, ignore_eos=True, **sampling)
    _, right = agree(right=1.0)
    assert right["accepted_tokens"] == right["drafted_tokens"] > right["generated_tokens"] / 2
    _, wrong = agree(right=0.0)
    assert wrong["accepted_tokens"] == 0 < wrong["drafted_tokens"]
    assert wrong["steps"] > 1.5 * right["steps"]
    _, mixed = agree(right=0.7, pick=at_random(), logprobs=2)
    assert 0 < mixed["accepted_tokens"] < mixed["drafted_tokens"]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt-oss"])
def test_graphs_pad_their_steps_and_move_positions_on_without_the_host(pairs, family):
    pair = pairs(family)
    with as_in_graphs(pair.drafting):
        _, counts = pair.agree(PROMPTS, 30, 0.7, at_random(), logprobs=1, **SEEDED)
    assert counts["accepted_tokens"]


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron"])
def test_a_step_without_drafts_goes_on_from_those_that_were_accepted(pairs, family, runs_ahead):
    pair, counts = pairs(family), iter([7, 0, 3, 0, 0, 1, 7, 7, 0, 2, *[0] * 40])
    with mock.patch.object(pair.drafting._loop.engine, "runs_ahead", runs_ahead):
        _, added = pair.agree(PROMPTS[1:2], 44, pick=lambda _: next(counts), logprobs=1, **SEEDED)
    assert added["accepted_tokens"] >= 20


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron"])
def test_the_recurrent_state_is_the_same_after_2000_tokens(pairs, family):
    """Tokens alone would hide a slow drift."""
    pair, rng = pairs(family, max_context=2100, max_batch=1), random.Random(0)

    def pick(counts):
        """The last steps are plain, since one with drafts may run a token further."""
        is_ending = pair.drafting.stats()["generated_tokens"] > 1980
        return 0 if is_ending else rng.choice([*counts, 7, 7, 7, 7])

    _, added = pair.agree(PROMPTS[1:2], 2000, 0.85, pick, temperature=1.0, seed=1, ignore_eos=True)
    assert added["accepted_tokens"] > 1000

    def memories(llm):
        layers = llm._loop.engine._runner._network._recurrences
        last = torch.arange(len(PROMPTS[1]) + 1999)[-3:]
        rings = [state.conv[0, last % state.conv.shape[1]] for _, state in layers]
        return [state.memory[0] for _, state in layers], rings

    torch.testing.assert_close(memories(pair.drafting), memories(pair.plain), atol=1e-5, rtol=1e-4)


def test_penalties_and_a_bias_count_the_drafts_before_each_row(pairs):
    keywords = {"repetition_penalty": 0.7, "presence_penalty": -0.9, "frequency_penalty": 0.35}
    keywords |= {"logit_bias": {5: 2.0}, "ignore_eos": True}
    for family in ("qwen3_5_text", "llama"):  # Lookup reads the same histories.
        replies, counts = pairs(family).agree(PROMPTS, 24, 0.8, at_random(), **keywords)
        assert counts["accepted_tokens"] > 20
        assert any(len(set(reply.token_ids)) < 20 for reply in replies)  # so that the counts matter


@pytest.mark.parametrize("right", [1.0, 0.6])
@pytest.mark.parametrize(
    "grammar",
    [{"regex": "[a-z]{3}(, [0-9]{1,3}){4}!"}, {"json_schema": {"enum": ["a long string", "b"]}}],
    ids=["regex", "schema"],
)
def test_each_row_gets_the_mask_after_its_drafts(pairs, grammar, right):
    replies, counts = pairs().agree(PROMPTS, 40, right, temperature=1.0, seed=2, **grammar)
    assert {reply.finish_reason for reply in replies} == {"stop"}
    assert counts["accepted_tokens"] > 5


@pytest.mark.parametrize("length", range(2, 12))
def test_a_reply_ends_inside_a_run_of_right_drafts(pairs, length):
    """At its length, at a stop token, and at a stop string, which the drafts go on past."""
    pair, prompts = pairs(), PROMPTS[1:2]
    keywords = {"regex": "[a-z]{30}", "temperature": 5.0, "seed": 6}
    (whole,), _ = pair.agree(prompts, 20, **keywords)
    ends = [
        {"max_new_tokens": length},
        {"stop_token_ids": [whole.token_ids[length]]},
        {"stop": whole.text[length - 1 : length + 1]},
    ]
    for end in ends:
        expected = pair.plain.generate(prompts, **{"max_new_tokens": 20} | keywords | end)
        with drafting(pair.drafting, max), counting(pair.drafting) as counts:
            found = pair.drafting.generate(prompts, **{"max_new_tokens": 20} | keywords | end)
        assert counts["steps"] <= 4
        assert counts["accepted_tokens"] >= len(found[0].token_ids) - 3
        assert outcomes(found) == outcomes(expected)
        assert len(found[0].token_ids) <= length + 1


def test_the_thinking_ends_inside_a_run_of_right_drafts(chat_model):
    said = 'well</think>\n\n{"a": 12345}'
    keywords = {"json_schema": {"type": "object"}, "template_args": {"enable_thinking": True}}
    chat = [{"role": "user", "content": saying(said)}]
    with scripted(chat_model), with_known_drafts(chat_model, device="cpu") as llm:
        llm._loop.engine.runs_ahead = False  # The script goes by the tokens that have been read.
        with drafting(llm, min):
            expected = llm.generate([chat], 60, **keywords)
        llm.drafts.tell([llm.tokenize(chat, template_args=keywords["template_args"])], expected)
        with drafting(llm, max), counting(llm) as counts:
            (found,) = llm.generate([chat], 60, **keywords)
    assert (found.message.reasoning, found.message.content) == ("well", '{"a": 12345}')
    assert found.token_ids == expected[0].token_ids
    assert counts["accepted_tokens"] >= 0.75 * len(found.token_ids)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt-oss"])
def test_replies_run_to_the_very_end_of_the_context(pairs, family):
    prompts = [random_tokens(length, seed=length) for length in (100, 113, 126, 127)]
    for right in (1.0, 0.5):
        replies, counts = pairs(family).agree(prompts, 99, right, ignore_eos=True)
        assert [len(reply.token_ids) for reply in replies] == [28, 15, 2, 1]
        assert counts["accepted_tokens"]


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


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron"])
def test_a_wrong_draft_that_overflows_harms_nothing(folders, family):
    require_overflow_to_be_contained(folders(family), **SMALL)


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


@pytest.mark.parametrize("speculation", ["mtp", "ngram", "auto"])
def test_the_real_drafters_change_no_token(folders, pairs, speculation):
    keywords = {"logit_bias": {5: 2.5, 6: 2.5}, "ignore_eos": True}  # Replies then repeat.
    expected = pairs().plain.generate(PROMPTS, 30, **keywords)
    with core.LLM(folders("qwen3_5_text"), **SMALL, speculation=speculation) as llm:
        assert outcomes(llm.generate(PROMPTS, 30, **keywords)) == outcomes(expected)
        pieces = list(llm.stream(PROMPTS[1], 30, **keywords))
        stats = llm.stats()
    assert [piece.token_ids for piece in pieces] == [[token] for token in expected[1].token_ids]
    assert stats["drafted_tokens"] > stats["accepted_tokens"] >= (speculation == "ngram")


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


@pytest.mark.hub
def test_lookup_halves_the_steps_of_a_reply_that_repeats_its_prompt():
    code = (
        "def mean(values):\n    if not values:\n        raise ValueError('no values were given')\n"
        "    total = 0\n    for value in values:\n        total += value\n"
        "    return total / len(values)\n"
    )
    chat = [{"role": "user", "content": f"Repeat this code exactly:\n\n```python\n{code}```"}]
    replies, steps = {}, {}
    for speculation in ("off", "ngram"):
        keywords = {"device": "cpu", "speculation": speculation, "max_batch": 1}
        with core.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **keywords) as llm:
            replies[speculation] = llm.generate([chat], 64)[0].text
            steps[speculation] = llm.stats()["steps"]
    print(steps, replies["off"])
    assert replies["ngram"] == replies["off"]
    assert 2 * steps["ngram"] <= steps["off"]
