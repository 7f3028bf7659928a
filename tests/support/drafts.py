"""An oracle of the draft head, and an engine whose drafts are as right as a test wants."""

import contextlib
import copy
import math
import random
from types import SimpleNamespace
from unittest import mock

import torch

import core
from core.engine.runner import Runner
from core.engine.speculation.stages import Stages
from core.engine.upload import upload_into
from core.ops import Batch, Span


class PlainHead:
    """The draft head from transformers' modules, with nothing cached."""

    def __init__(self, model, tensors):
        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self._model, self._layer = model, type(model.model)(config).eval()
        self._tensors = {name.removeprefix("mtp."): tensor for name, tensor in tensors.items()}
        assert self._layer.load_state_dict(self._tensors, strict=False)[0] == [
            "embed_tokens.weight"
        ]

    @torch.no_grad()
    def logits(self, tokens, count):
        """The logits of `count` greedy drafts after the tokens."""
        hidden = self._model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        following, rows = tokens[1:], []
        for _ in range(count):
            embedded = self._model.model.embed_tokens(torch.tensor(following))
            both = torch.cat([self._norm(embedded, "embedding"), self._norm(hidden, "hidden")], 1)
            y = self._layer(inputs_embeds=(both @ self._tensors["fc.weight"].T)[None])[0][0, -1:]
            rows.append(self._model.lm_head(y[0]))
            hidden, following = torch.cat([hidden, y]), [*following, int(rows[-1].argmax())]
        return torch.stack(rows)

    def _norm(self, x, name):
        gain = 1 + self._tensors[f"pre_fc_norm_{name}.weight"]
        return torch.nn.functional.rms_norm(x, x.shape[-1:], gain, self._model.config.rms_norm_eps)


class KnownDrafts:
    """Has the real drafter do its work, and then drafts from texts that it has been told.

    It reads only tensors in `draft`, so it can be captured. `guessed` has the real drafter's last
    draft for each sampler row.
    """

    def __init__(self, drafter, model, max_batch, device):
        self._drafter, self._vocabulary = drafter, model.vocabulary
        self._table = torch.zeros(max_batch + 1, model.max_context, dtype=torch.long, device=device)
        self._texts, self.guessed = {}, torch.zeros_like(self._table[:, 0])
        self.absorb, self.follow = drafter.absorb, drafter.follow

    def tell(self, prompts, replies, right=1.0):
        """Each token of the replies is drafted rightly with the probability `right`."""
        rng, self._texts = random.Random(0), {}
        for prompt, reply in zip(prompts, replies, strict=True):
            drafts = [(t + (rng.random() >= right)) % self._vocabulary for t in reply.token_ids]
            self._texts[tuple(prompt)] = prompt + drafts

    def prepare(self, step):
        self._drafter.prepare(step)
        for sequence, row in zip(step.sequences, step.sampler_rows, strict=True):
            text = self._texts[tuple(sequence.tokens[: sequence.prompt_length])]
            upload_into(self._table[row, : len(text)], torch.tensor(text))

    def draft(self, newest, rows, batch):
        self.guessed[rows] = self._drafter.draft(newest, rows, batch)[:, -1]
        return self._table[rows[:, None], batch.positions.view(len(rows), -1)[:, 1:]]


def with_known_drafts(folder, **keywords):
    """An LLM that runs ahead as on a GPU. Its `drafts` are `KnownDrafts`."""
    make, made = Runner._drafter, []

    def wrap(runner, model, max_batch):
        made.append(KnownDrafts(make(runner, model, max_batch), model, max_batch, runner._device))
        return made[0]

    with mock.patch.object(Runner, "_drafter", wrap):
        llm = core.LLM(folder, **{"speculation": "auto"} | keywords)
    llm.drafts, llm._loop.engine.runs_ahead = made[0], True
    return llm


@contextlib.contextmanager
def drafting(llm, pick):
    """Meanwhile `pick` chooses each step's drafts among the possible numbers, which include 0."""
    engine = llm._loop.engine
    possible = engine._policy._possible
    with mock.patch.object(engine.scheduler, "_choose_drafts", lambda n: pick(possible(n))):
        yield


@contextlib.contextmanager
def as_in_graphs(llm):
    """Meanwhile steps with drafts refill padded batches, of which backends see only the tensors."""

    def from_tensors(batch):
        columns = (batch.starts, batch.slots, batch.offsets[:-1], batch.offsets[1:], batch.pages)
        found = []
        for start, slot, first, end, pages in zip(*(x.tolist() for x in columns), strict=True):
            if slot >= 0 and end > first:
                assert batch.positions[first:end].tolist() == [*range(start, start + end - first)]
                span = Span(start=start, count=end - first, slot=slot, pages=pages)
                found.append((span, slice(first, end)))
        return found

    verifier = llm._loop.engine._runner._verifier
    with torch.inference_mode():
        shapes = {
            s: Stages(verifier._shared, verifier._padding_batches(*s)) for s in verifier._shapes
        }
    with (
        mock.patch.object(verifier, "_graphs", shapes),
        mock.patch.object(Batch, "real_spans", from_tensors),
    ):
        yield


def at_random(seed=0):
    return random.Random(seed).choice


@contextlib.contextmanager
def counting(llm):
    """Gives a dict that afterwards holds what the block added to `stats()`."""
    before, added = llm.stats(), {}
    yield added
    added |= {name: count - before[name] for name, count in llm.stats().items()}


def require_overflow_to_be_contained(folder, **keywords):
    """Every fourth draft is a token whose embedding is infinite, and which no reply has."""
    prompts, wild = [[1, 2, 3], [4] * 14], 77
    sampling = {"temperature": 1e9, "seed": 0, "logit_bias": {wild: -math.inf}, "ignore_eos": True}
    with with_known_drafts(folder, **keywords) as llm:
        with drafting(llm, min):
            expected = llm.generate(prompts, 40, **sampling)
        with torch.inference_mode():
            llm._loop.engine._runner._network._embedding[wild] = math.inf
        texts = [[t if i % 4 else wild for i, t in enumerate(r.token_ids)] for r in expected]
        llm.drafts.tell(prompts, [SimpleNamespace(token_ids=text) for text in texts])
        with drafting(llm, at_random()):
            assert llm.generate(prompts, 40, **sampling) == expected
        assert llm.stats()["accepted_tokens"] > 10
