"""A call is two launches: the norm with the quantizer, and the product with its epilogue."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from archfit_nvfp4.native.gemm_kernel import gemm_kernel
from archfit_nvfp4.native.launch import launch
from archfit_nvfp4.native.layout import INPUTS, OUTPUTS, Packed, pack
from archfit_nvfp4.native.quantize_kernel import quantize_kernel
from archfit_nvfp4.native.tactics import Tactic
from core import Device
from core.cuda.arguments import row_stride
from core.cuda.sizes import divide_up, round_up
from core.ops import Gemm, GemmRequest, GemmWeights, Norm, Nvfp4Weight

_QUANTIZER_ROWS = 8


def build(
    request: GemmRequest,
    weights: GemmWeights[Nvfp4Weight],
    device: Device,
    target: str | None = None,
) -> Callable[[Tactic], Gemm]:
    """Pack the weights once for all tactics. Without a target, the instruction is emulated."""
    packed = pack(request, weights)

    def placeholder(width: int) -> Tensor:
        return torch.empty((1, width), dtype=request.dtype, device="meta")

    def specialize(tactic: Tactic) -> Gemm:
        gemm = BlockScaledGemm(request, packed, device, target, tactic)
        residual = placeholder(request.out_features) if request.residual else None
        # Meta tensors compile the kernels without a launch.
        gemm(placeholder(request.in_features), residual)
        return gemm

    return specialize


@attrs.frozen(eq=False)
class BlockScaledGemm:
    request: GemmRequest
    packed: Packed
    device: Device
    target: str | None
    tactic: Tactic

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        request, packed, tactic = self.request, self.packed, self.tactic
        out = x.new_empty((len(x), request.out_features // (2 if request.swiglu else 1)))
        if not len(x):
            return out
        tiles = divide_up(len(x), tactic.tokens), len(packed.codes) // OUTPUTS
        partial = arrivals = None
        if tactic.parts > 1:
            partial = x.new_empty((*tiles, tactic.parts, tactic.tokens, OUTPUTS), dtype=torch.float)
            arrivals = x.new_empty(tiles, dtype=torch.int32)
        codes, scales = self.quantize(x, arrivals)
        pdl = self.device.has_dependent_launch
        launch(
            gemm_kernel, (*tiles, tactic.parts), self.target,
            out, codes, scales, len(x), packed.codes, packed.block_scales, packed.scales,
            packed.bias, float(request.alpha), residual, row_stride(residual), partial, arrivals,
            out.shape[1], 2 * codes.shape[1], request.swiglu,
            OUTPUTS, tactic.tokens, tactic.depth, tactic.parts, self.target is None, pdl,
            num_warps=tactic.warps, num_stages=tactic.stages, launch_pdl=pdl,
        )  # fmt: skip
        return out

    def quantize(self, x: Tensor, arrivals: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the codes and the swizzled block scales of norm(x), padded to whole tiles."""
        packed, norm = self.packed, self.request.norm or Norm(0.0)
        rows, inputs = round_up(len(x), self.tactic.tokens), round_up(x.shape[1], INPUTS)
        codes = x.new_empty((rows, inputs // 2), dtype=torch.uint8)
        scales = x.new_empty(rows * inputs // 16, dtype=torch.uint8)
        # Every split of K norms its rows again, so there are only as many as fill the GPU.
        groups = rows // _QUANTIZER_ROWS
        splits = min(divide_up(4 * self.device.multiprocessors, groups), inputs // INPUTS)
        pdl = self.device.has_dependent_launch
        launch(
            quantize_kernel, (groups, splits), self.target,
            codes, scales, arrivals, 0 if arrivals is None else arrivals.numel(),
            x, x.stride(0), len(x), packed.input_scale,
            packed.gain, float(norm.eps), float(norm.offset),
            x.shape[1], inputs, self.tactic.tokens, _QUANTIZER_ROWS, INPUTS, pdl,
            launch_pdl=pdl,
        )  # fmt: skip
        return codes, scales.view(torch.float8_e4m3fn)
