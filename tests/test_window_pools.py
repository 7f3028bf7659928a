"""Windowed layers hold only their window: the plan's figures, and what such pools are good for."""

import random

import attrs
import pytest

import core
from core.cli.bench.roofline import decode_bytes, prefill_flops, step_bytes
from core.cli.bench.workload import Workload
from core.engine.cache.manager import CacheManager
from core.engine.cache.tensors import layout_of
from core.engine.scheduler import Scheduler
from core.engine.sequence import Sequence
from core.ops import KVCache
from core.selection.agreement import _tightest
from support import described_gpu
from support.loop import assert_all_returned
from support.models import random_tokens, write_checkpoint, write_config

PAGE = 16
LAYER_BYTES = 2 * 8 * 128 * 2  # of one token
MISTRAL = {
    "model_type": "mistral",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
MIXED = {
    "sliding_window": 1024,
    "layer_types": (["sliding_attention"] * 7 + ["full_attention"]) * 4,
}
NARROW = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 16}
WINDOW = 1024 + 2 * PAGE  # with its edges
HALF = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def plan(tmp_path):
    def plan(changes=MIXED, gib=80, **keywords):
        folder = write_config(tmp_path, MISTRAL | changes)
        keywords = {"max_context": 32768, "device": described_gpu(gib=gib)} | keywords
        return core.select_backends(folder, **keywords)

    return plan


def tokens_of(selection):
    return [group["tokens"] for group in selection.to_dict()["model"]["kv_groups"]]


def test_a_windowed_pool_needs_a_window_and_a_step_and_grows_by_windows(plan):
    selection = plan(max_batch=8)
    model, full, windowed = selection.to_dict()["model"], 8 * 32768, 8 * WINDOW + 2048
    assert selection.memory.parts["KV cache"] == (4 * 32768 + 28 * (WINDOW + 2048)) * LAYER_BYTES
    assert model["kv_tokens"] == full
    assert model["kv_groups"] == [
        {"window": None, "layers": 4, "tokens": full, "bytes": 4 * full * LAYER_BYTES},
        {"window": 1024, "layers": 28, "tokens": windowed, "bytes": 28 * windowed * LAYER_BYTES},
    ]
    assert "28 layer(s) with a window of 1024 hold 10496 tokens in 1.12 GiB" in str(selection)


def test_the_prefix_cache_gives_a_windowed_pool_the_memory_that_is_left(plan):
    settings = {"max_batch": 8, "prefix_cache": True}
    assert tokens_of(plan(NARROW, **settings)) == [8 * 32768, 8 * 32768]
    selection = plan(NARROW, gib=40, **settings)
    assert tokens_of(selection)[0] == 8 * 32768 > tokens_of(selection)[1]
    assert 0 <= selection.memory.available_bytes - selection.memory.planned_bytes < 2**20


def test_the_prefix_cache_gets_a_window_for_every_1024_tokens_of_the_full_pool(plan):
    full, windowed = tokens_of(plan(NARROW, gib=28, max_batch=8, prefix_cache=True))
    assert full < 8 * 32768
    assert (windowed - 2048) / (128 + 2 * PAGE) == pytest.approx(full / 1024, abs=1)


@pytest.mark.parametrize("max_batch", [1, 2])
def test_a_windowed_pool_does_not_limit_the_automatic_step(plan, max_batch):
    selection = plan({}, max_batch=max_batch, max_step_tokens="auto")
    assert selection.model.max_step_tokens == 16384
    assert tokens_of(selection) == [max_batch * (4096 + 2 * PAGE) + 16384]


def test_a_context_costs_no_kv_cache_if_all_layers_have_windows(plan):
    short, auto = (plan({}, gib=18, max_context=context) for context in (8192, "auto"))
    assert auto.model.max_context >= 32768
    for selection in (short, auto):
        assert selection.memory.parts["KV cache"] == 32 * (4096 + 2 * PAGE + 2048) * LAYER_BYTES


def test_a_window_that_holds_the_context_is_planned_as_none(plan):
    windowed, plain = (plan(c, max_context=1024) for c in (MIXED, {"sliding_window": None}))
    assert windowed.memory == plain.memory
    assert "layer(s)" not in str(windowed)


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("gib", [16.5, 18, 24, 40])
def test_automatic_plans_fit_and_give_every_sequence_its_window(plan, gib, prefix_cache):
    settings = {"gib": gib, "max_context": "auto", "prefix_cache": prefix_cache}
    usual, larger = (plan(max_step_tokens=step, **settings) for step in (2048, "auto"))
    for selection in (usual, larger):
        memory, model, (full, windowed) = selection.memory, selection.model, tokens_of(selection)
        assert memory.planned_bytes <= memory.available_bytes
        assert memory.parts["KV cache"] + memory.spare_kv_bytes == LAYER_BYTES * (
            4 * full + 28 * windowed
        )
        assert full >= max(model.max_context, 1024 * memory.max_batch)
        assert windowed >= memory.max_batch * WINDOW + model.max_step_tokens
    for ours, theirs in zip(tokens_of(larger), tokens_of(usual), strict=True):
        assert ours >= 0.75 * theirs - PAGE
    assert gib < 40 or larger.model.max_step_tokens > 2048


def test_a_shortage_says_that_the_step_counts_towards_windowed_layers(plan):
    tied = {"tie_word_embeddings": True}
    needed = plan(tied, max_batch=1).memory.needed_bytes
    with pytest.raises(core.ArchfitError, match="only its 4096 tokens and one step, so a smaller"):
        plan(tied, memory_limit=needed - 1)


def test_ranks_take_the_smallest_pool_of_each_group(plan):
    selection = plan(max_batch=8)
    plans = [attrs.evolve(selection.memory, group_pages=p) for p in ((3000, 200), (2048, 300))]

    class Ranks:
        def exchange(self, doing, value):
            return plans

    agreed = _tightest(Ranks(), plans[0], selection.model)
    assert agreed.group_pages == (2048, 200)
    assert agreed.spare_kv_bytes == 28 * (200 * PAGE - WINDOW - 2048) * LAYER_BYTES


def test_the_roofline_counts_only_what_a_window_sees(plan):
    model, plain = plan().model, plan({"sliding_window": None}).model
    unseen = step_bytes(plain, [5000, 100]) - step_bytes(model, [5000, 100])
    assert unseen == 28 * (5000 - 1024) * LAYER_BYTES
    work = Workload(requests=4, input_tokens=1000, output_tokens=100)
    steps = sum(step_bytes(model, [context] * 2) for context in range(1001, 1100))
    assert decode_bytes(model, work, concurrency=2) == pytest.approx(2 * steps, rel=1e-12)
    work = Workload(requests=1, input_tokens=3000, output_tokens=2)
    pairs = sum(max(0, position - 1024) for position in range(1, 3001))
    assert prefill_flops(plain, work) - prefill_flops(model, work) == 28 * pairs * 4 * 32 * 128


@pytest.fixture(scope="module")
def half_windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half windowed")
    write_checkpoint("mistral", folder, **HALF)
    return folder


@pytest.mark.parametrize("changes", [{}, {"prefix_cache": True}, {"kv_dtype": "fp8"}], ids=str)
def test_the_allocated_bytes_are_the_planned_ones(half_windowed, monkeypatch, changes):
    caches, allocate = [], KVCache.allocate
    monkeypatch.setattr(KVCache, "allocate", lambda *a: caches.append(allocate(*a)) or caches[-1])
    with core.LLM(half_windowed, device="cpu", max_batch=3, max_step_tokens=32, **changes) as llm:
        memory, groups = llm.selection.memory, llm.selection.to_dict()["model"]["kv_groups"]
    windowed, full = (cache.keys.nbytes + cache.values.nbytes for cache in caches)
    assert [full, windowed] == [group["bytes"] for group in groups]
    assert full + windowed == memory.parts["KV cache"] + memory.spare_kv_bytes
    assert windowed == full if "prefix_cache" in changes else windowed < full


def test_the_stats_count_in_pages_of_the_first_pool(half_windowed):
    settings = {"device": "cpu", "max_batch": 1, "max_context": 384, "max_step_tokens": 32}
    with core.LLM(half_windowed, **settings) as llm:
        assert llm.selection.memory.group_pages == (24, 6)
        full, windowed = (group.pool for group in llm._loop.engine.scheduler.cache.groups)
        for pool, pages, used in ((full, 2, 2), (windowed, 3, 12), (full, 18, 20)):
            for _ in range(pages):
                pool.take()
            assert llm.stats().items() >= {"kv_pages": 24, "used_kv_pages": used}.items()


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_replies_are_the_same_in_the_least_pools(half_windowed, prefix_cache):
    settings = {"device": "cpu", "max_batch": 4, "max_context": 256, "max_step_tokens": 32}
    prompts = [random_tokens(length, seed=length) for length in (5, 6, 7, 150, 150, 40)]
    with core.LLM(half_windowed, **settings) as llm:
        expected, needed = llm.generate(prompts, 50, logprobs=0), llm.selection.memory.needed_bytes
    with core.LLM(half_windowed, memory_limit=needed, prefix_cache=prefix_cache, **settings) as llm:
        assert llm.selection.memory.group_pages == (16, 6)
        for ours, theirs in zip(llm.generate(prompts, 50, logprobs=0), expected, strict=True):
            assert ours.logprobs == [pytest.approx(entry, abs=1e-4) for entry in theirs.logprobs]
        assert llm.stats()["preemptions"]
        assert_all_returned(llm)


class Traffic:
    """Runs the scheduler on a plan's pools, without a model."""

    def __init__(self, selection, windows=None, tokens=None):
        """As if memory were short, the pools may hold only so many `windows` or `tokens`."""
        layout, self.rng = layout_of(selection, selection.model), random.Random(0)
        pages = list(layout.pages)
        if windows:
            pages[-1] = (windows * (layout.windows[-1] + 2 * PAGE) + 2048) // PAGE
        if tokens:
            pages[0] = tokens // PAGE
        layout = attrs.evolve(layout, pages=tuple(pages))
        self.scheduler = Scheduler(CacheManager(layout), selection.model.max_step_tokens)

    def text(self, length):
        return self.rng.choices(range(1000), k=length)

    def run(self, *sequences):
        """Return the rows of each step."""
        rows = []
        for sequence in sequences:
            self.scheduler.add(sequence)
        while step := self.scheduler.next_step():
            rows.append(sum(span.count for span in step.spans))
            for sequence in step.sampled:
                sequence.append(self.rng.randrange(1000))
                if sequence.finish_reason:
                    self.scheduler.remove(sequence)
        assert all(sequence.finish_reason for sequence in sequences)
        return rows

    def send(self, prompt, new=20, points=()):
        self.run(sequence := Sequence(list(prompt), len(prompt) + new, resume_points=points))
        return sequence


each_model = pytest.mark.parametrize(
    "changes", [MIXED, {"sliding_window": 1024}], ids=["7:1", "all"]
)


@each_model
def test_planned_pools_schedule_as_pools_of_whole_contexts_do(plan, changes):
    rng = random.Random(0)
    lengths = [(rng.randrange(1, 9000), rng.randrange(1, 60)) for _ in range(40)]
    steps = [
        Traffic(plan(each, max_batch=8)).run(*(Sequence([0] * n, n + new) for n, new in lengths))
        for each in (changes, {"sliding_window": None})
    ]
    assert steps[0] == steps[1]


@each_model
def test_chats_in_turns_resume_although_long_prompts_pass_between(plan, changes):
    """Each turn's template rewrites the last reply, which is longer than the window."""
    traffic = Traffic(plan(changes, max_batch=4, prefix_cache=True), windows=16)
    system = traffic.text(1500)
    histories = [list(system) for _ in range(3)]
    for turn in range(4):
        for index, history in enumerate(histories):
            old = len(history) if turn or index else 0
            history += traffic.text(2500)
            found = traffic.send(history + traffic.text(5), 1100, (len(system), len(history)))
            assert found.cached_tokens == old // PAGE * PAGE
        traffic.send(traffic.text(25000))
    opening = system + traffic.text(50)
    assert traffic.send(opening, points=(1500, 1549)).cached_tokens == 1500 // PAGE * PAGE


@each_model
@pytest.mark.parametrize("new", range(1100, 1116, 5))
def test_the_end_of_a_reply_outlasts_a_long_prompt(plan, changes, new):
    traffic = Traffic(plan(changes, max_batch=2, prefix_cache=True), windows=8)
    history = traffic.send(traffic.text(2001), new).tokens
    traffic.send(traffic.text(30000))
    assert traffic.send([*history, 0]).cached_tokens == (len(history) - 1) // PAGE * PAGE


@each_model
def test_a_document_that_two_prompts_share_is_kept_for_the_third(plan, changes):
    traffic = Traffic(plan(changes, max_batch=2, prefix_cache=True), windows=8)
    document, hits = traffic.text(8000), []
    for _ in range(3):
        hits.append(traffic.send(document + traffic.text(300)).cached_tokens)
        traffic.send(traffic.text(20000))
    assert hits[:2] == [0, 0]
    assert hits[2] >= 8000 - PAGE


@each_model
def test_replies_to_one_long_prompt_compute_it_once(plan, changes):
    traffic = Traffic(plan(changes, max_batch=4, prefix_cache=True), windows=16)
    prompt = traffic.text(20000)
    rows = traffic.run(*(Sequence(list(prompt), 20010) for _ in range(6)))
    assert sum(rows) <= 20000 + 6 * (PAGE + 10)


def test_many_more_chats_than_sequences_resume(plan):
    traffic = Traffic(plan(NARROW, gib=24, max_batch=4, prefix_cache=True))
    histories = [[] for _ in range(32)]
    for _ in range(3):
        for history in histories:
            old = len(history)
            history += traffic.text(1000)
            found = traffic.send(history + traffic.text(5), points=(len(history),))
            assert found.cached_tokens == old // PAGE * PAGE


def busy_traffic(plan, windows, tokens):
    """Pools that are full of earlier prompts, as they are once a server has run for a while."""
    selection = plan(NARROW, max_context=8192, max_batch=4, prefix_cache=True)
    traffic = Traffic(selection, windows, tokens)
    for _ in range(windows + 16):
        traffic.send(traffic.text(300), new=1)
    return traffic


def test_a_document_resumes_near_its_end_after_other_traffic(plan):
    traffic = busy_traffic(plan, windows=32, tokens=32768)
    document = traffic.text(7000)
    traffic.send(document + traffic.text(300))
    for _ in range(3):
        traffic.send(traffic.text(4000))
    assert traffic.send(document + traffic.text(300)).cached_tokens > 7000 - 2048


def test_a_preempted_sequence_resumes_near_the_end_of_what_the_full_pool_kept(plan):
    traffic = busy_traffic(plan, windows=8, tokens=10400)
    rows = traffic.run(*(Sequence(traffic.text(5000), 8000) for _ in range(2)))
    assert traffic.scheduler.preemptions == 1
    # The older sequence evicts 2,800 tokens of the younger, which has a window every 800.
    assert sum(rows) - 2 * 7999 <= 2800 + 800
