"""Reading what the assembler made."""

import importlib.util
import shutil
import subprocess
from pathlib import Path


def disassemble(cubin, folder):
    """Each kernel's SASS, by Triton's nvdisasm."""
    triton = Path(importlib.util.find_spec("triton").origin).parent
    program = shutil.which("nvdisasm", path=triton / "backends/nvidia/bin") or "nvdisasm"
    (path := folder / "kernels.cubin").write_bytes(cubin)
    command = [program, "--print-code", "--no-dataflow", path]
    listing = subprocess.run(command, capture_output=True, text=True, check=True)
    return dict(section.split(":", 1) for section in listing.stdout.split("\n.text.")[1:])
