"""The sliding window of both backends.

The kit's arguments hold NaN in every token before the window, and -1 for every page of such
tokens, so a kernel that reads too far back gives a wrong result.
"""

import pytest
import torch

pytest.importorskip("triton")

from core.ops import AttentionRequest, Norm
from core.testing.tensors import leaves
from support.hopper import batch_of, check_consecutive_decodes, kit_cases, verdicts
from support.rig import HALF, trial

HOPPER, FLASH = "paged_attention.hopper", "paged_attention.flash"
VOLTA = "paged_attention.volta"
FUSED = {"qk_norm": Norm(1e-6, 1.0), "gated": True}
SHAPES = {
    "qwen3.5": {"heads": 4, "kv_heads": 1, "head_dim": 256, "rotary_dim": 64, **FUSED},
    "llama": {"heads": 4, "kv_heads": 2, "head_dim": 128, "rotary_dim": 128},
    "nine": {"heads": 9, "kv_heads": 1, "head_dim": 64, "rotary_dim": 38},
    "odd": {"heads": 2, "kv_heads": 1, "head_dim": 80, "rotary_dim": 20, "page_size": 5, **FUSED},
    "wide": {"heads": 1, "kv_heads": 1, "head_dim": 256, "page_size": 32},
}
CONTEXT = 16_384
# Hopper's kernels are compiled for each window, so the windows take turns with its three widths.
WINDOWS = {
    "qwen3.5": [1, 19, 4096],
    "llama": [2, 16, 100, 4096],
    "nine": [17, 64, 1000],
}
each_window = pytest.mark.parametrize(
    ("backend", "shape", "window"),
    [(b, shape, w) for b in (FLASH, HOPPER) for shape in WINDOWS for w in WINDOWS[shape]]
    + [(FLASH, "odd", window) for window in (1, 19, 100)],
)


def request(shape, window, dtype=HALF, max_context=CONTEXT):
    return AttentionRequest(dtype=dtype, window=window, max_context=max_context, **SHAPES[shape])


@pytest.mark.parametrize(
    ("device", "backend"), [("v100", VOLTA), ("a100", FLASH), ("h100", HOPPER)]
)
def test_a_windowed_layer_is_served(device, backend):
    assert verdicts(request("llama", 100, "float16"), device)[0] == backend


@pytest.mark.parametrize(("shape", "window"), [("odd", 1), ("odd", 100), ("wide", 19)])
def test_a_mixed_batch_matches_the_reference(shape, window):
    """Wide heads have more queries than keys in a tile, so some queries see none of a tile."""
    flash = trial(FLASH, request(shape, window))
    flash.check(
        [batch_of(flash, [(0, 1), None, (window, 1), (299, 1), (5, 0), (130, 70), (0, 22)])]
    )


def kit_on_a_gpu(backend):
    requests = [request("qwen3.5", 100, "bfloat16"), request("llama", 4096, "float16")]
    return kit_cases(backend, requests, compiled=[])


@pytest.mark.parametrize("case", kit_on_a_gpu(FLASH) + kit_on_a_gpu(HOPPER))
def test_contract(case):
    case.run()


@pytest.mark.gpu
@each_window
def test_decodes_and_prefills_around_the_edge_of_the_window(backend, shape, window):
    """A lone decode has the most splits. In a large batch, a sequence has one or two."""
    ours = trial(backend, request(shape, window))
    edges = [max(0, window + more) for more in (-2, -1, 0, 1, 14, 15, 16, 17, 63, 64)]
    batches = [[(start, 1)] for start in (0, 1, *edges, CONTEXT - 16, CONTEXT - 1)]
    batches += [
        [(0, 1), None, (window, 1), (2 * window + 500, 1)],
        [(n * n // 3, 1) for n in range(130)],
        [(0, window + 300)],
        [(9000, 1), None, (window - 1, 2), (5, 0), (window + 7, 133), (10_001, 700)],
    ]
    ours.check(batch_of(ours, shares) for shares in batches)


@pytest.mark.gpu
@each_window
@pytest.mark.parametrize("sequences", [1, 20])
def test_a_graph_is_replayed_with_other_lengths(backend, shape, window, sequences):
    ours = trial(backend, request(shape, window))
    (call,) = ours.exercise.step(sequences)

    def make_arguments(start):
        shares = [(start // (1 + nth), 1) for nth in range(sequences)]
        return ours.exercise.arguments(
            shares, room=[CONTEXT // (1 + n) + 1 for n in range(sequences)]
        )

    captured = make_arguments(3)
    ours.op(*captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = ours.op(*captured)
    for start in (CONTEXT - 1, 0, window - 1, window, 2 * window + 21):
        fresh = make_arguments(start)
        for old, new in zip(leaves(captured), leaves(fresh), strict=True):
            old.copy_(new)
        graph.replay()
        ours.compare(f"in a replay at {start}", call, fresh, captured, found)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [FLASH, HOPPER])
@pytest.mark.parametrize(("shape", "window"), [("qwen3.5", 19), ("llama", 2), ("nine", 1000)])
@pytest.mark.parametrize("starts", [[0], [1010], range(0, 340, 5)], ids=["new", "long", "many"])
def test_the_window_slides_through_consecutive_decodes(backend, shape, window, starts):
    check_consecutive_decodes(trial(backend, request(shape, window)), starts, steps=20)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [FLASH, HOPPER])
def test_the_window_at_the_end_of_a_very_long_context(backend):
    ours = trial(backend, request("nine", 1000, max_context=2**20))
    ours.check([batch_of(ours, [(2**20 - 1, 1), (500_000, 300)])])
