"""Drafts change no token, however they are sampled and wherever a reply ends."""

import functools
import random
from unittest import mock

import pytest
import torch

import core
from support.draft_pairs import (
    DRAFTERS,
    PROMPTS,
    SEEDED,
    SMALL,
    folders,
    outcomes,
    pairs,
)
from support.drafts import (
    as_in_graphs,
    at_random,
    counting,
    drafting,
    require_overflow_to_be_contained,
    with_known_drafts,
)
from support.models import random_tokens
from support.scripted import saying, scripted

__all__ = ["folders", "pairs"]  # fixtures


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


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron"])
def test_a_wrong_draft_that_overflows_harms_nothing(folders, family):
    require_overflow_to_be_contained(folders(family), **SMALL)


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
