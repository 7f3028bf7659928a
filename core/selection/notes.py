"""What a user should know about the choices, beyond the table of them."""

from collections.abc import Collection, Iterator

from core.ops import Request
from core.ops.matrix import MatrixRequest
from core.selection import reference
from core.selection.choose import Choice
from core.selection.judge import takes_format
from core.selection.options import Options
from core.selection.placement import Decision, Wish
from core.selection.verification import Verifier, describe
from core.units import format_dtype


def failed_trials(verifier: Verifier) -> Iterator[str]:
    """A line for each backend, with its first failure."""
    failed = {job.backend: v for job, v in reversed(verifier.verdicts.items()) if v.failure}
    for backend, verdict in sorted(failed.items()):
        way_out = "`archfit check --fresh` tries again" if verdict.lasting else "it is tried again"
        if not verdict.lasting and verifier.memory_limit is not None:
            way_out += ", `archfit check MODEL` does that without memory_limit"
        yield f"{backend} {describe(verdict)} ({way_out}, and verify=never skips that)"


def eager_backends(choices: Collection[Choice], verifier: Verifier) -> str:
    eager = {
        f"{choice.winner.name} ({choice.request.op})"
        for choice in choices
        if choice.request.op != "load"
        and (
            not choice.winner.backend.capturable
            or verifier.failures(choice.winner, choice.request, cuda_graphs=True)
        )
    }
    culprits = ", ".join(sorted(eager)) or "another rank's backends"
    return f"running without CUDA graphs: {culprits} cannot be captured"


def fallbacks(choices: Collection[Choice]) -> Iterator[str]:
    """A line for each operation and format that a GPU leaves to its reference. Loading is none."""
    causes: dict[str, dict[str, None]] = {}
    for choice in choices:
        request = choice.request
        if choice.winner.plugin != reference.NAME or request.op == "load" or choice.why == "forced":
            continue
        reasons = [
            f"{r.offer.name} {'; '.join(r.reasons)}"
            for r in choice.rejected
            if r.offer.plugin != reference.NAME and takes_format(r.offer.backend, request)
        ]
        kind = "" if request.weight_format in (None, "dense") else f"{request.weight_format} "
        found = causes.setdefault(kind + request.op, {})
        found.update(dict.fromkeys(reasons or ["no plugin offers it"]))
    for what, found in causes.items():
        yield f"{what} falls back to the slow reference backend: {'; '.join(found)}"


def idle_options(choices: Collection[Choice], options: Options) -> Iterator[str]:
    used = {(c.winner.plugin, name) for c in choices for name in c.winner.backend.options}
    for plugin, values in options.items():
        for name in values:
            if (plugin, name) not in used:
                yield f"the option {plugin}.{name} has no effect: no chosen backend takes it"


def idle_offload(
    wish: Wish, forced: str | None, experts: Decision | None, chosen: Collection[Request]
) -> Iterator[str]:
    """What the user said about an offload that does not take place."""
    if experts and experts.is_offloaded:
        return
    cause = "the experts are resident" if experts else "there are no experts"
    said = {
        'moe_backend="offload"': wish.mode == "offload",
        "moe_pool": wish.pool is not None,
        f"forcing the placement {forced}": forced and all(r.op != "placement" for r in chosen),
    }
    yield from (f"{what} has no effect: {cause}" for what, is_said in said.items() if is_said)


def exact_activations(choices: Collection[Choice]) -> Iterator[str]:
    kept = {
        (choice.request.format, format_dtype(choice.request.dtype))
        for choice in choices
        if isinstance(choice.request, MatrixRequest)
        and choice.request.quantized_inputs
        and not choice.winner.backend.quantizes_inputs
    }
    for weights, dtype in sorted(kept):
        yield f"{weights} layers run weight-only: their activations stay {dtype}"
