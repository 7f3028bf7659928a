"""Time the first `select_backends` call of a process, imports and CUDA's start-up aside.

python benchmarks/selection_time.py [MODEL]
"""

import sys
import time

import huggingface_hub.file_download  # noqa: F401 - core imports it only for a hub id
import torch

import core

if torch.cuda.is_available():
    torch.cuda.mem_get_info()

start = time.perf_counter()
selection = core.select_backends(*sys.argv[1:])
milliseconds = (time.perf_counter() - start) * 1e3
print(f"{selection.device}: {milliseconds:.0f} ms; Triton imported: {'triton' in sys.modules}")
