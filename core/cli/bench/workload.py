"""The requests that a benchmark sends."""

import random

import attrs

from core.engine.sequence import Sequence
from core.errors import ArchfitError, require_count
from core.models.layers import Model


@attrs.frozen
class Workload:
    """Random prompts, all sent at once. No token stops a request early."""

    requests: int
    input_tokens: int = 1024
    output_tokens: int = 128

    def __attrs_post_init__(self) -> None:
        require_count("requests", self.requests)
        require_count("input_tokens", self.input_tokens)
        require_count("output_tokens", self.output_tokens, least=2)

    @property
    def length(self) -> int:
        return self.input_tokens + self.output_tokens

    def require_fit(self, model: Model) -> None:
        if self.length > model.max_context:
            raise ArchfitError(
                f"{self.length} tokens in and out are past the context of {model.max_context}"
            )

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """Return the same prompts every time."""
        ids = random.Random(0)
        return [ids.choices(range(vocabulary), k=self.input_tokens) for _ in range(self.requests)]

    def sequences(self, model: Model) -> list[Sequence]:
        return [Sequence(prompt, self.length) for prompt in self.prompts(model.vocabulary)]
