"""What the drafters guess. Equal tokens cannot show it: a wrong draft is merely rejected."""

import contextlib
import operator
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import core
from core.engine.histories import Histories
from core.engine.speculation.mtp import MtpDrafter
from core.engine.speculation.ngram import NgramDrafter
from core.engine.speculation.verifier import DraftVerifier
from core.ops import Batch, Span
from support import relative_error
from support.drafts import PlainHead, as_in_graphs, at_random, drafting, with_known_drafts
from support.models import add_draft_head, head_copy, random_tokens, write_checkpoint

SMALL = {"device": "cpu", "max_batch": 4, "max_context": 128, "max_step_tokens": 24}
PROMPTS = [random_tokens(length, seed=length) for length in (1, 16, 49)]
CONTEXT, PAGE = 32, 4


@pytest.fixture(scope="module", params=["qwen3_5_text", "qwen3_5_moe_text"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    model = write_checkpoint(request.param, folder)
    return folder, PlainHead(model, add_draft_head(folder, stacked=True))


@contextlib.contextmanager
def recording():
    """Gives a list of each sequence's tokens at each step with drafts, and its drafts' logits."""
    records, steps, logits = [], [], []
    choose, forward, accept = MtpDrafter.choose, DraftVerifier.forward, DraftVerifier.accept

    def note(verifier, *arguments):
        step, stacked = steps.pop(), torch.stack(logits, dim=1)
        logits.clear()
        for sequence, rows in zip(step.sequences, stacked, strict=False):
            if not sequence.finish_reason:
                records.append((list(sequence.tokens), rows))
        return accept(verifier, *arguments)

    with (
        mock.patch.object(MtpDrafter, "choose", lambda d, x: logits.append(x) or choose(d, x)),
        mock.patch.object(DraftVerifier, "forward", lambda *a: steps.append(a[1]) or forward(*a)),
        mock.patch.object(DraftVerifier, "accept", note),
    ):
        yield records


@pytest.mark.parametrize("is_padded", [False, True])
def test_the_heads_cache_keeps_up_through_chunks_drafts_plain_steps_and_hits(checkpoint, is_padded):
    folder, plain = checkpoint
    with with_known_drafts(folder, **SMALL, prefix_cache=True) as llm:
        with drafting(llm, min):
            llm.drafts.tell(PROMPTS, llm.generate(PROMPTS, 20, cache_salt="another"), right=0.75)
        padding = as_in_graphs(llm) if is_padded else contextlib.nullcontext()
        with padding, drafting(llm, at_random(1)), recording() as records:
            llm.generate(PROMPTS, 20)
            assert llm.generate(PROMPTS[-1], 6)[0].cached_tokens == 48
        assert llm.stats()["accepted_tokens"] > 10
    for tokens, logits in records:
        assert relative_error(logits, plain.logits(tokens, len(logits))) < 1e-4


def drafts_with_copy(rank, folder, ranks, is_copied):
    read, seen = DraftVerifier.read_drafts, []
    with (
        head_copy(is_copied),
        core.LLM(folder, **SMALL, speculation="mtp", tensor_parallel=ranks) as llm,
        mock.patch.object(DraftVerifier, "read_drafts", lambda v: seen.extend(read(v)) or read(v)),
    ):
        assert bool(llm._loop.engine._runner._network.shortlist) == is_copied
        return llm.generate(PROMPTS, 30), seen


def test_the_small_head_drafts_what_the_full_one_does_from_all_of_the_vocabulary(checkpoint, two):
    expected, full = drafts_with_copy(0, checkpoint[0], 1, False)
    assert {token // 50 for drafts in full for token in drafts} == {0, 1, 2, 3}
    first, second = two.run(drafts_with_copy, checkpoint[0], 2, True)
    assert first == second
    for replies, small in (drafts_with_copy(0, checkpoint[0], 1, True), first):
        assert replies == expected
        assert sum(map(operator.eq, small, full)) > 0.95 * len(full)


def looked_up(tokens, count):
    def match(end):
        pairs = zip(tokens[end::-1], tokens[:-6:-1], strict=False)
        return next((n for n, (a, b) in enumerate([*pairs, (0, 1)]) if a != b), 0), end

    source, extended = max(map(match, range(len(tokens) - 1)))[1] + 1, list(tokens)
    for index in range(count):
        extended.append(extended[source + index])
    return extended[len(tokens) :]


@settings(deadline=None, max_examples=200, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=CONTEXT - 8), min_size=1, max_size=3),
    st.integers(1, 7),
)
def test_lookup_copies_what_followed_the_longest_and_latest_match(texts, count):
    histories = Histories(len(texts), CONTEXT, torch.device("cpu"))
    histories.tokens.copy_(torch.arange(CONTEXT) % 3)  # What earlier sequences have left.
    spans = []
    for row, text in enumerate(texts):
        histories.tokens[row, : len(text) - 1] = torch.tensor(text[:-1])
        pages = [0] * -(-(len(text) + count) // PAGE)
        spans.append(Span(start=len(text) - 1, count=1 + count, slot=row, pages=pages))
    newest, rows = torch.tensor([text[-1] for text in texts]), torch.arange(len(texts))
    batch = Batch.pack(spans, "cpu", draft_rows=1 + count)
    drafts = NgramDrafter(histories, PAGE).draft(newest, rows, batch)
    assert drafts.tolist() == [looked_up(text, count) for text in texts]


def test_lookup_knows_the_tokens_that_the_host_has_not_read(tiny):
    read, seen = DraftVerifier.read_drafts, []

    def note(verifier):
        live = zip(verifier._latest.sequences, read(verifier), strict=True)
        seen.extend((list(s.tokens), drafts) for s, drafts in live if not s.finish_reason)
        return read(verifier)

    with core.LLM(tiny("llama")[0], **SMALL, speculation="auto") as llm:
        llm._loop.engine.runs_ahead = True
        with (
            as_in_graphs(llm),
            drafting(llm, at_random()),
            mock.patch.object(DraftVerifier, "read_drafts", note),
        ):
            llm.generate(PROMPTS, 40, logit_bias={5: 9.0, 6: 9.0}, temperature=2.0, top_k=2, seed=0)
        assert llm.stats()["accepted_tokens"] > 10
    assert [drafts for _, drafts in seen] == [looked_up(text, len(drafts)) for text, drafts in seen]
