"""One prompt and its reply, as the engine extends it."""

from itertools import takewhile

import attrs
import torch
from torch import Tensor

from core.device.allocation import explaining_shortage
from core.engine.logprobs import Logprobs
from core.engine.prefix_keys import PrefixKeys
from core.engine.sampling_params import SamplingParams
from core.errors import ArchfitError
from core.text.grammar import Matcher
from core.text.stop_strings import ReplyText


@attrs.define(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, and then what has been generated."""

    limit: int
    """The total length, prompt included, at which the sequence ends."""

    params: SamplingParams = attrs.field(factory=SamplingParams)
    """Its `stop_token_ids` and `logit_bias` include the checkpoint's own."""

    seed: int = 0
    matcher: Matcher | None = None
    text: ReplyText | None = None
    """It is there only to watch for stop strings."""

    logits: Tensor | None = None
    """Where the logits after each token go, for a sequence whose `limit` is its prompt's length."""

    resume_points: tuple[int, ...] = ()
    """Where later prompts are likely to branch off, in ascending order. The default is its end."""

    keys: PrefixKeys | None = attrs.field(init=False, default=None)
    cached_tokens: int | None = attrs.field(init=False, default=None)
    """How much of the prompt the prefix cache had, once it has first joined the batch."""

    prompt_length: int = attrs.field(
        init=False, default=attrs.Factory(lambda self: len(self.tokens), takes_self=True)
    )
    logprobs: list[Logprobs] = attrs.field(init=False, factory=list)
    prompt_logprobs: list[Logprobs | None] = attrs.field(init=False, factory=lambda: [None])
    finish_reason: str | None = attrs.field(init=False, default=None)
    """"stop", "length", "cancelled" or "error"."""

    problem: str = attrs.field(init=False, default="")
    """The cause of an "error"."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs logits for all of its prompt, which no cache holds."""
        return self.limit == self.prompt_length or self.params.prompt_logprobs is not None

    def unscored(self, positions: range) -> range:
        """Those of the positions whose logits it still needs, for `logits` or `prompt_logprobs`."""
        if self.logits is not None:
            return positions
        if self.params.prompt_logprobs is None:
            return range(0)
        first = max(positions.start, len(self.prompt_logprobs) - 1)
        return range(first, min(positions.stop, self.prompt_length - 1))

    def acceptable(self, drafts: list[int]) -> list[int]:
        """The first drafts, up to one that would end the reply.

        The last token of a reply is thus always a sample. Its recurrent state has not gone past
        that, and can be kept for the next turn.
        """
        room = 0 if self.finish_reason else self.limit - len(self.tokens) - 1
        stops = self.params.stop_token_ids
        return list(takewhile(lambda token: token not in stops, drafts[:room]))

    def append(self, token: int) -> None:
        """Add a sampled token, and finish if it is the last."""
        self.tokens.append(token)
        is_stop, is_full = token in self.params.stop_token_ids, len(self.tokens) == self.limit
        if self.matcher and not is_stop:
            self.matcher.accept(token)
            if self.matcher.error:
                return self.fail(f"its grammar failed: {self.matcher.error}")
            is_stop = self.matcher.is_complete
        if self.text and not is_stop:
            try:
                self.text.add([token], last=is_full)
            except ArchfitError as error:  # A few tokenizers decode in their own process.
                return self.fail(str(error))
            is_stop = self.text.stop_string is not None
        self.finish_reason = "stop" if is_stop else "length" if is_full else None
        return None

    def fail(self, problem: str) -> None:
        self.finish_reason, self.problem = "error", problem


def for_logits(tokens: list[int], vocabulary: int) -> Sequence:
    """A sequence that generates nothing, and gets float32 [tokens, vocabulary] on the CPU."""
    with explaining_shortage(torch.device("cpu")):
        logits = torch.empty((len(tokens), vocabulary), dtype=torch.float32, device="cpu")
    return Sequence(tokens, limit=len(tokens), logits=logits)
