"""A packed weight with its norm and epilogue, and the launches of each tactic."""

from pathlib import Path

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.cuda.compiler import Defines
from core.cuda.kernel import Argument, Kernel
from core.cuda.weight_only.tactic import (
    CHUNK_INPUTS,
    CUBLAS,
    MOST_STAGE_CHUNKS,
    NORMED_TOKENS,
    TILE_ROWS,
    Tactic,
    divide_up,
)
from core.device import Device
from core.ops import Gemm, GemmRequest, GemmWeights
from core.ops.weights import Weight

_WARP, _PASS_THREADS = 32, 256
_VALUES = {torch.bfloat16: "Bfloat16", torch.float16: "Float16"}
EXTRA = {"GROUP_STEPS": 2, "FENCE": 0}


@attrs.frozen(kw_only=True)
class Format:
    """Its sources get the macros VALUE and CHUNK_BYTES."""

    gemm: Path
    """Defines the format, and includes weight_only/gemm.cuh."""

    passes: Path
    """Likewise with weight_only/passes.cuh. It adds the kernel `pack`, which gets a warp for each
    (tile, chunk), and the arguments (chunks, outputs, inputs, swiglu, *tensors)."""

    chunk_bytes: int


class WeightOnlyGemm:
    """Packs `tensors` once. Called with a tactic it gives the operation, as `TacticSet` asks."""

    def __init__(
        self,
        request: GemmRequest,
        weights: GemmWeights[Weight],
        device: Device,
        format: Format,
        tensors: tuple[Tensor, ...],
        row_scales: Tensor,
    ) -> None:
        self._request, self._device, self._format = request, device, format
        self._defines = {"VALUE": _VALUES[request.dtype], "CHUNK_BYTES": format.chunk_bytes}
        self._tiles = divide_up(request.out_features, TILE_ROWS)
        self._width = request.out_features // 2 if request.swiglu else request.out_features
        self._scales = self._in_packed_order(row_scales)
        self._bias = None if weights.bias is None else self._in_packed_order(weights.bias)
        self._gains, self._eps = None, 0.0
        if request.norm is not None and weights.norm is not None:
            self._gains = weights.norm.float() + request.norm.offset
            self._eps = float(request.norm.eps)
        self._norm_rows = self._pass("norm_rows")
        self._chunks = self._pack(tensors)

    def __call__(self, tactic: Tactic) -> Gemm:
        return self._through_cublas() if tactic == CUBLAS else self._in_one_kernel(tactic)

    def _in_one_kernel(self, tactic: Tactic) -> Gemm:
        device, chunk_bytes = self._device, self._format.chunk_bytes
        inputs, outputs = self._request.in_features, self._request.out_features
        shared = tactic.shared_bytes(device, chunk_bytes)
        defines: Defines = {
            **self._defines,
            **{name.upper(): value for name, value in tactic._asdict().items() if name != "product"},
            "WGMMA": tactic.product == "wgmma",
            "STAGES": tactic.stages(device, chunk_bytes),
            "SHARED": shared,
            "NORMED_TOKENS": NORMED_TOKENS,
            **EXTRA,
        }
        kernel = Kernel(self._format.gemm, "gemm", device, defines=defines, shared=shared)
        gains = self._gains if tactic.tokens <= NORMED_TOKENS else None

        def gemm(x: Tensor, residual: Tensor | None = None) -> Tensor:
            x, out = self._normed(x) if gains is None else _aligned(x), self._result(x)
            kernel.launch(
                tactic.blocks(outputs, len(x)), tactic.warps * _WARP,
                self._chunks, self._scales, self._tiles, inputs,
                x, x.stride(0), len(x), gains, self._eps, *self._epilogue(out, residual),
                cluster=tactic.split, dependent=True,
            )  # fmt: skip
            return out

        return gemm

    def _through_cublas(self) -> Gemm:
        """For so many rows that writing the weight out once costs less than decoding it in turn."""
        request, expand, finish = self._request, self._pass("expand"), self._pass("finish")
        inputs, outputs = request.in_features, self._tiles * TILE_ROWS
        blocks = self._tiles * divide_up(inputs, CHUNK_INPUTS * _PASS_THREADS // _WARP)
        is_plain = outputs == self._width and not request.bias and request.alpha == 1
        is_plain &= not request.swiglu

        def gemm(x: Tensor, residual: Tensor | None = None) -> Tensor:
            weight = x.new_empty((outputs, inputs))
            expand.launch(blocks, _PASS_THREADS, weight, self._chunks, self._scales, inputs)
            product = torch.mm(self._normed(x), weight.T)
            if is_plain and residual is None:
                return product
            out, grid = self._result(x), (len(x), divide_up(outputs, 8 * _PASS_THREADS))
            finish.launch(grid, _PASS_THREADS, product, outputs, *self._epilogue(out, residual))
            return out

        return gemm

    def _normed(self, x: Tensor) -> Tensor:
        x = _aligned(x)
        if self._gains is None:
            return x
        out = x.new_empty(x.shape)
        self._norm_rows.launch(
            len(x), _PASS_THREADS, out, x, x.stride(0), x.shape[1], self._gains, self._eps,
            dependent=True,
        )  # fmt: skip
        return out

    def _result(self, x: Tensor) -> Tensor:
        return x.new_empty((len(x), self._width))

    def _epilogue(self, out: Tensor, residual: Tensor | None) -> tuple[Argument, ...]:
        request, stride = self._request, 0 if residual is None else residual.stride(0)
        return out, self._width, request.swiglu, self._bias, float(request.alpha), residual, stride

    def _pass(self, name: str) -> Kernel:
        defines = self._defines | {"PASS_THREADS": _PASS_THREADS}
        return Kernel(self._format.passes, name, self._device, defines=defines)

    def _pack(self, tensors: tuple[Tensor, ...]) -> Tensor:
        request = self._request
        grid = (self._tiles, divide_up(request.in_features, CHUNK_INPUTS))
        shape = (grid[0] * grid[1] + MOST_STAGE_CHUNKS, self._format.chunk_bytes)
        chunks = self._scales.new_empty(shape, dtype=torch.uint8)
        chunks[-MOST_STAGE_CHUNKS:] = 0
        sizes = (request.out_features, request.in_features, request.swiglu)
        self._pass("pack").launch(grid, _WARP, chunks, *sizes, *tensors)
        if chunks.is_cuda:  # the GEMM reads weights without waiting for the kernel before it
            torch.cuda.current_stream(chunks.device).synchronize()
        return chunks

    def _in_packed_order(self, values: Tensor) -> Tensor:
        """A float32 for each row of the tiles."""
        values = values.view(2, -1).T.flatten() if self._request.swiglu else values
        return F.pad(values.float(), (0, self._tiles * TILE_ROWS - len(values)))


def _aligned(x: Tensor) -> Tensor:
    """Rows are read in pieces of 16 bytes."""
    if x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0:
        return x
    return x.new_empty(x.shape).copy_(x)
