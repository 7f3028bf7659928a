"""Declares the fused MoE backends: one for Ampere and later, and one for Volta and Turing."""

from collections.abc import Iterator

from archfit_moe_fused import layout
from core import Backend, Device, Priority, hookimpl
from core.cuda import qpn
from core.cuda.router import Router
from core.cuda.weight_only import int4_limits
from core.ops import MoeRequest

ARCHFIT_API = 1


@hookimpl
def moe_backends() -> list[Backend]:
    return [
        Backend(
            name="grouped",
            build=f"{__name__}.moe:build",
            priority=Priority.TUNED,
            targets=["sm_80"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["bfloat16", "float16"],
            formats=["dense", "fp8", "fp8_block", "int4", "mxfp4", "nvfp4"],
            features=["gelu", "clamped", "relu2", "biases", "sigmoid_routing", "expert_scales"],
            shared_memory=99 * 1024,
            requires=["nvrtc>=12.0"],
            limits=_limits,
            workspace=layout.workspace,
            weight_bytes=layout.weight_bytes,
        ),
        Backend(
            name="qpn",
            priority=Priority.PORTABLE,
            formats=["dense", "fp8", "fp8_block", "mxfp4", "nvfp4"],  # Int4 is awq_qpn's.
            **qpn.MOE,
        ),
    ]


def _limits(request: MoeRequest, device: Device) -> Iterator[str]:
    yield from int4_limits(request)
    yield from Router.limits(request)
    width = max(request.hidden, request.intermediate, layout.PANEL_ROWS)
    if request.max_rows * request.top_k * width > 2**34:  # a row's start is kept in 32 bits
        yield "takes at most 2^34 values for all routes of a call"
