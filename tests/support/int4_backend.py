"""A plugin of plain-torch backends that know int4 alone, as one written before act-order does."""

import copy

import core
from core import ops
from core.ops.gemm import reference_gemm
from core.ops.moe import reference_moe

ARCHFIT_API = 1


def backend(reference, name="int4", **changes):
    def build(request, weights, device):
        assert request.format == "int4"
        assert request.group_size is None or request.group_size % 32 == 0
        weights.check(request, device.torch_device)
        built = reference(request, copy.deepcopy(weights))
        if not isinstance(built, ops.Moe):
            return built
        kernel = built.run

        def run(banks, x, ids, shares):
            assert len(x) <= request.max_rows
            assert ids.shape == shares.shape == (len(x), request.top_k)
            assert ids.is_contiguous()
            return kernel(banks, x, ids, shares)

        return ops.Moe(banks=built.banks, route=built.route, run=run)

    declared = {"priority": 1000, "targets": ["cpu"], "tested_on": ["cpu"], "capturable": True}
    declared |= {"dtypes": ["float32"], "formats": ["int4"]}
    return core.Backend(name=name, build=build, **declared | changes)


@core.hookimpl
def gemm_backends():
    return [backend(reference_gemm, fused=True), backend(reference_gemm, "unfused", priority=999)]


@core.hookimpl
def moe_backends():
    return [backend(reference_moe)]
