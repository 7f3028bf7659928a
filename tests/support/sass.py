"""Reading what the assembler made."""

import importlib.util
import itertools
import re
import shutil
import struct
import subprocess
from pathlib import Path

_EXECUTABLE = 4  # among the flags of an ELF section
_INSTRUCTION_BYTES = 16
# An instruction's upper half has its result's scoreboard, and a mask of those that it waits for.
_SCOREBOARD_AT, _AWAITED_AT = 46, 52
_LOADS_SHARED = re.compile(r"(?<!@!PT )\bLDSM?\b")
_AWAITS_LOADS = re.compile(r"FENCE\.VIEW\.ASYNC|BAR\.SYNC")


def disassemble(cubin, folder):
    """Each kernel's SASS, by Triton's nvdisasm."""
    listing = _nvdisasm(cubin, folder, "--print-code")
    return dict(section.split(":", 1) for section in listing.split("\n.text.")[1:])


def loops_of(code):
    """The instructions between each label and a later branch back to it."""
    return [loop for _, loop in re.findall(r"(?ms)^(\.L_x_\d+):(?=(.*BRA[^\n]*`\(\1\)))", code)]


def spills(binary):
    """Whether the assembler reports a stack frame or a spill for any of the kernels."""
    return set(re.findall(r"(\d+) bytes (?:stack frame|spill)", binary.log)) != {"0"}


def disassemble_all(cubins, folder, architecture="SM90a"):
    """Each file's SASS, from one run of nvdisasm, which takes half a second to start."""
    codes = list(map(_machine_code, cubins))
    listing = _nvdisasm(b"".join(codes), folder, "--binary", architecture)
    lines = re.findall(r"(?m)^\s*/\*[0-9a-f]+\*/.*", listing)
    ends = [0, *itertools.accumulate(len(code) // _INSTRUCTION_BYTES for code in codes)]
    assert len(lines) == ends[-1]
    return ["\n".join(lines[start:end]) for start, end in itertools.pairwise(ends)]


def arrivals(cubin, listing):
    """For each arrival on an mbarrier, the load from shared memory that it may overtake, or None.

    Such loads return in order, so only the last one matters. It has returned once an instruction
    has waited for its scoreboard. Branches are not followed.
    """
    found, load, scoreboard = [], None, 0
    words = struct.iter_unpack("<8xQ", _machine_code(cubin))
    for line, (word,) in zip(listing.splitlines(), words, strict=True):
        if word >> _AWAITED_AT & 0b111111 & 1 << scoreboard or _AWAITS_LOADS.search(line):
            load = None
        if _LOADS_SHARED.search(line):
            load, scoreboard = line, word >> _SCOREBOARD_AT & 0b111
        if "SYNCS.ARRIVE" in line:
            found.append(load)
    return found


def _machine_code(cubin):
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    step, count = struct.unpack_from("<HH", cubin, 0x3A)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + i * step) for i in range(count)]
    return b"".join(cubin[at : at + size] for flags, at, size in sections if flags & _EXECUTABLE)


def _nvdisasm(content, folder, *options):
    triton = Path(importlib.util.find_spec("triton").origin).parent
    program = shutil.which("nvdisasm", path=triton / "backends/nvidia/bin") or "nvdisasm"
    (path := folder / "kernels").write_bytes(content)
    return subprocess.check_output([program, "--no-dataflow", *options, path], text=True)
