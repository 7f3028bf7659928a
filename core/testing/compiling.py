"""Compiling a backend's kernels for GPUs that are not here, by dry-running its launchers.

It patches Triton and `core.cuda` for good, so it runs in a child process.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from core.cuda import Kernel
from core.device import PROFILES, Device
from core.errors import summarize
from core.isolation import Child, ChildError, Phase, Report
from core.ops import Request
from core.testing.exercises import Call, Exercise, Reach, exercise_for
from core.testing.rig import uses_triton
from core.testing.tensors import Rng
from core.testing.trial import offer_for

_LONGEST_CONTEXT = 4096
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "0",
    # This saves time. It is in Triton's cache key, so no real launch gets these binaries.
    "TRITON_DISABLE_LINE_INFO": "1",
}


class Compiler(Child):
    """A process that sees no GPU, and keeps what it has compiled from one profile to the next."""

    def __init__(self) -> None:
        super().__init__(_ENVIRONMENT)

    def fault(self, backend: str, requests: Sequence[Request], profile: str) -> str | None:
        """What keeps the backend's kernels for these requests from that card, if anything."""
        try:
            found: str | None = self.call(f"{__name__}:_compile", backend, requests, profile)
        except ChildError as error:
            return str(error)
        return found


def _compile(report: Report, backend: str, requests: Sequence[Request], profile: str) -> str | None:
    """Gives the fault. Raising would end the process, which the next profile needs."""
    device = PROFILES[profile]
    triton = uses_triton(offer_for(backend, requests[0]))
    kernels = compile_instead_of_launching(device) if triton else []
    launched: list[Kernel] = []  # one of these compiles, and checks its shared memory, when made
    Kernel.launch = lambda self, *_, **__: launched.append(self)  # type: ignore[method-assign]
    for request in requests:
        offer = offer_for(backend, request)
        exercise, weights, calls = _random_inputs(request)
        report(f"compiling {request}", Phase.THEIRS)
        try:
            op = exercise.prepare(offer.build(request, weights, device))
            for call, arguments in calls:
                call.apply(op, *arguments)
        except Exception as error:
            return f"raised {summarize(error)} while compiling {request}"
        for kernel in kernels:
            if kernel.metadata.shared > device.shared_memory:
                return (
                    f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory, "
                    f"and there are {device.shared_memory}, for {request}"
                )
    if not kernels and not launched:
        compiler = "Triton" if triton else "NVRTC"
        return f"it requires {compiler}, but launched no {compiler} kernel"
    return None


@functools.cache
def _random_inputs(
    request: Request,
) -> tuple[Exercise[Any], Any, list[tuple[Call, tuple[Any, ...]]]]:
    """Weights, and calls with their arguments. No kernel runs, so they serve every profile."""
    reach = Reach(rows=request.max_rows, sequences=32, context=_LONGEST_CONTEXT)
    exercise = exercise_for(request, Rng(torch.device("cpu")), reach)
    return (
        exercise,
        exercise.weights(),
        [(call, call.make_arguments()) for call in exercise.calls()],
    )


def compile_instead_of_launching(device: Device) -> list[Any]:
    """Gives a list that every kernel is appended to."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    capability = int(device.arch.removeprefix("sm_"))

    class NoDriver:
        def get_current_device(self) -> int:
            return capability  # Triton keeps a target and its kernels for each device

        def get_current_stream(self, index: int) -> int:
            return 0

        def get_current_target(self) -> Any:
            return GPUTarget("cuda", capability, 32)

        def get_benchmarker(self) -> Any:
            return benchmark

    def benchmark(launch: Any, quantiles: Sequence[float], **_: Any) -> list[float]:
        """The autotuner passes over a configuration that does not fit, and so does this."""
        launch()
        fits = kernels.pop().metadata.shared <= device.shared_memory
        return [1.0 if fits else float("inf")] * len(quantiles)

    def compile_only(*arguments: Any, **keywords: Any) -> Any:
        kernels.append(kernel := run(*arguments, **keywords | {"warmup": True}))
        return kernel

    kernels: list[Any] = []
    run = getattr(JITFunction.run, "original", JITFunction.run)
    compile_only.original = run  # type: ignore[attr-defined]
    driver.set_active(NoDriver())
    JITFunction.run = compile_only
    return kernels
