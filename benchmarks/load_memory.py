"""The peaks of a checkpoint's load on the host and on the GPU, against their bounds. Linux only.

python -m benchmarks.load_memory CHECKPOINT_FOLDER [MOE_BACKEND]
"""

import re
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks.load_speed import build, select
from core.model.layers import Model
from core.units import GiB, format_bytes


def host_bytes(key: str) -> int:
    """Resident memory, which counts pinned and mapped pages."""
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def largest_layer(model: Model) -> int:
    """A decoder layer, or the head."""
    sizes: Counter[str] = Counter()
    for layer in model.layers:
        sizes[".".join(layer.name.split(".")[:2])] += sum(p.nbytes for p in layer.parameters)
    return max(sizes.values())


def main(folder: str, moe_backend: str = "auto") -> int:
    torch.zeros(1, device="cuda").item()
    idle = host_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    start = time.perf_counter()
    selection = select(Path(folder), moe_backend=moe_backend)
    build(selection)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    assert selection.model is not None
    banks, layer = selection.memory.host_bytes, largest_layer(selection.model)
    # Offloaded experts pass through the room of the least pool, which a first call allocates.
    weights, pool = (selection.memory.parts[part] for part in ("weights", "expert pool"))
    host, gpu = host_bytes("VmHWM") - idle - banks, torch.cuda.max_memory_reserved()
    print(
        f"{Path(folder).name} on {selection.device} in {seconds:.2f} s: "
        f"weights {format_bytes(weights)}, host banks {format_bytes(banks)}, "
        f"least pool {format_bytes(pool)}, largest layer {format_bytes(layer)}; "
        f"the host's peak is {format_bytes(host)} above idle "
        f"and banks, the GPU's {format_bytes(gpu - weights)} above the weights "
        f"(in tensors {format_bytes(torch.cuda.max_memory_allocated() - weights)})"
    )
    return 0 if host <= GiB and gpu <= weights + pool + layer else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
