"""From the start of a process to its first token, with `LLM`'s defaults and a text prompt."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.suite import made_up_tokenizer
from benchmarks.suite.context import QWEN_4B, ROOT, WORK, Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.settings import shape
from core import ArchfitError
from core.checkpoint.config import Config
from core.checkpoint.hub import open_repository


def run(context: Context) -> Iterator[Figure]:
    context.release()
    checkpoint = _with_tokenizer(context.checkpoint(QWEN_4B), context.scratch / "start")
    # Bytecode is one of the caches, and an install that is read-only may have come without it.
    bytecode = {"PYTHONPYCACHEPREFIX": str(context.scratch / "bytecode")}
    environment = os.environ | bytecode | {"PYTHONDONTWRITEBYTECODE": ""}
    filling, warm = (_phases(checkpoint, environment) for _ in range(2))
    yield Figure(
        name="process start to first token",
        configuration={
            "config": shape(QWEN_4B),
            "input_tokens": WORK.input_tokens,
            "prompt": "text",
        },
        value=sum(warm.values()),
        unit="s",
        bar=10,
        higher_is_better=False,
        details={"phases_s": warm, "phases_of_the_process_before_s": filling},
    )


def _with_tokenizer(checkpoint: Path, folder: Path) -> Path:
    folder.mkdir()
    for file in checkpoint.iterdir():
        (folder / file.name).symlink_to(file)
    made_up_tokenizer.write(folder, Config.read(open_repository(folder)).count("vocab_size"))
    return folder


def _phases(checkpoint: Path, environment: dict[str, str]) -> dict[str, float]:
    """Imports include Python's own start. Selection is all until the first weight is read."""
    program = [sys.executable, "-m", "benchmarks.suite.first_token"]
    command = [*program, str(checkpoint), str(WORK.input_tokens)]
    start = time.time()
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise ArchfitError(f"the timed process ended with status {done.returncode}")
    ends = json.loads(done.stdout.splitlines()[-1])
    spans = itertools.pairwise([start, *ends.values()])
    return {phase: end - begin for phase, (begin, end) in zip(ends, spans, strict=True)}
