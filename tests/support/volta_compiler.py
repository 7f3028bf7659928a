"""A toolchain for sm_70, which CUDA 13 has dropped.

`make test` puts NVRTC 12 in a folder of its own. In site-packages, torch would load it in place
of NVRTC 13.
"""

import ctypes
import functools
import sys
from pathlib import Path

import pytest

from core.cuda import Binary, compiler
from support import sass

FOLDER = Path(sys.prefix, "nvrtc12")

_LIBRARY = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
_ELF_ARCHITECTURE = 0x30  # the low byte of e_flags


@functools.cache
def nvrtc_12():
    """None if there is none."""
    compiler.version()  # first, since cuda-bindings takes any NVRTC that is already loaded
    places = [Path(folder, _LIBRARY) for folder in (FOLDER, *sys.path)]
    return next((ctypes.CDLL(str(place)) for place in places if place.exists()), None)


def skip_without_nvrtc_12():
    """If its folder is there but has no library, the test goes on and fails."""
    if nvrtc_12() is None and not FOLDER.exists():
        pytest.skip("needs NVRTC 12, which `make test` installs on Linux for x86-64")


def compile_for_volta(source, defines):
    nvrtc, program, headers = nvrtc_12(), ctypes.c_void_p(), compiler.read_headers(source)

    def strings(items):
        return (ctypes.c_char_p * len(items))(*items)

    def fetch(part):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{part}")(program, data := ctypes.create_string_buffer(size.value))
        return data

    included = strings([*headers.values()]), strings([name.encode() for name in headers])
    text = source.read_bytes(), source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), *text, len(headers), *included)
    flags = [*compiler.flags("sm_70", defines), "--ptxas-options=-v"]
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), strings([*map(str.encode, flags)]))
        log = fetch("ProgramLog").value.decode()
        assert status == 0, log
        return Binary(fetch("CUBIN").raw, fetch("PTX").value.decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def disassemble(cubin, folder):
    """Each kernel's SASS, by Triton's nvdisasm.

    From CUDA 13.1 on that refuses a file marked sm_70. Turing runs Volta's binaries as they are, so
    it reads the same instructions from one marked sm_75.
    """
    marked = bytearray(cubin)
    assert marked[_ELF_ARCHITECTURE] == 70
    marked[_ELF_ARCHITECTURE] = 75
    return sass.disassemble(marked, folder)
