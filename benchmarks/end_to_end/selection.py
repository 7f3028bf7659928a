"""Time the first `select_backends` call of a process, imports and CUDA's start-up aside.

python -m benchmarks.end_to_end.selection [MODEL]
"""

import sys

import huggingface_hub.file_download  # noqa: F401 - core imports it only for a hub id
import torch

from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import (
    wall_clock,
)
from core import select_backends


def main(model: str | None) -> None:
    if torch.cuda.is_available():
        torch.cuda.mem_get_info()  # This starts CUDA.
    with wall_clock() as elapsed:
        selection = select_backends(model)
    milliseconds, has_triton = 1e3 * elapsed.seconds, "triton" in sys.modules
    print(f"{selection.device}: {milliseconds:.0f} ms; Triton imported: {has_triton}")


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?")
    run_script(main, parser)
