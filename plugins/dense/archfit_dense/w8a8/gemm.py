"""A packed FP8 weight with its norm and epilogue, and the launches of each tactic."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from archfit_dense.w8a8 import layout
from archfit_dense.w8a8.layout import STEP_INPUTS
from archfit_dense.w8a8.tactic import Tactic
from archfit_dense.w8a8.tiled_kernel import tiled_kernel
from core import ArchfitError, Device
from core.cuda import Kernel
from core.cuda.arguments import PIECE_VALUES, in_whole_pieces, require_form, row_stride
from core.cuda.bands import Launch, in_bands
from core.cuda.compiler import VALUES, macros_of
from core.cuda.sizes import WARP, divide_up, round_up
from core.ops import Fp8BlockWeight, Fp8Weight, Gemm, GemmRequest, GemmWeights


class W8A8Gemm:
    """Called with a tactic, it returns the operation, as `TacticSet` asks."""

    def __init__(
        self, request: GemmRequest, weights: GemmWeights[Fp8Weight | Fp8BlockWeight], device: Device
    ) -> None:
        self._request, self._device, weight = request, device, weights.weight
        self._panels, self._steps = layout.grid(request)
        self._width = request.out_features // 2 if request.swiglu else request.out_features
        self._bias, self._bias_quads = weights.bias, None
        if weights.bias is not None:
            bias = layout.in_packed_order(request, weights.bias.float())
            self._bias_quads = F.pad(bias, (0, -len(bias) % 4))
        gains, eps = None, 0.0
        if request.norm and weights.norm is not None:
            gains, eps = weights.norm.float() + request.norm.offset, float(request.norm.eps)
            gains = F.pad(gains, (0, -len(gains) % PIECE_VALUES))
        if isinstance(weight, Fp8BlockWeight):
            self._scaling, static_scale = "kByBlock", None
        else:
            static_scale = weight.input_scale
            self._scaling = "kByToken" if static_scale is None else "kStatic"
        self._row_settings = gains, eps, static_scale
        self._weights, *self._scales = layout.pack(request, weight)
        if self._weights.is_cuda:  # the GEMM reads weights without waiting for the kernel before it
            torch.cuda.current_stream(self._weights.device).synchronize()

    def __call__(self, tactic: Tactic) -> Gemm:
        request, device = self._request, self._device
        launch = self._in_triton(tactic) if tactic.product == "triton" else self._in_cuda(tactic)

        def gemm(x: Tensor, residual: Tensor | None = None) -> Tensor:
            require_form("x", x, device, request.dtype, len(x), request.in_features)
            if residual is not None:
                require_form("residual", residual, device, request.dtype, len(x), self._width)
                residual = in_whole_pieces(residual)
            return in_bands(launch, x.new_empty((len(x), self._width)), x, residual)

        return gemm

    def _in_cuda(self, tactic: Tactic) -> Launch:
        request, device = self._request, self._device
        is_lone = tactic.lone and tactic.can_round(request, device)
        shared = tactic.shared_bytes(self._steps * is_lone)
        macros = macros_of(tactic)
        macros["WGMMA"] = macros.pop("PRODUCT") == "wgmma"
        macros |= {
            "PRODUCERS": tactic.producers,
            "BIASED": request.bias,
            "WHOLE_QUADS": self._width % 4 == 0,
            "LONE_INPUTS": request.in_features * is_lone,
            "NORMS": is_lone and request.norm is not None,
            "BULK": device.has_dependent_launch,
            "PREFETCHES": tactic.prefetches(request),
            "SHARED": shared,
        }
        kernel = self._kernel("gemm", shared, **macros)
        operands_of = _lone_token if is_lone else self._rounding(tactic)

        def launch(out: Tensor, x: Tensor, residual: Tensor | None) -> None:
            kernel.launch(
                tactic.blocks(request, len(x), device), tactic.threads,
                self._weights, *self._scales, self._panels, self._steps,
                *operands_of(x), len(x), *self._row_settings,
                out, self._width, request.swiglu, self._bias_quads, float(request.alpha),
                residual, row_stride(residual), cluster=tactic.cluster, dependent=True,
            )  # fmt: skip

        return launch

    def _in_triton(self, tactic: Tactic) -> Launch:
        request, weights = self._request, self._weights.view(torch.float8_e4m3fn)
        rounded = self._rounding(tactic)

        def launch(out: Tensor, x: Tensor, residual: Tensor | None) -> None:
            tiled_kernel[divide_up(len(x), tactic.tokens), self._panels](
                out, *rounded(x), len(x), weights, *self._scales,
                self._bias, float(request.alpha), residual, row_stride(residual),
                request.out_features, self._steps, request.swiglu,
                tactic.tokens, num_warps=8, num_stages=tactic.stages,
            )  # fmt: skip

        return launch

    def _rounding(self, tactic: Tactic) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """Return the launch that norms and rounds x, and gives its lines and their scales."""
        inputs, norms = self._request.in_features, self._request.norm is not None
        threads = min(WARP * divide_up(inputs, 16 * WARP), 512)
        kernel = self._kernel("quantize", ROW_INPUTS=inputs, ROW_THREADS=threads, NORMS=norms)

        def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
            x, rows = in_whole_pieces(x), round_up(len(x), tactic.cluster_tokens)
            lines = x.new_empty((rows * self._steps, STEP_INPUTS), dtype=torch.float8_e4m3fn)
            scales = x.new_empty(len(lines), dtype=torch.float32)
            kernel.launch(
                rows, threads, lines, scales, tactic.tokens, x, x.stride(0), len(x),
                *self._row_settings, dependent=True,
            )  # fmt: skip
            return lines, scales

        return rounded

    def _kernel(self, name: str, shared: int = 0, /, **macros: int | str) -> Kernel:
        macros |= {"VALUE": VALUES[self._request.dtype], "SCALING": self._scaling}
        source = Path(__file__).with_name(f"{name}.cu")
        return Kernel(source, name, self._device, defines=macros, shared=shared)


def _lone_token(x: Tensor) -> tuple[Tensor, None]:
    """Return the operands for a kernel that rounds x itself."""
    if len(x) > 1:
        raise ArchfitError(f"this tactic is for one row, not {len(x)}")
    return in_whole_pieces(x), None
