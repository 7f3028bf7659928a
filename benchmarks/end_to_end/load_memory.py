"""The peak memory of a checkpoint's load, on the host and on the GPU. Linux only.

python -m benchmarks.end_to_end.load_memory CHECKPOINT [--moe-backend offload]
"""

import re
from collections import Counter
from pathlib import Path

import torch

from benchmarks.common.script import new_parser, run_on_gpu
from benchmarks.common.timing import (
    wall_clock,
)
from benchmarks.end_to_end.load_time import build, select
from core import Device
from core.models.layers import Model
from core.units import format_bytes


def host_bytes(key: str) -> int:
    """Resident memory, which counts pinned and mapped pages."""
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def largest_layer(model: Model) -> int:
    """A decoder layer, or the head."""
    sizes: Counter[str] = Counter()
    for layer in model.layers:
        sizes[".".join(layer.name.split(".")[:2])] += sum(p.nbytes for p in layer.parameters)
    return max(sizes.values())


def main(device: Device, folder: Path, moe_backend: str) -> None:
    torch.zeros(1, device=device.torch_device).item()
    idle = host_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    with wall_clock(device.torch_device) as elapsed:
        selection = select(folder, moe_backend=moe_backend)
        build(selection)
    assert selection.model is not None
    banks, layer = selection.memory.host_bytes, largest_layer(selection.model)
    # Offloaded experts pass through the room of the least pool, which a first call allocates.
    weights, pool = (selection.memory.parts[part] for part in ("weights", "expert pool"))
    host, gpu = host_bytes("VmHWM") - idle - banks, torch.cuda.max_memory_reserved()
    print(
        f"{folder.name} on {selection.device} in {elapsed.seconds:.2f} s: "
        f"weights {format_bytes(weights)}, host banks {format_bytes(banks)}, "
        f"least pool {format_bytes(pool)}, largest layer {format_bytes(layer)}; "
        f"the host's peak is {format_bytes(host)} above idle "
        f"and banks, the GPU's {format_bytes(gpu - weights)} above the weights "
        f"(in tensors {format_bytes(torch.cuda.max_memory_allocated() - weights)})"
    )


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="checkpoint")
    parser.add_argument("--moe-backend", default="auto")
    run_on_gpu(main, parser)
