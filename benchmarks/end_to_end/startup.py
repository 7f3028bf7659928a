"""From the start of a process to its first token, with `LLM`'s defaults and a text prompt."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import synthetic_tokenizer
from benchmarks.common.context import ROOT, Context
from benchmarks.common.figure import Figure
from benchmarks.common.settings import shape
from core import ArchfitError
from core.checkpoint.config import Config
from core.checkpoint.hub import open_repository


def run(context: Context) -> Iterator[Figure]:
    context.release()
    config, tokens = context.config(), context.workload.input_tokens
    checkpoint = _with_tokenizer(context.checkpoint(config), context.scratch / "startup")
    environment, filling = dict(os.environ), None
    if not context.quick:
        # A first process fills the caches. Python's bytecode is one of them, and it gets a folder
        # of its own, since a read-only install may have come without it.
        environment["PYTHONPYCACHEPREFIX"] = str(context.scratch / "bytecode")
        environment["PYTHONDONTWRITEBYTECODE"] = ""
        filling = _phases(checkpoint, tokens, environment)
    warm = _phases(checkpoint, tokens, environment)
    yield Figure(
        name="process start to first token",
        configuration={"config": shape(config), "input_tokens": tokens, "prompt": "text"},
        value=sum(warm.values()),
        unit="s",
        higher_is_better=False,
        details={"phases_s": warm, "phases_of_the_process_before_s": filling},
    )


def _with_tokenizer(checkpoint: Path, folder: Path) -> Path:
    folder.mkdir()
    for file in checkpoint.iterdir():
        (folder / file.name).symlink_to(file)
    synthetic_tokenizer.write(folder, Config.read(open_repository(folder)).count("vocab_size"))
    return folder


def _phases(checkpoint: Path, tokens: int, environment: dict[str, str]) -> dict[str, float]:
    """Imports include Python's own start. Selection is all until the first weight is read."""
    program = [sys.executable, "-m", "benchmarks.end_to_end.startup_process"]
    command = [*program, str(checkpoint), str(tokens)]
    start = time.time()  # Unlike a stopwatch, this clock is shared with the other process.
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise ArchfitError(f"the timed process ended with status {done.returncode}")
    ends = json.loads(done.stdout.splitlines()[-1])
    spans = itertools.pairwise([start, *ends.values()])
    return {phase: end - begin for phase, (begin, end) in zip(ends, spans, strict=True)}
