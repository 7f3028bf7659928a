"""GEMM and experts on Volta's tensor cores, with quad pairs across N (QPN), for built-in formats.

docs/qpn.md says how they work. This module has what a declaration needs, and every selection
imports it, so the builders are only named.
"""

from types import MappingProxyType
from typing import Any

from core.cuda.qpn import sizes

_COMMON: dict[str, Any] = {
    "targets": ["sm_70"],
    "only_forced_on": ["sm_80"],  # From sm_80 on, m8n8k4 does not run on tensor cores.
    "tested_on": ["sm_90"],
    "capturable": True,
    "dtypes": ["float16"],
    "requires": ["nvrtc>=12.0"],
    "limits": sizes.limits,
}

GEMM: MappingProxyType[str, Any] = MappingProxyType(
    _COMMON
    | {
        "build": f"{__name__}.gemm:QpnGemm",
        "workspace": sizes.gemm_workspace,
        "weight_bytes": sizes.gemm_weight_bytes,
    }
)
"""The keywords of a GEMM's `Backend`, apart from its name, its priority and its formats."""

MOE: MappingProxyType[str, Any] = MappingProxyType(
    _COMMON
    | {
        "build": f"{__name__}.moe:build",
        "features": ["gelu", "clamped", "relu2", "biases", "sigmoid_routing", "expert_scales"],
        "workspace": sizes.moe_workspace,
        "weight_bytes": sizes.moe_weight_bytes,
    }
)
"""The same for a MoE backend."""

__all__ = ["GEMM", "MOE"]
