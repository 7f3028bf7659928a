"""Compiling sooner, for binaries that nobody will run. It patches for good."""

import functools
from typing import Any
from unittest import mock

TRITON_ENVIRONMENT = {"TRITON_DISABLE_LINE_INFO": "1"}
"""It is in Triton's cache key, so that no real launch gets these binaries."""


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
