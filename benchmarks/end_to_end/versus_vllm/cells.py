"""The workloads on which the engines are compared. Each gives a rate in tokens per second."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from benchmarks.common.prompts import Prompts
from benchmarks.end_to_end.versus_vllm.protocol import Outcome, Work
from core import ArchfitError

Run = Callable[[Work], Outcome]

KINDS = ("prefill", "serving", "decode")
_GREEDY = {"temperature": 0.0}
_SAMPLING: dict[str, Mapping[str, Any]] = {
    "greedy": _GREEDY,
    "top-k 20, top-p 0.8": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "top-p 0.9": {"temperature": 1.0, "top_p": 0.9},
}
_REQUESTS_PER_CLIENT = 4
_WARM_UP_TOKENS = 4
_PROBES = 32


@attrs.frozen
class Sizes:
    long_prompt: int = 32_768
    serving_prompt: int = 1024
    serving_reply: int = 128
    decode_prompt: int = 128
    decode_steps: int = 256

    @property
    def context(self) -> int:
        serving = self.serving_prompt + self.serving_reply
        return max(self.long_prompt, serving, self.decode_prompt + self.decode_steps) + 1


@attrs.frozen
class Cell:
    name: str
    work: Work
    tokens: int
    """How many tokens count towards the rate."""

    is_net_of_prefill: bool = False
    """Whether the time of the same work, up to its first tokens, is taken off."""

    def warm_up(self, run: Run) -> None:
        prompts = self.work.prompts[: self.work.clients + 1]
        new_tokens = min(self.work.new_tokens, _WARM_UP_TOKENS)
        run(self.work._replace(prompts=prompts, new_tokens=new_tokens))

    def rate(self, run: Run) -> float:
        seconds = run(self.work).seconds
        if self.is_net_of_prefill:
            seconds -= run(self.work._replace(new_tokens=1)).seconds
        return self.tokens / seconds


def cells(
    kind: str, batches: Sequence[int], sizes: Sizes, prompts: Prompts, *, is_greedy: bool
) -> Iterator[Cell]:
    if kind == "prefill":
        work = Work(prompts.many(1, sizes.long_prompt), 1, 1, _GREEDY)
        yield Cell(f"prefill of {sizes.long_prompt:,}", work, sizes.long_prompt)
    elif kind == "serving":
        for clients in (batch for batch in batches if batch > 1):
            queue = prompts.many(_REQUESTS_PER_CLIENT * clients, sizes.serving_prompt)
            work = Work(queue, sizes.serving_reply, clients, _GREEDY)
            yield Cell(f"serving, {clients} at a time", work, len(queue) * sizes.serving_reply)
    else:
        samplings = {"greedy": _GREEDY} if is_greedy else _SAMPLING
        for batch in batches:
            together, steps = prompts.many(batch, sizes.decode_prompt), sizes.decode_steps
            for name, sampling in samplings.items():
                work = Work(together, 1 + steps, batch, sampling)
                yield Cell(
                    f"decode, batch {batch}, {name}", work, batch * steps, is_net_of_prefill=True
                )


def require_sound_outputs(run: Run, sizes: Sizes, prompts: Prompts) -> str:
    """Check that the random weights give finite logits that depend on the prompt."""
    probes = prompts.many(_PROBES, sizes.decode_prompt)
    replies = run(Work(probes, 2, _PROBES, _GREEDY | {"logprobs": 1})).replies
    logprobs = [logprob for reply in replies for logprob in reply.logprobs]
    if not logprobs or not all(map(math.isfinite, logprobs)):
        raise ArchfitError("its logits are not finite")
    different = len({tuple(reply.tokens) for reply in replies})
    found = f"{_PROBES} prompts got {different} different replies"
    if different < _PROBES // 4:
        raise ArchfitError(found)
    return found
