"""dense.hopper. Its own kernel takes 2 to 64 rows, and the kit's cases reach the others too."""

import pytest

pytest.importorskip("triton")

from core.ops import GemmRequest, Norm
from support.hopper import cluster_sizes, decode_on_paper, dry_run, kit_cases, unaligned, verdicts
from support.rig import trial

HOPPER = "dense.hopper"


def request(inputs, outputs, dtype="bfloat16", max_rows=65, **fused):
    sizes = {"in_features": inputs, "out_features": outputs, "max_rows": max_rows}
    return GemmRequest(dtype=dtype, **sizes, **fused)


REQUESTS = [
    request(2304, 72, residual=True, alpha=0.22),
    request(128, 600, "float16", norm=Norm(1e-6), swiglu=True),
]
COMPILED = [request(2304, 72, max_rows=2), request(64, 64, "float16", max_rows=2, swiglu=True)]
SHAPES = {
    "one piece": request(8, 5, bias=True, residual=True),
    "ragged halves": request(520, 202, "float16", swiglu=True, bias=True),
    "ragged and wide": request(1160, 9001, "float16", bias=True, residual=True, alpha=0.5),
    "down": request(9216, 2560, residual=True),
    "gate and up": request(2560, 18432, swiglu=True),
}


@pytest.mark.parametrize("case", kit_cases(HOPPER, REQUESTS, compiled=COMPILED))
def test_contract(case):
    case.run()


def test_past_its_limit_the_triton_kernels_serve():
    winner, reasons = verdicts(request(68, 64))
    assert (winner, reasons[HOPPER]) == ("dense.fused", ["takes a multiple of 8 inputs, not 68"])


def test_it_serves_hopper_alone():
    winners = [verdicts(request(8, 1), device)[0] for device in ("a100", "h100", "b200")]
    assert winners == ["dense.fused", HOPPER, "dense.fused"]


def test_the_shapes_are_split_in_every_way():
    with dry_run(), cluster_sizes() as sizes:
        for shape in SHAPES.values():
            decode_on_paper(HOPPER, shape, [2])
    assert sizes == {1, 2, 4}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_every_row_count_and_layout(shape):
    hopper = trial(HOPPER, SHAPES[shape])
    calls = [hopper.exercise.step(rows)[0] for rows in range(2, 65)]
    hopper.check(calls)
    for call in calls[::9]:
        hopper.check([call.laid_out(strided=True), unaligned(call)])
