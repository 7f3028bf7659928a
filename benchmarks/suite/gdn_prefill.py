"""Our whole Gated DeltaNet prefill against fla-core's recurrence alone."""

from collections.abc import Iterator

import torch

from benchmarks.suite.contest import peer
from benchmarks.suite.context import Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.gdn import Case

BARS = {(1, 8192): 1.5, (8, 1024): 2.5}
"""By the prompts and their length."""


def run(context: Context) -> Iterator[Figure]:
    rule = peer("fla.ops.gated_delta_rule", "fla-core").chunk_gated_delta_rule
    for (prompts, tokens), bar in BARS.items():
        case, offsets = Case(context.device, prompts, tokens), torch.arange(prompts + 1) * tokens
        packing = {"cu_seqlens": offsets.to(context.where), "cu_seqlens_cpu": offsets}
        fla = case.fla(rule, state_v_first=False, **(packing if prompts > 1 else {}))
        yield case.figure(f"GDN prefill over fla-core, {prompts} x {tokens}", {"fla": fla}, bar)
