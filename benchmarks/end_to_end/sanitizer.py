"""A whole engine run under each of compute-sanitizer's tools."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.common.context import ROOT, TINY, Context
from benchmarks.common.figure import Figure
from benchmarks.common.settings import shape
from core import ArchfitError


class Pass(NamedTuple):
    tool: str
    graphs: bool
    """Capture needs torch's caching allocator, which hides where a tensor ends and is unwritten."""

    step_tokens: int
    """Beyond 64 a step reaches cuBLAS, which all tools but memcheck find fault with."""


PASSES: tuple[Pass, ...] = (
    Pass("memcheck", graphs=False, step_tokens=160),
    Pass("memcheck", graphs=True, step_tokens=160),
    Pass("initcheck", graphs=False, step_tokens=64),
    Pass("synccheck", graphs=False, step_tokens=64),
    Pass("racecheck", graphs=False, step_tokens=64),
)

_FLAGS = ["--target-processes", "application-only", "--print-limit", "5", "--show-backtrace", "no"]
# By default the tool waits 10 s to connect, and a busy machine can take longer to import torch.
_FLAGS += ["--launch-timeout", "300"]
_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+)", re.MULTILINE)
_LOG_CHARACTERS = 6000


def run(context: Context) -> Iterator[Figure]:
    context.release()
    chosen = context.size(PASSES, quick=PASSES[:1])
    with ThreadPoolExecutor(len(chosen)) as threads:  # most of a pass is importing and compiling
        passes = [threads.submit(check, one, str(context.where)) for one in chosen]
        # As each ends, so that a slow or failed pass costs no other its figure.
        yield from (done.result() for done in passes if not done.exception())
    for done in passes:
        done.result()  # raises the first failure


def check(one: Pass, device: str) -> Figure:
    arguments = [device, str(one.step_tokens), "graphs" if one.graphs else "eager"]
    program = ["-m", "benchmarks.end_to_end.sanitizer_process", *arguments]
    findings, log = sanitize(one.tool, program, caching=one.graphs)
    return Figure(
        name=f"compute-sanitizer: {one.tool}{', with graphs' * one.graphs}",
        configuration={"config": shape(TINY), **one._asdict()},
        value=findings,
        unit="findings",
        higher_is_better=False,
        details={"log": log},
    )


def sanitize(tool: str, program: list[str], caching: bool) -> tuple[int, str]:
    """Run Python with those arguments. Gives the number of findings, and the start of the log."""
    if not shutil.which("compute-sanitizer"):
        raise ArchfitError("compute-sanitizer is not on the PATH; the CUDA toolkit has it")
    done = subprocess.run(
        ["compute-sanitizer", "--tool", tool, *_FLAGS, sys.executable, *program],
        cwd=ROOT,
        env=os.environ | ({} if caching else {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
        capture_output=True,
        text=True,
    )
    log = done.stdout[:_LOG_CHARACTERS] + done.stderr[-_LOG_CHARACTERS:]
    summary = _SUMMARY.search(done.stdout)
    findings = int(summary[1]) if summary else 0
    if findings or done.returncode or not summary:
        print(log, file=sys.stderr)
    if "Device not supported" in log:
        raise ArchfitError("compute-sanitizer does not support this device, or this sandbox")
    if not summary or (done.returncode and not findings):  # a finding may well end the program
        raise ArchfitError(f"the run under {tool} did not finish: its status is {done.returncode}")
    return findings, log
