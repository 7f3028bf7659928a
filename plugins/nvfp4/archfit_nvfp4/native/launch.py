"""Launching a Triton kernel as code for a target of our choice.

By itself Triton compiles only for the device's own target, such as sm_121a.
"""

import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import get_cache_manager

from core import ArchfitError


def launch(
    kernel: Any, grid: tuple[int, ...], target: str | None, *arguments: Any, **options: Any
) -> None:
    """Launch for `target`, or by default Triton's.

    A meta tensor as first argument only compiles.
    """
    if target and target.startswith("sm_12"):
        # The family has one set of instructions, but Triton 3.6 knows FP4's only for sm_120.
        # This picks the instructions, and leaves the target as it is.
        options["arch"] = "sm120"
    if target and not target.endswith("a"):
        ptx = kernel.warmup(*arguments, grid=grid, **options).asm["ptx"]
        options["ir_override"] = _assemble(ptx, target)
    kernel.run(*arguments, grid=grid, warmup=arguments[0].is_meta, **options)


@functools.cache
def _assemble(ptx: str, target: str) -> str:
    """Assemble the PTX for the target, and return the binary's path in Triton's cache."""
    ptxas, name = knobs.nvidia.ptxas_blackwell, f"{target}.cubin"
    ptx = re.sub(r"(?m)^\.target \w+", f".target {target}", ptx)
    cache = get_cache_manager(hashlib.sha256(f"{ptxas.version}{ptx}".encode()).hexdigest())
    if path := cache.get_file(name):
        return str(path)
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, name)
        source.write_text(ptx)
        command = [ptxas.path, f"--gpu-name={target}", source, "-o", binary]
        if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise ArchfitError(f"ptxas {ptxas.version} cannot assemble for {target}:\n{run.stderr}")
        return str(cache.put(binary.read_bytes(), name))
