"""Compiling sooner, for binaries that nobody will run. It patches for good."""

import contextlib
import functools
from pathlib import Path
from typing import Any
from unittest import mock

from core.cuda import cache, compiler
from core.errors import ArchfitError

TRITON_ENVIRONMENT = {"TRITON_DISABLE_LINE_INFO": "1", "PTXAS_OPTIONS": "--opt-level=1"}
"""Both are in Triton's cache key, so that no real launch gets these binaries."""


@functools.cache
def optimize_equal_modules_once() -> None:
    """Triton mostly lowers a kernel to the same LLVM module for all cards of a generation.

    Linking and optimizing depend on nothing but that module and their arguments. The steps before
    and after them know the architecture, and still run for each.
    """
    from triton._C.libtriton import llvm
    from triton.backends.nvidia.compiler import CUDABackend

    link, optimize, make_llir = llvm.link_extern_libs, llvm.optimize_module, CUDABackend.make_llir
    optimized: dict[str, str] = {}

    def make_llir_once(*arguments: Any) -> str:
        libraries: list[str] = []
        keys = []

        def link_and_optimize(module: Any, *options: Any, **keywords: Any) -> None:
            keys.append(f"{libraries} {options} {keywords} {module}")
            if keys[-1] not in optimized:
                if libraries:
                    link(module, libraries)
                optimize(module, *options, **keywords)

        with mock.patch.multiple(
            llvm,
            link_extern_libs=lambda module, paths: libraries.extend(paths),
            optimize_module=link_and_optimize,
        ):
            text = make_llir(*arguments)
        (key,) = keys
        return optimized.setdefault(key, text)

    CUDABackend.make_llir = make_llir_once


@functools.cache
def optimize_less_in_nvrtc() -> None:
    """A failure counts only at the real level: some code is valid only once it is optimized."""
    if not compiler.has_release(12, 9):
        return
    cubin, flags = cache.cubin, compiler.flags

    def quick_flags(target: str, defines: compiler.Defines) -> list[str]:
        return [*flags(target, defines), "--Ofast-compile=mid"]

    def quick_cubin(source: Path, target: str, defines: compiler.Defines) -> bytes:
        with contextlib.suppress(ArchfitError), mock.patch.object(compiler, "flags", quick_flags):
            return cubin(source, target, defines)  # the flags are part of the cache's key
        return cubin(source, target, defines)

    cache.cubin = quick_cubin
