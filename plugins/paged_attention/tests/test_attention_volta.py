"""paged_attention.volta. A later GPU emulates its instruction, which shows that it is right."""

from pathlib import Path

import attrs
import pytest
import torch

pytest.importorskip("triton")

from archfit_paged_attention.volta import config
from core import cuda, testing
from core.cuda.sizes import round_up
from core.device import PROFILES
from core.ops import AttentionRequest, Batch, KVCache, Norm, Span
from core.testing.tensors import same_bits
from support.architectures import compiled_on, repeats
from support.attention_drafts import drafts, require_only_later_rows_spoiled
from support.hopper import batch_of, recipes_of, unaligned, verdicts
from support.rig import WHERE, has_gpu_memory, needs_nvrtc, trial
from support.sanitizer import TOOLS, run_sanitized
from support.sass import loops_of, spills
from support.volta_compiler import compile_for_volta, disassemble, skip_without_nvrtc_12

pytestmark = needs_nvrtc

VOLTA, FLASH = "paged_attention.volta", "paged_attention.flash"


def layer(heads, kv_heads, head_dim, **rest):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "rotary_dim": head_dim}
    return AttentionRequest(dtype="float16", draft_rows=8, **shape | rest)


FUSED = {"qk_norm": Norm(1e-6, 1.0), "gated": True}
EXTRAS = {"sinks": True, "v_norm": Norm(0.5), "query_growth": 0.3, "query_period": 3}
EXTRAS |= {"rotary_scale": 1.25}
LAYERS = {
    "qwen3.6": layer(12, 2, 256, rotary_dim=64, **FUSED),
    "llama-fp8": layer(8, 2, 128).with_fp8_kv(),
    "phi-3-mini": layer(2, 2, 96, window=2047),
    "padded": layer(9, 1, 80, window=19, page_size=5, **FUSED, **EXTRAS).with_fp8_kv(),
    "large-group": layer(71, 1, 32, window=1, scale=-0.2),
    "small": layer(4, 2, 64, sinks=True, page_size=48),
}
QWEN = LAYERS["qwen3.6"]
COMPILED = compiled_on(t4=[attrs.evolve(LAYERS["padded"], max_rows=8, max_context=64)])
# Between them these have every feature and each size of page, so the kit adds no variations.
CASES = testing.cases(VOLTA, [LAYERS["padded"], LAYERS["small"]], compiled=COMPILED)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_contract(case):
    case.run()


@pytest.mark.parametrize("name", LAYERS)
def test_it_serves_volta_and_turing_alone(name):
    assert {verdicts(LAYERS[name], card)[0] for card in ("v100", "t4")} == {VOLTA}
    assert verdicts(LAYERS[name], "a100")[1][VOLTA] == ["is taken on sm_80 only when forced"]


@pytest.mark.parametrize(
    ("head_dim", "reason"),
    [
        (512, "takes heads up to 256 wide, not 512"),
        (20, "takes heads whose width is a multiple of 8, not 20"),
    ],
)
def test_past_a_limit_the_triton_kernels_serve(head_dim, reason):
    winner, reasons = verdicts(layer(4, 2, head_dim), "v100")
    assert (winner, reasons[VOLTA]) == (FLASH, [reason])


def test_contexts_are_split_only_where_the_card_would_be_idle():
    def prefill(start, count):
        batch = Batch.pack([Span(start=start, count=count, slot=0)], "cpu")
        return config.prefill_splits(QWEN, PROFILES["v100"], batch)

    assert [prefill(30_000, count) for count in (2, 100, 2048)] == [16, 4, 1]
    assert prefill(0, 100) == 1
    decodes = [config.decode_splits(QWEN, PROFILES["v100"], n, 1) for n in (1, 3, 4, 64)]
    assert decodes == [64, 20, 20, 1]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("card", ["v100", "t4"])
def test_the_declared_memory_covers_every_split(name, card):
    request, device = attrs.evolve(LAYERS[name], window=None), PROFILES[card]
    steps = [
        (sequences * rows, config.decode_splits(request, device, sequences, rows))
        for sequences in range(1, 65)
        for rows in range(1, 9)
    ]
    for count in range(2, 2048, 15):
        batch = Batch.pack([Span(start=30_000, count=count, slot=0)], "cpu")
        steps.append((count, config.prefill_splits(request, device, batch)))
    partials = max(rows * splits for rows, splits in steps if splits > 1) * request.heads
    assert 4 * partials * (request.head_dim + 1) <= config.workspace(request, device)


def require_fit(binary, request):
    assert not spills(binary), binary.log
    assert f" {config.shared_bytes(request.head_dim)} bytes smem" in binary.log


@pytest.mark.parametrize(
    "name", ["qwen3.6", "llama-fp8", "padded", "small", *repeats("phi-3-mini")]
)
def test_on_volta_both_products_use_tensor_cores_and_nothing_spills(name, tmp_path):
    skip_without_nvrtc_12()
    recipes = recipes_of(VOLTA, LAYERS[name], "v100")
    assert len(recipes) == 2  # for decodes and for prompts
    for source, defines in recipes:
        binary = compile_for_volta(source, defines)
        require_fit(binary, LAYERS[name])
        code = disassemble(binary.cubin, tmp_path)["attend"]
        (loop,) = (loop for loop in loops_of(code) if loop.count("BAR.SYNC") == 2)
        _, scores, sums = loop.split("BAR.SYNC")
        # An instruction of four steps takes 8 rows by 32 keys by 4 of the head's values.
        steps = defines["BANDS"] * round_up(defines["HEAD_WIDTH"], 32)
        assert scores.count("HMMA.884") == sums.count("HMMA.884") == steps


@pytest.mark.parametrize("name", ["llama-fp8", *repeats("qwen3.6", "padded", "small")])
def test_on_turing_nothing_spills(name):
    for source, defines in recipes_of(VOLTA, LAYERS[name], "t4"):
        require_fit(cuda.compile(source, "sm_75", defines), LAYERS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_decodes_drafts_and_prompts_whole_and_split(name):
    ours = trial(VOLTA, LAYERS[name])
    few = batch_of(ours, [(0, 1), None, (31, 1), (2500, 1), (3000, 5), (0, 3)])
    many = batch_of(ours, [None, *((n, 1) for n in range(260)), (0, 600), (5, 0), (70, 333)])
    ours.check([few, many, drafts(ours, [2045, None, 1], 7), drafts(ours, range(1, 260), 2)])
    if name == "qwen3.6":
        ours.check([unaligned(few), unaligned(many)])


@pytest.mark.gpu
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_draft_that_is_not_finite_spoils_no_earlier_row(which, poison):
    ours = trial(VOLTA, QWEN)
    for sequences in (3, 259):
        require_only_later_rows_spoiled(ours, [30] * sequences, which, poison)


@pytest.mark.gpu
def test_pages_past_two_to_the_31_elements():
    if not has_gpu_memory(gib=10):
        pytest.skip("needs 10 GiB of GPU memory")
    ours = trial(VOLTA, QWEN)
    *inputs, near, batch = ours.exercise.arguments([(100, 1), (100, 40)])
    first = 2**31 // near.keys[0].numel()
    far = KVCache.allocate(QWEN, first + len(near.keys), WHERE)
    far.keys[first:], far.values[first:] = near.keys, near.values
    spans = [attrs.evolve(s, pages=[first + page for page in s.pages]) for s in batch.spans]
    assert same_bits(ours.op(*inputs, far, Batch.pack(spans, WHERE)), ours.op(*inputs, near, batch))


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
def test_compute_sanitizer_finds_nothing(tool):
    run_sanitized(tool, Path(__file__).with_name("launch_volta_attention.py"))
