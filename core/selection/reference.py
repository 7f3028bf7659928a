"""The built-in plugin: every operation's reference, offered through the hooks like any other."""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from core.backend import Backend, Priority
from core.device import Device
from core.hookspecs import hookimpl
from core.ops import Gemm, GemmRequest, GemmWeights
from core.ops.attention import ReferenceAttention, reference_attention_workspace, wrap_attention
from core.ops.gemm import linear, reference_gemm_workspace, wrap_gemm
from core.ops.layer_ops import ReferenceLayerOps
from core.ops.load import STAGING_BYTES, ReferenceLoad
from core.ops.matrix import RECORDS
from core.ops.moe import reference_moe, reference_moe_workspace
from core.ops.recurrence import ReferenceRecurrence, reference_recurrence_workspace
from core.ops.weights import W

ARCHFIT_API = 1
NAME = "reference"

_OPS = ReferenceLayerOps()


def _offer(
    build: Callable[[Any, Any], Any],
    capturable: bool,
    workspace: Callable[[Any], int] = lambda request: 0,
    features: tuple[str, ...] = (),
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
            features=features,
            fused=True,
            workspace=lambda request, device: workspace(request),
        )
    ]


def _offer_matrices(
    build: Callable[[Any, Any, bool], Any], capturable: bool, workspace: Callable[[Any], int]
) -> list[Backend]:
    """Every format with exact activations; and with rounded ones, which only forcing selects."""
    (exact,) = _offer(
        lambda request, weights: build(request, weights, False), capturable, workspace
    )
    emulated = attrs.evolve(
        exact,
        name="emulated",
        build=lambda request, weights, device: build(request, weights, True),
        priority=Priority.REFERENCE - 1,
        formats=["fp8", "nvfp4"],
        quantizes_inputs=True,
    )
    return [attrs.evolve(exact, formats=list(RECORDS)), emulated]


def _gemm(request: GemmRequest, weights: GemmWeights[W], round_inputs: bool) -> Gemm:
    def product(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return linear(x, weights.weight, round_inputs)

    return wrap_gemm(product, request, weights, _OPS)


@hookimpl
def load_backends() -> list[Backend]:
    return _offer(lambda request, weights: ReferenceLoad(), False, lambda request: STAGING_BYTES)


@hookimpl
def gemm_backends() -> list[Backend]:
    return _offer_matrices(_gemm, capturable=True, workspace=reference_gemm_workspace)


@hookimpl
def attention_backends() -> list[Backend]:
    return _offer(
        lambda request, weights: wrap_attention(
            ReferenceAttention(request), request, weights, _OPS
        ),
        capturable=False,
        workspace=reference_attention_workspace,
        features=("window",),
    )


@hookimpl
def recurrence_backends() -> list[Backend]:
    return _offer(ReferenceRecurrence, capturable=False, workspace=reference_recurrence_workspace)


@hookimpl
def moe_backends() -> list[Backend]:
    return _offer_matrices(reference_moe, capturable=False, workspace=reference_moe_workspace)


@hookimpl
def layer_ops_backends() -> list[Backend]:
    return _offer(lambda request, weights: _OPS, capturable=True)
