"""Microseconds for a QPN MoE layer with each metadata layout and reader, in a CUDA graph.

python -m benchmarks.kernels.qpn

The shape is one of four tensor-parallel ranks of a layer with 512 experts. Every call goes to
other experts, so that its weights come from beyond the L2 cache.
"""

import functools

import torch

import core
from benchmarks.common.script import new_parser, run_on_gpu
from benchmarks.common.timing import (
    medians,
    time_calls,
)
from core.ops import Moe, MoeRequest
from core.testing.tensors import Rng
from core.tuning.timing import Burst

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


def build(device: core.Device, options: dict[str, str | int]) -> Moe:
    selection = core.select_backends(
        requests=[REQUEST],
        device=device,
        force={"moe": "awq_qpn.qpn"},
        options={"awq_qpn": options},
    )
    moe: Moe = selection.build(REQUEST, Rng(device.torch_device).experts(REQUEST))
    return moe


def sweep(moe: Moe, tokens: int) -> Burst:
    """Calls that go through the banks once."""
    rng, top_k = Rng(moe.banks[0].device), REQUEST.top_k
    x = rng.normal(tokens, REQUEST.hidden, dtype=REQUEST.dtype)
    shares = torch.full((tokens, top_k), 1 / top_k, device=x.device)
    order = rng.permutation(REQUEST.experts)[REQUEST.experts % (tokens * top_k) :]
    ids = torch.tensor(order, dtype=torch.int32, device=x.device).view(-1, tokens, top_k)
    return [functools.partial(moe.run, moe.banks, x, chosen, shares) for chosen in ids]


def main(device: core.Device) -> None:
    layers = {name: build(device, options) for name, options in VARIANTS.items()}
    note = ", which emulates mma.m8n8k4" * (device.arch not in ("sm_70", "sm_75"))
    print(f"{device}{note}: W13 and W2, the median of {ROUNDS} rounds")
    print(f"{'tokens':>6}", *(f"{name:>20}" for name in layers))
    for tokens in TOKENS:
        bursts = [sweep(moe, tokens) for moe in layers.values()]
        times = medians(time_calls(bursts, device, rounds=ROUNDS))
        print(f"{tokens:6}", *(f"{1e6 * seconds:17.2f} us" for seconds in times))


if __name__ == "__main__":
    run_on_gpu(main, new_parser(__doc__))
