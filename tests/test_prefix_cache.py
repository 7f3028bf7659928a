"""A hit gives what a cold run gives, for dense, hybrid and windowed models."""

import math
import random
from unittest import mock

import pytest
import torch

import core
from core.engine.runner import Runner
from support import relative_error
from support.loop import assert_all_returned, held, hosted
from support.models import random_tokens, write_checkpoint
from support.ranks import part_of

PAGE, CHUNK = 16, 40  # A chunk of a prompt then ends inside a page.
WINDOW = {"sliding_window": 19}
MODELS = {
    "dense": ("qwen3", {}),
    "hybrid": ("qwen3_5_text", {}),
    "windowed": ("mistral", WINDOW),
    "half windowed": ("mistral", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
}
SETTINGS = {"device": "cpu", "max_context": 256, "max_step_tokens": CHUNK, "max_batch": 4}
TEXT = random_tokens(200)


def tokens_and_logprobs(completion):
    """Random weights can repeat one token whatever they have read, but not its probability."""
    pairs = zip(completion.token_ids, completion.logprobs, strict=True)
    return completion.token_ids, [entry[token] for token, entry in pairs]


class Pair:
    """A model with the prefix cache, whose replies are compared with those of one without."""

    def __init__(self, kind, warm, cold):
        self.is_hybrid, self.warm, self.cold = kind == "hybrid", warm, cold
        self.scheduler = warm._loop.engine.scheduler

    def generate(self, *prompts, new=4, **keywords):
        found = self.warm.generate(prompts, new, logprobs=0, **keywords)
        self.check(prompts, found, **keywords)
        return found

    def hits(self, *prompts, **keywords):
        """The cached tokens of each prompt, when they are sent one after another."""
        return [self.generate(prompt, **keywords)[0].cached_tokens for prompt in prompts]

    def check(self, prompts, completions, **keywords):
        for prompt, found in zip(prompts, completions, strict=True):
            (cold,) = self.cold.generate([prompt], len(found.token_ids), logprobs=0, **keywords)
            tokens, logprobs = tokens_and_logprobs(cold)
            assert tokens_and_logprobs(found) == (tokens, pytest.approx(logprobs, abs=1e-4))
            assert cold.cached_tokens == 0


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {kind: tmp_path_factory.mktemp("model") for kind in MODELS}
    for kind, (family, changes) in MODELS.items():
        write_checkpoint(family, found[kind], **changes)
    return found


@pytest.fixture(scope="module")
def pairs(folders):
    pairs = {
        kind: Pair(kind, *(core.LLM(f, prefix_cache=on, **SETTINGS) for on in (True, False)))
        for kind, f in folders.items()
    }
    yield pairs
    for pair in pairs.values():
        pair.warm.close()
        pair.cold.close()


@pytest.fixture(params=MODELS)
def pair(request, pairs):
    pair = pairs[request.param]
    pair.scheduler.cache.forget_prefixes()
    yield pair
    assert_all_returned(pair.warm)


only_hybrid = pytest.mark.parametrize("pair", ["hybrid"], indirect=True)


def branch(shared, own, length=40):
    """It has exactly `shared` tokens of the text, and then differs from any other branch."""
    return [*TEXT[:shared], (TEXT[shared] + own) % 200, *random_tokens(length, seed=own)]


@pytest.mark.parametrize("edge", [PAGE, CHUNK, 3 * PAGE, 2 * CHUNK, 3 * CHUNK])
def test_every_shared_length_around_a_page_and_a_chunk(pair, edge):
    """The first request's snapshot lies in its own ending, and must not be the only one."""
    for shared in range(edge - 2, edge + 3):
        first, second, third = pair.hits(
            *(branch(shared, n) for n in (1, 2, 3)), cache_salt=f"{shared}"
        )
        whole_pages = shared // PAGE * PAGE
        if pair.is_hybrid:
            assert (first, second, third) == (0, 0, (whole_pages - PAGE) * (shared >= 3 * PAGE))
        else:
            assert (first, second, third) == (0, whole_pages, whole_pages)


@pytest.mark.parametrize("length", [47, 48, 49, 79, 80, 81, 96, 97])
def test_a_repeated_prompt_computes_only_its_last_page(pair, length):
    assert pair.hits(*[TEXT[:length]] * 3) == [0, *[(length - 1) // PAGE * PAGE] * 2]


@pytest.mark.parametrize("new", range(45, 50))
def test_a_next_turn_resumes_at_the_end_of_the_reply(pair, new):
    """A hybrid's snapshot may then be inside a page, which each of these has to copy."""
    (reply,) = pair.generate(TEXT[:50], new=new)
    history, computed = TEXT[:50] + reply.token_ids, 50 + new - 1
    turns = [[*history, own, own] for own in range(3)]
    hits = [turn.cached_tokens for turn in pair.generate(*turns, new=2)]
    assert hits == [computed if pair.is_hybrid else computed // PAGE * PAGE] * 3


@only_hybrid
def test_the_end_of_a_reply_is_found_after_a_short_turn_has_filled_its_page(pair):
    (reply,) = pair.generate(TEXT[:50], new=100)
    history = TEXT[:50] + reply.token_ids
    turns = [history + TEXT[:count] for count in (12, 12, 20)]
    assert pair.hits(*turns, new=2) == [149] * 3


@pytest.mark.parametrize("seed", range(3))
def test_hits_among_concurrent_prefills_and_decodes(pair, seed):
    """Prompts share a step's budget, so chunks end anywhere, and slots are soon reused."""
    rng = random.Random(seed)
    prompts = [
        branch(rng.choice([70, 71, 130]), rng.randrange(1, 4), rng.randrange(60)) for _ in range(12)
    ]
    jobs = []
    with (
        mock.patch.object(pair.warm._loop.engine, "runs_ahead", seed > 0),
        held(pair.warm) as steps,
    ):
        for prompt in prompts:
            jobs.append(pair.warm.submit(prompt, rng.randrange(1, 30), logprobs=0))
            steps.release(rng.randrange(1, 4))
    found = [job.result() for job in jobs]
    pair.check(prompts, found)
    assert sum(bool(completion.cached_tokens) for completion in found) >= 8


def test_replies_to_one_prompt_share_it(pair):
    before = pair.warm.stats()
    found = pair.generate(*[TEXT[:150]] * 6, temperature=1.0, seed=3)
    first, second, *others = hits = [completion.cached_tokens for completion in found]
    assert (first, others) == (0, [144] * 4)
    assert second >= 144 - 2 * PAGE  # It does not wait a step for so little.
    assert pair.warm.stats()["cached_tokens"] - before["cached_tokens"] == sum(hits)


def evict_all(pool):
    for block in [pool.take() for _ in range(pool.available)]:
        pool.release(block)


@only_hybrid
def test_pages_without_a_snapshot_are_no_hit(pair):
    pair.hits(TEXT[:100])
    evict_all(pair.scheduler.cache.slots)
    assert pair.hits(TEXT[:100], TEXT[:100]) == [0, 80]


def test_nothing_is_a_hit_once_the_pages_of_any_group_are_evicted(pair):
    for group in pair.scheduler.cache.groups:
        pair.hits(TEXT[:100])
        evict_all(group.pool)
        assert pair.hits(TEXT[:100], TEXT[:100]) == [0, 96]


def with_least_pool(folder):
    settings = SETTINGS | {"prefix_cache": True}
    needed = core.select_backends(folder, **settings).memory.needed_bytes
    llm = core.LLM(folder, memory_limit=needed, **settings)
    assert (llm.selection.memory.kv_pages, llm.selection.memory.snapshots) == (16, 0)
    return llm


@pytest.mark.parametrize("pair", ["dense", "hybrid"], indirect=True)
def test_a_preempted_sequence_resumes_from_the_cache(pair, monkeypatch):
    """Together they need 18 pages of 16. The second gives up its last two."""
    prompts, rows, forward = [TEXT[:100], TEXT[100:]], [], Runner.forward
    with with_least_pool(pair.warm.selection.model.repository.name) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(
                Runner,
                "forward",
                lambda r, step, last: rows.extend(step.tokens()) or forward(r, step, last),
            )
            found = llm.generate(prompts, 40, logprobs=0)
        assert llm.stats()["preemptions"] == 1
        assert len(rows) <= 2 * 140 + 2 * PAGE
        assert [completion.cached_tokens for completion in found] == [0, 0]
        pair.check(prompts, found)
        # All pages are now cached, and yet a sequence can have them all.
        pair.check([TEXT[::-1]], llm.generate([TEXT[::-1]], 56, logprobs=0))
        assert llm.stats()["preemptions"] == 1


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_windowed_layers_give_their_old_pages_back(folders, prefix_cache):
    """The pool holds a window and a step, which is less than any one of these sequences."""
    settings = SETTINGS | {"prefix_cache": prefix_cache}
    needed = core.select_backends(folders["windowed"], **settings).memory.needed_bytes
    with core.LLM(folders["windowed"], memory_limit=needed, **settings) as llm:
        replies = llm.generate([TEXT[n : n + 5] for n in range(2)], 250)
        assert [len(reply.token_ids) for reply in replies] == [250] * 2
        assert llm.stats().items() >= {"kv_pages": 7, "preemptions": 0, "steps": 250}.items()


def test_a_salt_keeps_users_apart(pair):
    salts = ["a", "b", None, "a", "b", None, "\ud800"]
    hits = [pair.hits(TEXT[:100], cache_salt=salt)[0] for salt in salts]
    assert hits == [0, 0, 0, 96, 96, 96, 0]


@only_hybrid
@pytest.mark.parametrize("salt", ["", 7, b"a", "a" * 1001], ids=lambda salt: repr(salt)[:5])
def test_a_bad_salt_is_refused(pair, salt):
    with pytest.raises(core.ArchfitError, match="cache_salt must be a string of 1 to 1000"):
        pair.warm.generate([1], cache_salt=salt)


def test_a_prompts_own_logits_are_always_computed(pair):
    pair.hits(TEXT[:100])
    assert torch.equal(pair.warm.logits(TEXT[:100]), pair.cold.logits(TEXT[:100]))
    warm, cold = (llm.generate(TEXT[:100], 1, prompt_logprobs=1) for llm in (pair.warm, pair.cold))
    assert (warm, warm[0].cached_tokens) == (cold, 0)


@only_hybrid
def test_what_a_sequence_with_nan_logits_computed_is_not_kept(pair):
    forward = Runner.forward

    def poisoned(*arguments):
        result = forward(*arguments)
        result.logits.fill_(math.nan)
        return result

    with mock.patch.object(Runner, "forward", poisoned), pytest.raises(core.ArchfitError):
        pair.warm.generate(TEXT[:100])
    assert pair.hits(TEXT[:100], TEXT[:100]) == [0, 96]


@only_hybrid
def test_a_remote_job_reports_its_cached_tokens(pair):
    with hosted(pair.warm) as remote:
        assert [remote.submit(TEXT[:100], 2).result().cached_tokens for _ in "ab"] == [0, 96]


def two_turns(llm):
    (first,) = llm.generate(TEXT[:100], 41, logprobs=0)
    prompts = [TEXT[:100] + first.token_ids + TEXT[:9], TEXT[:100]]
    return prompts, llm.generate(prompts, 4, logprobs=0)


def two_turns_on_a_rank(rank, folder):
    with part_of(folder, prefix_cache=True) as llm:
        prompts, found = two_turns(llm)
    return {"prompts": prompts, "found": found}


@only_hybrid
def test_ranks_hit_alike(pair, folders, two):
    for result in two.run(two_turns_on_a_rank, folders["hybrid"]):
        assert [completion.cached_tokens for completion in result["found"]] == [140, 96]
        pair.check(result["prompts"], result["found"])


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
@pytest.mark.parametrize("kind", ["hybrid", "half windowed"])
def test_hits_through_the_gpus_kernels_and_graphs(folders, kind, kv_dtype):
    """In 16 bits another cut of a prompt rounds differently, so this compares probabilities."""
    settings = {"max_context": 256, "max_batch": 4, "kv_dtype": kv_dtype, "dtype": "float16"}
    with core.LLM(folders[kind], prefix_cache=True, **settings) as llm:
        prompts, found = two_turns(llm)
        assert [completion.cached_tokens for completion in found] == [
            140 if kind == "hybrid" else 128,
            96,
        ]
        for prompt, reply in zip(prompts, found, strict=True):
            cold = llm.logits(prompt + reply.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
            tokens, logprobs = tokens_and_logprobs(reply)
            error = relative_error(torch.tensor(logprobs), cold[range(4), tokens])
            assert error < (0.03 if kv_dtype else 0.005)
