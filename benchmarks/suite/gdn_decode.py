"""Our whole Gated DeltaNet decode step against fla-core's recurrence alone."""

from collections.abc import Iterator

from benchmarks.suite.contest import peer
from benchmarks.suite.context import Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.gdn import Case

BATCHES, BAR = (32, 256), 0.95


def run(context: Context) -> Iterator[Figure]:
    rule = peer("fla.ops.gated_delta_rule", "fla-core").fused_recurrent_gated_delta_rule
    for batch in BATCHES:
        case = Case(context.device, batch, tokens=1)
        peers = {
            "fla, state [K, V]": case.fla(rule, state_v_first=False),
            "fla, state [V, K]": case.fla(rule, state_v_first=True),
        }
        yield case.figure(f"GDN decode over fla-core, batch {batch}", peers, BAR)
