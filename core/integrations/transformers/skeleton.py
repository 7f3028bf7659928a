"""A checkpoint's transformers model, with every parameter still on the meta device."""

import contextlib
import json
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
)

from core.checkpoint.config import Config
from core.checkpoint.repository import Repository
from core.errors import ArchfitError, summarize
from core.models.limits import MAX_LAYERS

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def skeleton(repository: Repository, config: Config, dtype: torch.dtype) -> Any:
    """Build the language model alone. Its buffers, which no checkpoint holds, are real tensors."""
    if (family := config.text("model_type")) not in CONFIG_MAPPING:
        raise config.refusal(f"transformers has no family {family!r}, and remote code is never run")
    config.count("num_hidden_layers", 1, most=MAX_LAYERS)
    settings = _without_quantization(repository.read_json("config.json") or {})
    generation = repository.read_json("generation_config.json")
    try:
        text = _text_config(settings)
        if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise config.refusal(f"the family {family!r} has no causal language model")
        if "tie_word_embeddings" in config:  # The top-level value overrides the text config's.
            text.tie_word_embeddings = config.flag("tie_word_embeddings", False)
        text.name_or_path = repository.name
        with _parameters_on_meta():
            model = AutoModelForCausalLM.from_config(text, dtype=dtype, trust_remote_code=False)
        if generation is not None:
            model.generation_config = GenerationConfig.from_dict(generation)
    except ArchfitError:
        raise
    except Exception as error:
        problem = f"transformers cannot build {repository.name}: {summarize(error)}"
        raise ArchfitError(problem) from error
    _widen_sensitive(model, dtype)
    return model


def _without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove the quantization settings, which transformers would refuse or need a library for."""
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _QUANTIZATION_KEYS
    }


def _text_config(settings: dict[str, Any]) -> Any:
    # transformers updates old keys only when it reads a file.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        # Tying weights registers a parameter again, which must stay the same object.
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        torch.device("cpu"),
    ):
        yield


def _widen_sensitive(model: Any, dtype: torch.dtype) -> None:
    """Convert to float32 the tensors that the family keeps in float32."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    patterns += model._keep_in_fp32_modules or () if dtype == torch.float16 else ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()
