"""A checked prompt with its keywords, and the sequence that is made of it."""

import math
import secrets
from collections.abc import Mapping

import attrs

from core.engine.sampling_params import SamplingParams
from core.engine.sequence import Sequence, for_logits
from core.models.layers import Model
from core.syntax import Tool
from core.syntax.markup import Thought
from core.text.grammar import Grammar, Grammars
from core.text.stop_strings import ReplyText
from core.text.tokenizer import Tokenizer


@attrs.frozen
class Submission:
    """Plain data, so that rank 0 can send it to the others."""

    name: str
    """What errors call the prompt."""

    tokens: list[int]
    params: SamplingParams | None = None
    """None asks for the prompt's logits, and for no reply."""

    grammar: Grammar | None = None
    thought: Thought = Thought.NONE
    tools: Mapping[str, Tool] = attrs.field(factory=dict)
    """The tools whose calls are looked for in the reply."""

    resume_points: tuple[int, ...] = ()


class SequenceFactory:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._grammars = Grammars(tokenizer, model.vocabulary)

    def apply_checkpoint(self, params: SamplingParams, grammar: Grammar | None) -> SamplingParams:
        """Check the keywords against the checkpoint, and add its stop and suppressed tokens."""
        tokenizer, vocabulary = self._tokenizer, self._model.vocabulary
        params.require_within(vocabulary)
        if params.stop:
            tokenizer.require_vocabulary("which stop strings need")
        # After an end token a grammar allows nothing else, so there it always ends the reply.
        ends = frozenset() if params.ignore_eos and not grammar else tokenizer.stop_tokens
        banned = {
            token: -math.inf for token in tokenizer.suppressed_tokens if 0 <= token < vocabulary
        }
        return attrs.evolve(
            params,
            stop_token_ids=params.stop_token_ids | {token for token in ends if token >= 0},
            logit_bias=params.logit_bias | banned,
        )

    def __call__(self, submission: Submission) -> Sequence:
        tokens, params, grammar = list(submission.tokens), submission.params, submission.grammar
        if params is None:
            return for_logits(tokens, self._model.vocabulary)
        return Sequence(
            tokens,
            limit=min(len(tokens) + params.max_new_tokens, self._model.max_context),
            params=params,
            seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
            matcher=grammar and self._grammars.matcher(grammar, tokens),
            text=ReplyText(self._tokenizer.detokenizer(tokens), params.stop)
            if params.stop
            else None,
            resume_points=submission.resume_points,
        )

    def close(self) -> None:
        self._grammars.close()
