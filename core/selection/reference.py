"""The built-in plugin: every operation's reference, offered through the hooks like any other."""

from collections.abc import Callable
from typing import Any

from core.backend import Backend, Priority
from core.device import Device
from core.hookspecs import hookimpl
from core.ops.attention import ReferenceAttention, reference_attention_workspace, wrap_attention
from core.ops.gemm import reference_product, wrap_gemm
from core.ops.layer_ops import ReferenceLayerOps
from core.ops.load import STAGING_BYTES, reference_load
from core.ops.moe import reference_moe, reference_moe_workspace
from core.ops.recurrence import ReferenceRecurrence, reference_recurrence_workspace

ARCHFIT_API = 1
NAME = "reference"

_OPS = ReferenceLayerOps()


def _offer(
    build: Callable[[Any, Any], Any],
    capturable: bool,
    workspace: Callable[[Any], int] = lambda request: 0,
) -> list[Backend]:
    def build_anywhere(request: Any, weights: Any, device: Device) -> Any:
        return build(request, weights)

    return [
        Backend(
            name="torch",
            build=build_anywhere,
            priority=Priority.REFERENCE,
            targets=["cpu", "sm_50"],
            tested_on=["cpu", "sm_90"],
            capturable=capturable,
            dtypes=["float32", "bfloat16", "float16"],
            fused=True,
            workspace=lambda request, device: workspace(request),
        )
    ]


@hookimpl
def load_backends() -> list[Backend]:
    return _offer(lambda request, weights: reference_load, False, lambda request: STAGING_BYTES)


@hookimpl
def gemm_backends() -> list[Backend]:
    return _offer(
        lambda request, weights: wrap_gemm(reference_product(weights), request, weights, _OPS),
        capturable=True,
        workspace=lambda r: 8 * r.max_rows * max(r.in_features, r.out_features),
    )


@hookimpl
def attention_backends() -> list[Backend]:
    return _offer(
        lambda request, weights: wrap_attention(
            ReferenceAttention(request), request, weights, _OPS
        ),
        capturable=False,
        workspace=reference_attention_workspace,
    )


@hookimpl
def recurrence_backends() -> list[Backend]:
    return _offer(ReferenceRecurrence, capturable=False, workspace=reference_recurrence_workspace)


@hookimpl
def moe_backends() -> list[Backend]:
    return _offer(reference_moe, capturable=False, workspace=reference_moe_workspace)


@hookimpl
def layer_ops_backends() -> list[Backend]:
    return _offer(lambda request, weights: _OPS, capturable=True)
