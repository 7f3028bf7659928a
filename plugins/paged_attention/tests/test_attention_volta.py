"""paged_attention.volta. A later GPU emulates its instruction, which shows that it is right."""

import copy
import re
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
from core.testing.exercises import Call, Reach, exercise_for
from core.testing.tensors import Rng, same_bits
from core.testing.trial import offer_for
from support.architectures import compiled_on, repeats
from support.hopper import batch_of, dry_run, unaligned, verdicts
from support.rig import WHERE, has_gpu_memory, needs_nvrtc, trial
from support.sanitizer import TOOLS, run_sanitized
from support.volta_compiler import FOLDER, compile_for_volta, disassemble, nvrtc_12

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


def drafts(ours, starts, rows):
    """A start of None is padding."""
    chunks = [start and (start, rows) for start in starts]
    return Call(f"{rows} rows each", lambda: ours.exercise.arguments(chunks, draft_rows=rows))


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


def recipes_of(request, card):
    """The source and the macros of each kernel that a build asks for."""
    exercise = exercise_for(request, Rng(torch.device("cpu")), Reach(rows=1, sequences=1))
    with dry_run() as recipes:
        offer_for(VOLTA, request).build(request, exercise.weights(), PROFILES[card])
    assert len(recipes) == 2
    return [(source, dict(defines)) for source, _, defines in recipes]


def require_fit(binary, request):
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", binary.log)) == {"0"}, binary.log
    assert f" {config.shared_bytes(request.head_dim)} bytes smem" in binary.log


def loops_of(code):
    """The instructions between each label and a later branch back to it."""
    return [loop for _, loop in re.findall(r"(?ms)^(\.L_x_\d+):(?=(.*BRA[^\n]*`\(\1\)))", code)]


@pytest.mark.parametrize(
    "name", ["qwen3.6", "llama-fp8", "padded", "small", *repeats("phi-3-mini")]
)
def test_on_volta_both_products_use_tensor_cores_and_nothing_spills(name, tmp_path):
    if nvrtc_12() is None and not FOLDER.exists():
        pytest.skip("needs NVRTC 12, which `make test` installs on Linux for x86-64")
    for source, defines in recipes_of(LAYERS[name], "v100"):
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
    for source, defines in recipes_of(LAYERS[name], "t4"):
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
        clean = drafts(ours, [30] * sequences, 4).make_arguments()
        spoiled = copy.deepcopy(clean)
        spoiled[which][2] = poison
        expected, found = ours.op(*clean), ours.op(*spoiled)
        assert same_bits((found[:2], found[4:]), (expected[:2], expected[4:]))
        assert not found[2].isfinite().all()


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
