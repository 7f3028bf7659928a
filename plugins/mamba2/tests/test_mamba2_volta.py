"""mamba2.volta. test_mamba2.py also tries it on the range of float16 and far slots."""

from pathlib import Path

import pytest

pytest.importorskip("triton")

from core.ops import RecurrenceRequest
from support import chunk_scans
from support.architectures import compiled_on
from support.hopper import batch_of, kit_cases, unaligned, verdicts
from support.rig import needs_nvrtc, trial
from support.sanitizer import TOOLS, run_sanitized

VOLTA = "mamba2.volta"


def request(groups=2, heads=4, key_dim=128, value_dim=64, **changes):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "max_rows": 256, "mamba2": True} | changes
    return RecurrenceRequest(dtype="float16", key_heads=groups, value_heads=heads, **sizes)


NEMOTRON = request(8, 64, max_rows=1024)
TINY = request(2, 6, 64, 32)
CASES = kit_cases(VOLTA, [request(draft_rows=4), TINY], compiled=compiled_on(t4=[TINY]))


@pytest.mark.parametrize("case", CASES)
def test_contract(case):
    case.run()


@pytest.mark.parametrize("layer", [request(8, 128, draft_rows=4), NEMOTRON, TINY])
def test_volta_and_turing_get_it_and_later_cards_do_not(layer):
    winners = [verdicts(layer, device)[0] for device in ("v100", "t4", "a100", "h100")]
    assert winners == [VOLTA, VOLTA, "mamba2.packed", "mamba2.packed"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"value_dim": 80}, "takes states whose sides are multiples of 32, not 80 x 128"),
        ({"key_dim": 256}, "takes states with up to 128 columns, not 256"),
    ],
)
def test_past_a_limit_the_triton_kernels_serve(changes, reason):
    winner, reasons = verdicts(request(**changes), "t4")
    assert (winner, reasons[VOLTA]) == ("mamba2.packed", [reason])


@needs_nvrtc
def test_every_product_is_on_voltas_tensor_cores_and_nothing_spills(tmp_path):
    # The state is four squares wide. The scan has C S' and X' B for each, and the scores times X.
    expected = {"correlate": (4, 0), "scan": (2 * 4 + 1, 2 * 4 + 1)}
    assert chunk_scans.volta_products(VOLTA, NEMOTRON, tmp_path) == expected
    chunk_scans.require_lean_for_turing(VOLTA, NEMOTRON)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [TINY, request(3, 9, 96, 96, conv_width=3)], ids=["tiny", "odd"])
def test_ragged_batches_of_other_shapes(layer):
    volta = trial(VOLTA, layer)
    ragged = batch_of(volta, chunk_scans.RAGGED)
    volta.check([ragged, unaligned(ragged)])


@pytest.mark.gpu
def test_long_prompts_of_a_whole_nemotron_layer():
    volta = trial(VOLTA, NEMOTRON)
    volta.check([batch_of(volta, [(7, 1), None, (0, 700), (900, 133)])])
    chunk_scans.require_the_declared_workspace(VOLTA, volta)


@pytest.mark.gpu
def test_steps_below_the_range_of_float16_keep_their_digits():
    volta = trial(VOLTA, TINY)
    call = batch_of(volta, [(0, 70)])
    *_, dt, _, _ = arguments = call.make_arguments()
    dt.fill_(-18)
    volta.check_call(call, arguments)


@pytest.mark.gpu
def test_nan_in_some_sequences_leaves_their_neighbours_alone():
    chunk_scans.require_nan_to_stay_in_its_sequence(trial(VOLTA, TINY))


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
def test_compute_sanitizer_finds_nothing(tool):
    run_sanitized(tool, Path(__file__).with_name("launch_mamba2_volta.py"))
