"""gdn.volta. test_gdn.py also tries it on repeated keys, far slots and large grids."""

from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from core.ops import RecurrenceRequest, RecurrentState
from support import chunk_scans
from support.architectures import compiled_on
from support.hopper import batch_of, kit_cases, unaligned, verdicts
from support.rig import needs_nvrtc, trial
from support.sanitizer import TOOLS, run_sanitized

VOLTA = "gdn.volta"


def request(key_heads=1, value_heads=2, key_dim=128, value_dim=128, **changes):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "max_rows": 256} | changes
    return RecurrenceRequest(dtype="float16", key_heads=key_heads, value_heads=value_heads, **sizes)


QWEN = request(16, 48, max_rows=1024)
TINY = request(2, 4, 32, 32)
CASES = kit_cases(VOLTA, [request(draft_rows=4), TINY], compiled=compiled_on(t4=[TINY]))


@pytest.mark.parametrize("case", CASES)
def test_contract(case):
    case.run()


@pytest.mark.parametrize("layer", [request(16, 16), request(16, 64, draft_rows=4), QWEN, TINY])
def test_volta_and_turing_get_it_and_later_cards_do_not(layer):
    winners = [verdicts(layer, device)[0] for device in ("v100", "t4", "a100", "rtx5070")]
    assert winners == [VOLTA, VOLTA, "gdn.packed", "gdn.packed"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"key_dim": 48}, "takes states whose sides are multiples of 32, not 128 x 48"),
        ({"value_dim": 16}, "takes states whose sides are multiples of 32, not 16 x 128"),
        ({"key_dim": 256}, "takes states with up to 128 columns, not 256"),
    ],
)
def test_past_a_limit_the_triton_kernels_serve(changes, reason):
    winner, reasons = verdicts(request(**changes), "t4")
    assert (winner, reasons[VOLTA]) == ("gdn.packed", [reason])


@needs_nvrtc
def test_every_product_is_on_voltas_tensor_cores_and_nothing_spills(tmp_path):
    # The keys are four squares wide. The scan has K S', Q S' and N' K for each, and W R and P N.
    expected = {"solve": (2 * 4, 0), "scan": (3 * 4 + 2, 3 * 4 + 2)}
    assert chunk_scans.volta_products(VOLTA, QWEN, tmp_path) == expected
    chunk_scans.require_lean_for_turing(VOLTA, QWEN)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [TINY, request(2, 10, 96, 64, conv_width=3)], ids=["tiny", "odd"])
def test_ragged_batches_of_other_shapes(layer):
    volta = trial(VOLTA, layer)
    ragged = batch_of(volta, chunk_scans.RAGGED)
    volta.check([ragged, unaligned(ragged)])


@pytest.mark.gpu
def test_long_prompts_of_a_whole_qwen_layer():
    volta = trial(VOLTA, QWEN)
    volta.check([batch_of(volta, [(7, 1), None, (0, 700), (900, 133)])])
    chunk_scans.require_the_declared_workspace(VOLTA, volta)


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [2.0**-24, 2.0**18])
def test_a_state_outside_the_range_of_float16_keeps_its_digits(factor):
    """With v = 0, the new state is linear in the old one."""
    volta = trial(VOLTA, TINY)
    qkv, z, b, a, state, batch = volta.exercise.arguments([(5, 40)])
    a.fill_(-8)  # hardly any decay
    for inputs in (qkv, state.conv):
        inputs[..., 2 * TINY.key_heads * TINY.key_dim :] = 0
    scaled = RecurrentState(state.conv.clone(), factor * state.memory)
    for each in (state, scaled):
        assert volta.op(qkv, z, b, a, each, batch).isfinite().all()
    assert torch.equal(scaled.memory, factor * state.memory)


@pytest.mark.gpu
def test_nan_in_some_sequences_leaves_their_neighbours_alone():
    chunk_scans.require_nan_to_stay_in_its_sequence(trial(VOLTA, TINY))


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
def test_compute_sanitizer_finds_nothing(tool):
    run_sanitized(tool, Path(__file__).with_name("launch_gdn_volta.py"))
