"""Declares `dense.fp8_w8a8`."""

from pathlib import Path

from archfit_dense.w8a8 import layout
from archfit_dense.w8a8.candidates import candidates
from core import Backend, Priority
from core.tuning import TacticSet

_SOURCES = [Path(__file__).with_name(f) for f in ("gemm.cu", "quantize.cu", "tiled_kernel.py")]


def backend() -> Backend:
    return Backend(
        name="fp8_w8a8",
        build="archfit_dense.w8a8.gemm:W8A8Gemm",
        priority=Priority.SPECIALIZED,
        targets=["sm_89"],
        tested_on=["sm_90"],
        capturable=True,
        dtypes=["bfloat16", "float16"],
        formats=["fp8", "fp8_block"],
        features=["dynamic_inputs"],
        quantizes_inputs=True,
        fused=True,
        shared_memory=99 * 1024,
        requires=["triton>=3.6", "nvrtc>=12.4"],
        # Older releases widen FP8 to 16 bits there, so that rounding the inputs gains nothing.
        requires_on={"sm_121a": ["triton>=3.8"]},
        limits=layout.limits,
        workspace=layout.workspace,
        weight_bytes=layout.weight_bytes,
        tactics=TacticSet(
            version=2,
            candidates=candidates,
            sources=_SOURCES,
            compiler=["nvrtc", "triton"],
            layout="strips-32x128",
        ),
    )
