"""What runs in a rehearsal's own process."""

import torch
import triton
import triton.language as tl

import core
from support import relative_error
from support.acceptance import acceptance, over_the_floor


def winners(selection):
    return {(choice.winner.name, request.op) for request, choice in selection.choices.items()}


def rehearse(profile, name):
    """An acceptance checkpoint's errors in noise floors, by run, and the backends that ran.

    If the card refuses the checkpoint, the reason takes the errors' place.
    """
    folder, tokens, expected, floor = acceptance(name)
    # The logits are the check, so the trials and the tuner need not spend time on tiny shapes.
    common = {"device": f"rehearse:{profile}", "max_batch": 4, "verify": "never", "tuning": "off"}
    try:
        plan = core.select_backends(folder, **common)
    except core.ArchfitError as error:
        return str(error), set()
    runs = {"as planned": ({}, expected, floor)}
    if plan.experts:
        runs["offloaded"] = ({"moe_backend": "offload"}, expected, floor)
    if any(choice.winner.backend.quantizes_inputs for choice in plan.choices.values()):
        runs["as planned"] = ({}, *_with_rounded_activations(folder, tokens))
        runs["weight-only"] = ({"force": {"gemm": "dense.fp8_weight_only"}}, expected, floor)
    errors, used = {}, set()
    for run, (keywords, *oracle) in runs.items():
        with core.LLM(folder, **common, **keywords) as llm:
            assert llm.selection.cuda_graphs
            errors[run] = over_the_floor(llm, tokens, *oracle)
            used |= winners(llm.selection)
    return errors, used


def _with_rounded_activations(folder, tokens):
    """The acceptance logits have exact activations, so these come from the reference that rounds.

    The floor is that reference's own error in bfloat16.
    """

    def logits(dtype):
        with core.LLM(folder, device="cpu", dtype=dtype, force="reference.emulated") as llm:
            return llm.logits(tokens)

    expected = logits("float32")
    return expected, relative_error(logits("bfloat16"), expected)


@triton.jit
def product(x, out, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    outer, inner = tl.arange(0, SIZE), tl.arange(0, DEPTH)
    a = tl.load(x + outer[:, None] * DEPTH + inner)
    b = tl.load(x + inner[:, None] * SIZE + outer)
    tl.store(out + outer[:, None] * SIZE + outer, tl.dot(a, b).to(tl.float16))


def limits_of(profile):
    """What becomes of things that this GPU could do, and the card could not."""
    request = core.ops.LayerOpsRequest(dtype="float16")
    selection = core.select_backends(requests=[request], device=f"rehearse:{profile}", verify=False)
    selection.build(request)
    x = torch.randn(256, 256, device="cuda").half()
    found = {"ptx": product[(1,)](x, torch.empty_like(x), 64, 16).asm["ptx"]}
    attempts = {
        # The tile is thin, since a wide one takes minutes to compile without tensor cores.
        "shared memory": lambda: product[(1,)](x, torch.empty_like(x), 16, 2048, num_warps=8),
        "memory": lambda: x.new_empty(selection.device.total_bytes // 2),
        "another card": lambda: core.select_backends(requests=[request]).build(request),
    }
    for what, attempt in attempts.items():
        try:
            attempt()
        except (triton.OutOfResources, torch.OutOfMemoryError, core.ArchfitError) as error:
            found[what] = str(error)
    return found
