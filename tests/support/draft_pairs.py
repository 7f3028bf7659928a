"""Tiny models in float32, each loaded with drafts and without."""

import functools
from typing import NamedTuple
from unittest import mock

import attrs
import pytest

import core
from core.engine.cache.manager import CacheManager
from support.drafts import (
    counting,
    drafting,
    with_known_drafts,
)
from support.loop import assert_all_returned
from support.models import add_draft_head, random_tokens, write_checkpoint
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
