"""Microseconds for a QPN MoE layer with each metadata layout and reader, in a CUDA graph.

The shape is one of four tensor-parallel ranks of a layer with 512 experts. Every call goes to
other experts, so that its weights come from beyond the L2 cache.
"""

import functools
import statistics

import torch

import core
from core.device import resolve_device
from core.ops import Moe, MoeRequest
from core.testing.tensors import Draw
from core.tuning.timing import Burst, alone, stopwatches

REQUEST = MoeRequest(
    dtype=torch.float16, format="int4", group_size=32, zero_points=True,
    hidden=2560, intermediate=160, experts=512, top_k=10,
)  # fmt: skip
VARIANTS: dict[str, dict[str, str | int]] = {
    "4-byte": {"metadata_bytes": 4},
    "3-byte, scalar": {"metadata_bytes": 3, "w13_reader": "scalar"},
    "3-byte, cooperative": {"metadata_bytes": 3, "w13_reader": "cooperative"},
}
TOKENS = (1, 8)
ROUNDS = 51


def build(options: dict[str, str | int]) -> Moe:
    selection = core.select_backends(
        requests=[REQUEST], force={"moe": "awq_qpn.qpn"}, options={"awq_qpn": options}
    )
    moe: Moe = selection.build(REQUEST, Draw(selection.device.torch_device).experts(REQUEST))
    return moe


def sweep(moe: Moe, tokens: int) -> Burst:
    """Calls that go through the banks once."""
    draw, top_k = Draw(moe.banks[0].device), REQUEST.top_k
    x = draw.normal(tokens, REQUEST.hidden, dtype=REQUEST.dtype)
    shares = torch.full((tokens, top_k), 1 / top_k, device=x.device)
    order = draw.permutation(REQUEST.experts)[REQUEST.experts % (tokens * top_k) :]
    ids = torch.tensor(order, dtype=torch.int32, device=x.device).view(-1, tokens, top_k)
    calls = [functools.partial(moe.run, moe.banks, x, chosen, shares) for chosen in ids]
    calls[0]()  # loads the kernels, which a capture cannot
    return calls


def main() -> None:
    layers = {name: build(options) for name, options in VARIANTS.items()}
    device, _ = resolve_device(None)
    note = ", which emulates mma.m8n8k4" * (device.arch not in ("sm_70", "sm_75"))
    print(f"{device}{note}: W13 and W2, the median of {ROUNDS} rounds")
    print(f"{'tokens':>6}", *(f"{name:>20}" for name in layers))
    for tokens in TOKENS:
        with alone(device):
            bursts = [sweep(moe, tokens) for moe in layers.values()]
            watches = stopwatches(bursts, device, capturable=True)
            rounds = [[1e6 * watch() for watch in watches] for _ in range(ROUNDS)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        print(f"{tokens:6}", *(f"{median:17.2f} us" for median in medians))


if __name__ == "__main__":
    main()
