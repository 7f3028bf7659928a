"""archfit's process."""

import importlib.metadata

import torch

from benchmarks.common import random_llm
from benchmarks.end_to_end.versus_vllm.protocol import Reply, Setup, Work, answer_driver


class Archfit:
    def __init__(self, setup: Setup) -> None:
        weights = sum(each.nbytes for each in random_llm.describe(setup.config).parameters)
        self._llm = random_llm.load(
            setup.config,
            has_tokenizer=False,
            prefix_cache=False,
            max_context=setup.context,
            max_batch=setup.sequences,
            max_step_tokens=setup.step_tokens or "auto",
            memory_limit=weights + setup.memory_bytes,
        )
        print(self._llm.selection)

    def settings(self) -> dict[str, object]:
        return {
            "version": importlib.metadata.version("archfit"),
            "torch": str(torch.__version__),
            "card": self._llm.selection.device.name,
            **random_llm.limits(self._llm),
        }

    def generate(self, work: Work) -> list[Reply]:
        replies = []
        for each in random_llm.serve(
            self._llm, work.prompts, work.new_tokens, work.clients, **work.sampling
        ):
            scored = zip(each.token_ids, each.logprobs or (), strict=False)
            replies.append(Reply(each.token_ids, [scores[token] for token, scores in scored]))
        return replies

    def preemptions(self) -> int:
        return self._llm.stats()["preemptions"]


if __name__ == "__main__":
    answer_driver(Archfit)
