"""For tests of verification."""

import core
from core import ops
from support.fake_plugins import offering

GEMM = ops.GemmRequest(dtype="float32", in_features=32, out_features=16, max_rows=256)
UNTESTED = offering("backend(tested_on=[])")


def choice_for(request=GEMM, device="cpu", **keywords):
    selection = core.select_backends(requests=[request], device=device, **keywords)
    return selection.to_dict()["choices"][0]


def reason(choice, backend):
    (found,) = (r["reasons"] for r in choice["rejected"] if r["backend"] == backend)
    return "; ".join(found)


def running(body):
    """The source of a plugin whose every call runs `body` first."""
    return offering("backend(build=build, tested_on=[])") + (
        "import os, signal, time, torch\n"
        "def build(request, weights, device):\n"
        "    def gemm(x, residual=None):\n"
        f"        {body}\n"
        "        return x @ weights.weight.values.T\n"
        "    return gemm\n"
    )
