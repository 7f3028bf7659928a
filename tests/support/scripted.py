"""A model that says what its prompt tells it to, behind the real engine, sampler and grammars.

The script only raises logits, so a grammar still overrules it. Any other prompt gets the reply of
the random weights. As a program, this file is the `archfit` command with such a model.
"""

import base64
import contextlib
import functools
import math
import re
import sys
import weakref
from pathlib import Path
from unittest import mock

import tokenizers

from core.engine.engine import Engine
from core.engine.runner import Runner

FAIL, BREAK_DEVICE = "\0", "\1"
"""In a script, these make the logits NaN, and make the device fail for good."""


def saying(text):
    """The words that make the model say the text and stop. The last such words count."""
    return f"[say:{base64.urlsafe_b64encode(text.encode()).decode()}]"


@contextlib.contextmanager
def scripted(folder):
    codec, forward = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"), Runner.forward
    scripts, broken = weakref.WeakKeyDictionary(), []
    fail, break_device = codec.encode(FAIL + BREAK_DEVICE).ids

    def script_of(sequence):
        prompt = codec.decode(sequence.tokens[: sequence.prompt_length])
        if not (found := re.findall(r"\[say:([\w=-]*)\]", prompt)):
            return []
        return codec.encode(base64.urlsafe_b64decode(found[-1]).decode() + "<|im_end|>").ids

    @functools.wraps(forward)
    def steered(runner, step, last=None):
        result = forward(runner, step, last)
        rows = result.logits.unflatten(0, (len(step.sampled), 1 + step.drafts))
        for its_rows, sequence in zip(rows, step.sampled, strict=True):
            if sequence not in scripts:
                scripts[sequence] = script_of(sequence)
            upcoming = scripts[sequence][sequence.generated :]
            for logits, token in zip(its_rows, upcoming, strict=False):
                logits[token] += math.nan if token == fail else 50
            broken.extend([break_device] * (upcoming[:1] == [break_device]))
        require_usable_device()
        return result

    def require_usable_device(*_):
        if broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with (
        mock.patch.object(Runner, "forward", steered),
        mock.patch.object(Engine, "require_usable_device", require_usable_device),
    ):
        yield


if __name__ == "__main__":
    from core.cli import main

    with scripted(Path(sys.argv[2])):
        main()
