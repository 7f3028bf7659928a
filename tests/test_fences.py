"""On Hopper, wgmma may read stale shared memory unless a proxy fence follows the copy to it."""

import pytest

from core import ops
from core.testing.compiling import Compiler

pytest.importorskip("triton")

GEMM = ops.GemmRequest(dtype="float16", in_features=2048, out_features=64, max_rows=80)
ATTENTION = ops.AttentionRequest(dtype="float16", heads=64, kv_heads=1, head_dim=64, max_rows=80)


def test_every_pipelined_product_is_fenced():
    found = {}
    with Compiler() as child:
        for case in [
            ("archfit_dense.gemm_kernels", "dense.fused", [GEMM]),
            ("archfit_paged_attention.kernel_helpers", "paged_attention.flash", [ATTENTION]),
        ]:
            found |= child.call("support.fences:pipelined_products", *case)
    kernels = ["skinny_kernel", "attend_kernel", "split_kernel"]
    assert found == dict.fromkeys(kernels, True)
