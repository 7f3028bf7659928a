"""vLLM's process. It imports nothing of archfit, which its interpreter may lack."""

# mypy: disable-error-code="import-not-found"

import json
from collections import deque
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.inputs import tokens_input
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from benchmarks.end_to_end.versus_vllm.protocol import Reply, Setup, Work, answer_driver
from benchmarks.end_to_end.versus_vllm.vllm_weights import randomize

_FREE_SHARE = 0.01
"""With a cache of a given size, vLLM only checks that this share of the card is free at first."""

_GLOBAL_HEADS = ("global_head_dim", "num_global_key_value_heads")


# The engine's core is a child process. If it is spawned, it imports this module and so has it too.
@register_model_loader("dummy")
class RandomLoader(DummyModelLoader):  # type: ignore[misc]
    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        randomize(model)


class Vllm:
    def __init__(self, setup: Setup) -> None:
        arguments = vllm.EngineArgs(
            model=str(setup.config),
            hf_overrides=_global_heads_as_published(setup.config),
            load_format="dummy",
            skip_tokenizer_init=True,
            language_model_only=True,
            enable_prefix_caching=False,
            max_model_len=setup.context,
            max_num_seqs=setup.sequences,
            max_num_batched_tokens=setup.step_tokens,
            # Otherwise it measures the card's free memory, which its neighbours are changing.
            kv_cache_memory_bytes=setup.memory_bytes,
            gpu_memory_utilization=_FREE_SHARE,
        )
        self._engine = vllm.LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)

    def settings(self) -> dict[str, object]:
        config = self._engine.vllm_config
        scheduler, cache = config.scheduler_config, config.cache_config
        return {
            "version": vllm.__version__,
            "torch": str(torch.__version__),
            "card": current_platform.get_device_name(),
            "context": config.model_config.max_model_len,
            "step tokens": scheduler.max_num_batched_tokens,
            "sequences": scheduler.max_num_seqs,
            "cache tokens": cache.kv_cache_size_tokens,
            "cache dtype": cache.cache_dtype,
            "quantization": config.model_config.quantization,
            "graphs": config.compilation_config.cudagraph_mode.name,
            "async scheduling": scheduler.async_scheduling,
        }

    def generate(self, work: Work) -> list[Reply]:
        params = vllm.SamplingParams(
            max_tokens=work.new_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **work.sampling,
        )
        waiting, replies = deque(enumerate(work.prompts)), dict[int, Reply]()
        while len(replies) < len(work.prompts):
            while waiting and self._engine.get_num_unfinished_requests() < work.clients:
                index, prompt = waiting.popleft()
                self._engine.add_request(str(index), tokens_input(prompt), params)
            for finished in self._engine.step():
                (output,) = finished.outputs
                scored = zip(output.token_ids, output.logprobs or (), strict=False)
                logprobs = [scores[token].logprob for token, scores in scored]
                replies[int(finished.request_id)] = Reply(list(output.token_ids), logprobs)
        return [replies[index] for index in sorted(replies)]

    def preemptions(self) -> int:
        metrics = {metric.name: metric for metric in self._engine.get_metrics()}
        return int(metrics["vllm:num_preemptions"].value)


def _global_heads_as_published(folder: Path) -> dict[str, Any]:
    """transformers 5.17 turns these keys into a config for each layer, which vLLM cannot read."""
    config = json.loads((folder / "config.json").read_bytes())
    text = config.get("text_config", config)
    heads = {key: text[key] for key in _GLOBAL_HEADS if key in text}
    if not heads:
        return {}
    overrides = {"per_layer_config": None, **heads}
    return overrides if text is config else {"text_config": overrides}


if __name__ == "__main__":
    answer_driver(Vllm)
