"""Times a Mamba-2 layer of Nemotron-3-Nano, from the raw projection to the gated norm.

    python -m benchmarks.kernels.mamba2 [--heads 128]

Each step is checked against the float32 reference, and then timed in a CUDA graph.
"""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

import core
from benchmarks.common.peers import OURS, Implementation, check_and_time, copies_for, select
from benchmarks.common.script import new_parser, run_on_gpu
from core.ops import Batch, RecurrenceRequest, RecurrenceWeights, RecurrentState, Span
from core.ops.recurrence import ReferenceRecurrence
from core.testing.tensors import Rng, widen

LAYER = RecurrenceRequest(
    dtype="bfloat16",
    mamba2=True,
    key_heads=8,
    value_heads=64,
    key_dim=128,
    value_dim=64,
    max_rows=8192,
)
STEPS = {
    "decode, batch 1": [1],
    "decode, batch 16": [1] * 16,
    "decode, batch 64": [1] * 64,
    "prefill, 1 x 512": [512],
    "prefill, 1 x 2048": [2048],
    "prefill, 8 x 1024": [1024] * 8,
    "32 decodes and 3 prompts": [1] * 32 + [1200, 500, 316],
}
"""Each sequence's number of tokens."""

_CACHED_TOKENS = 1000


def random_weights(request: RecurrenceRequest, rng: Rng) -> RecurrenceWeights:
    heads, dtype = request.value_heads, request.dtype
    return RecurrenceWeights(
        conv=rng.normal(request.channels, request.conv_width, dtype=dtype, scale=0.5),
        conv_bias=rng.normal(request.channels, dtype=dtype),
        a_log=torch.linspace(-5, 1, heads, device=rng.where),  # long memories to short ones
        dt_bias=rng.normal(heads, dtype=torch.float32),
        skip=rng.normal(heads, dtype=torch.float32),
        norm=rng.normal(request.norm_width, dtype=dtype),
    )


class Step:
    """Sequences of one token are decodes, and the others are new prompts."""

    def __init__(self, request: RecurrenceRequest, counts: Sequence[int], rng: Rng) -> None:
        heads, dtype = request.value_heads, request.dtype
        self._widths = [heads * request.value_dim, request.channels, heads]
        self._projection = rng.normal(sum(counts), sum(self._widths), dtype=dtype)
        self._ring = rng.normal(len(counts), request.conv_width, request.channels, dtype=dtype)
        shape = (len(counts), heads, request.value_dim, request.key_dim)
        self._memory = rng.normal(*shape, dtype=torch.float32, scale=0.2)
        spans = [
            Span(start=_CACHED_TOKENS if count == 1 else 0, count=count, slot=slot)
            for slot, count in enumerate(counts)
        ]
        self._batch = Batch.pack(spans, rng.where)
        self.copies = copies_for(max(self._memory, self._projection, key=lambda x: x.nbytes))

    def on_a_copy(
        self, layer: Callable[..., Tensor], copy: Callable[[Tensor], Tensor]
    ) -> Callable[[], list[Tensor]]:
        """The whole operation, from views of one projection as the engine passes them."""
        z, xbc, dt = copy(self._projection).split(self._widths, 1)
        state = RecurrentState(copy(self._ring), copy(self._memory))
        return lambda: [layer(xbc, z, None, dt, state, self._batch), state.memory]


def main(device: core.Device, heads: int) -> None:
    request, rng = attrs.evolve(LAYER, value_heads=heads), Rng(device.torch_device)
    weights, selection = random_weights(request, rng), select(request, device)
    ours = selection.build(request, weights)
    reference = ReferenceRecurrence(widen(request), widen(weights))
    print(f"{selection.choices[request].winner.name}, microseconds on {device}")
    for name, counts in STEPS.items():
        step = Step(request, counts, rng)
        calls = [step.on_a_copy(ours, torch.clone) for _ in step.copies]
        expected = step.on_a_copy(reference, widen)()
        result = check_and_time({OURS: Implementation(calls, list)}, expected, device)
        print(f"{name:26}{result.microseconds[OURS]:8.1f}", flush=True)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--heads", type=int, default=LAYER.value_heads, help="Super has 128")
    run_on_gpu(main, parser)
