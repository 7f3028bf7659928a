"""An `LLM` that needs only a config: its weights are random, and its tokenizer is synthetic."""

import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

import core
from benchmarks.common import synthetic_tokenizer
from core.checkpoint.parameters import Parameter
from core.checkpoint.random import random_weights
from core.engine.engine import Engine
from core.models.layers import Model
from core.selection.selection import Selection


def load(config: Path, gain: int = 1, **keywords: Any) -> core.LLM:
    """Its logits are multiplied by `gain`. The keywords are those of `LLM`."""

    def load_engine(selection: Selection, model: Model) -> Engine:
        source, norm = random_weights(selection.device.torch_device), model.head.request.norm

        def read(parameter: Parameter) -> Tensor:
            if norm and parameter is model.head.weights["norm"]:
                return (source(parameter) + norm.offset) * gain - norm.offset
            return source(parameter)

        return Engine(selection, model, read)

    shape = core.select_backends(config).model
    assert shape is not None
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(config / "config.json", folder)
        synthetic_tokenizer.write(Path(folder), shape.vocabulary)
        with mock.patch("core.engine.llm.load_engine", load_engine):
            return core.LLM(folder, **keywords)
