"""One run of `archfit bench`: the ceilings, an engine, and a workload through it."""

import contextlib
import sys
from typing import Any

import attrs
import torch

from core.cli.bench.ceilings import matmul_rate, read_bandwidth
from core.cli.bench.decode import measure_decode
from core.cli.bench.loaded import Loaded
from core.cli.bench.serving import measure_serving
from core.cli.bench.synthetic import SyntheticAcceptance
from core.cli.bench.workload import Workload
from core.errors import ArchfitError, require_count
from core.selection.selection import Selection

FORMAT_VERSION = 2


def measure(
    selection: Selection,
    work: Workload,
    repeats: int,
    *,
    serving: bool,
    real_weights: bool,
    synthetic_rate: float | None = None,
) -> dict[str, Any]:
    """Run the benchmark and return its figures. The offload traffic is that of the last run."""
    model, device = selection.model, selection.device.torch_device
    if model is None:
        raise ArchfitError("a benchmark needs a model")
    require_count("repeats", repeats)
    work.require_fit(model)
    acceptance = None if synthetic_rate is None else SyntheticAcceptance(selection, synthetic_rate)

    bandwidth, reader = read_bandwidth(selection.device, selection.memory.available_bytes // 4)
    rate = matmul_rate(selection.device, model.dtype) if serving else None
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    loaded = Loaded.start(selection, model, real_weights, acceptance)
    with contextlib.closing(loaded.engine):
        if rate is None:
            figures = measure_decode(loaded, work, repeats, bandwidth)
        else:
            figures = measure_serving(loaded, work, repeats, bandwidth, rate)
        traffic = selection.traffic()
        peak = peak_memory(device)
    return {
        "format_version": FORMAT_VERSION,
        "mode": "serving" if serving else "decode",
        "weights": "real" if real_weights else "random",
        "synthetic_acceptance": synthetic_rate,
        **attrs.asdict(work),
        **figures,
        "read_bytes_per_s": bandwidth,
        "read_by": reader,
        "matmul_flops_per_s": rate,
        "peak_bytes": peak,
        "offload": traffic and traffic._asdict() | {"hit_rate": traffic.hit_rate},
        "plan": selection.to_dict(),
    }


def peak_memory(device: torch.device) -> int:
    """On a GPU, all that the driver counts as used, at torch's peak. On a CPU, the peak RSS."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        outside_torch = total - free - torch.cuda.memory_reserved(device)
        return outside_torch + torch.cuda.max_memory_reserved(device)
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
