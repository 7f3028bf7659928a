"""The source of a plugin whose every backend has one fault."""

import os
import time

import attrs
import torch

import core
from core.ops.attention import ReferenceAttention
from core.ops.layer_ops import ReferenceLayerOps
from core.ops.load import ReferenceLoad
from core.ops.moe import reference_moe
from core.ops.recurrence import ReferenceRecurrence

ARCHFIT_API = 1

BUILDS = {op: {} for op in ("gemm", "attention", "recurrence", "moe", "layer_ops", "load")}


def wrong(op, **declared):
    def register(build):
        BUILDS[op][build.__name__] = (build, declared)
        return build

    return register


def gemm(**declared):
    """For a function of the input, the right result and a namespace that lasts."""

    def register(spoil):
        def build(request, weights, device):
            weight, memory = weights.weight.values, {}
            return lambda x, residual=None: spoil(x, x @ weight.T, memory)

        build.__name__ = spoil.__name__
        return wrong("gemm", **declared)(build)

    return register


@gemm()
def zeros_at_one_size(x, y, memory):
    return y * (len(x) != 177)


@gemm()
def dies_at_batch_2(x, y, memory):
    if len(x) == 2:
        raise ValueError("no tile for this batch")
    return y


@gemm()
def last_row(x, y, memory):
    y[-1] *= 1.1 if len(x) > 200 else 1
    return y


@gemm(dtypes=["bfloat16"])
def drops_the_tail(x, y, memory):
    y[:, y.shape[1] // 64 * 64 :] = 0
    return y


@gemm()
def contiguous_path(x, y, memory):
    return y * (len(x) == 1 or not x.is_contiguous())


@gemm()
def unrepeatable(x, y, memory):
    memory["calls"] = memory.get("calls", 0) + 1
    return y.nextafter(2 * y) if memory["calls"] % 2 else y


@gemm()
def one_buffer(x, y, memory):
    return memory.setdefault("out", y.new_empty(10**6))[: y.numel()].view_as(y).copy_(y)


@gemm()
def scribbles(x, y, memory):
    x.zero_()
    return y


@gemm()
def other_dtype(x, y, memory):
    return y.double()


@gemm()
def syncs(x, y, memory):
    return y if x.abs().max().item() < 1e4 else y.zero_()


@gemm()
def syncs_at_batch_2(x, y, memory):
    return syncs_at(2, x, y)


@gemm()
def syncs_at_the_largest(x, y, memory):
    return syncs_at(256, x, y)


def syncs_at(rows, x, y):
    if len(x) == rows:
        x.sum().item()
    return y


@gemm()
def regrows(x, y, memory):
    if memory.get("workspace", y[:0]).numel() < y.numel():
        memory["workspace"] = torch.empty_like(y).flatten()
    return memory["workspace"][: y.numel()].view_as(y).copy_(y).clone()


@gemm()
def skips_the_graph(x, y, memory):
    """It keeps what it computed before the capture."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return memory["last"].clone()
    memory["last"] = y.clone()
    return y


@gemm()
def stalls_the_gpu(x, y, memory):
    torch.cuda._sleep(20 * 10**9)  # cycles, so that it ends by itself
    return y


@gemm()
def exits(x, y, memory):
    os._exit(0)


@gemm()
def segfaults(x, y, memory):
    import ctypes

    print("no code for this card", flush=True)
    ctypes.string_at(0)


@gemm()
def sleeps(x, y, memory):
    time.sleep(3600)


@wrong("gemm")
def ignores_strides(request, weights, device):
    weight = weights.weight.values
    return lambda x, residual=None: x.as_strided(x.shape, (x.shape[1], 1)) @ weight.T


@wrong("gemm")
def repacks_in_place(request, weights, device):
    halved = weights.weight.values.mul_(0.5)
    return lambda x, residual=None: 2 * x @ halved.T


@wrong("gemm", fused=True)
def fuses_nothing(request, weights, device):
    return lambda x, residual=None: x @ weights.weight.values.T


@wrong("gemm", formats=["int4"])
def swaps_nibbles(request, weights, device):
    codes = weights.weight.codes
    weight = attrs.evolve(weights.weight, codes=codes >> 4 | codes << 4).dequantize()
    return lambda x, residual=None: x @ weight.T.to(x.dtype)


@wrong("gemm", formats=["nvfp4"])
def rounds_unannounced(request, weights, device):
    weight = weights.weight
    return lambda x, residual=None: (weight.round_inputs(x) @ weight.dequantize().T).to(x.dtype)


@wrong("gemm", targets=["sm_120f"], dtypes=["float16"], requires=["triton"])
def huge_tiles(request, weights, device):
    global tl
    import triton
    import triton.language as tl

    @triton.jit
    def square(out, x, steps):
        rows, inner = tl.arange(0, 128), tl.arange(0, 128)
        total = tl.zeros((128, 128), tl.float32)
        for step in range(steps):
            tile = x + step * 32768 + rows[:, None] * 128 + inner[None, :]
            total = tl.dot(tl.load(tile), tl.load(tile + 16384), total)
        tl.store(out + rows[:, None] * 128 + inner[None, :], total)

    return lambda x, residual=None: square[(1,)](x, x, 4, num_stages=4, num_warps=8)


@wrong("gemm", targets=["sm_89"], excluded=["sm_100"], dtypes=["float16"], requires=["triton"])
def hopper_instruction(request, weights, device):
    global tl
    import triton
    import triton.language as tl

    @triton.jit
    def waits(x):
        tl.extra.cuda.gdc_wait()
        tl.store(x, 0)

    return lambda x, residual=None: waits[(1,)](x)


def stateful(op, reference):
    """For a function of the right operation and a call's arguments."""

    def register(spoil):
        def build(request, weights, device):
            right = reference(request, weights)
            return lambda *arguments: spoil(right, *arguments)

        build.__name__ = spoil.__name__
        return wrong(op)(build)

    return register


attention = stateful("attention", lambda request, weights: ReferenceAttention(request))
recurrence = stateful("recurrence", ReferenceRecurrence)


@attention
def writes_no_cache(right, q, k, v, gate, cache, batch):
    return right(q, k, v, gate, type(cache)(cache.keys.clone(), cache.values.clone()), batch)


@attention
def reads_unwritten_places(right, q, k, v, gate, cache, batch):
    return right(q, k, v, gate, cache, batch) + 0 * cache.values[batch.pages[0, 0]].sum()


@attention
def fills_padding(right, q, k, v, gate, cache, batch):
    return right(q, k, v, gate, cache, batch) + (batch.positions < 0)[:, None, None]


@attention
def fails_at_16_sequences(right, q, k, v, gate, cache, batch):
    return right(q, k, v, gate, cache, batch) * (batch.decodes != 16)


@wrong("attention", targets=["sm_80"], dtypes=["bfloat16"], capturable=True)
def bakes_the_length_in(request, weights, device):
    """It goes by the host's lengths in steps of 512, which a replay does not renew."""
    from archfit_paged_attention.attention import PagedAttention

    right = PagedAttention(request, weights, device)

    def attend(q, k, v, gate, cache, batch):
        bound = max(span.start + span.count for span in batch.spans) // 512 * 512 + 512
        return right(q, k, v, gate, cache, batch) * (batch.positions < bound)[:, None, None]

    return attend


@recurrence
def keeps_the_last_owners_state(right, qkv, z, b, a, state, batch):
    return (0 * state.memory[batch.slots[0]].sum()).to(z.dtype) + right(qkv, z, b, a, state, batch)


@recurrence
def pads_into_the_last_slot(right, qkv, z, b, a, state, batch):
    state.memory[batch.slots[batch.slots < 0]] = 0
    return right(qkv, z, b, a, state, batch)


@recurrence
def drops_the_ring(right, qkv, z, b, a, state, batch):
    return right(qkv, z, b, a, attrs.evolve(state, conv=state.conv.clone()), batch)


@wrong("moe")
def clamps_stray_ids(request, weights, device):
    moe = reference_moe(request, weights)
    last = request.experts - 1
    return attrs.evolve(moe, run=lambda b, x, ids, w: moe.run(b, x, ids.clamp(0, last), w))


@wrong("moe")
def keeps_its_own_banks(request, weights, device):
    moe = reference_moe(request, weights)
    return attrs.evolve(moe, run=lambda banks, *arguments: moe.run(moe.banks, *arguments))


@wrong("moe")
def has_a_capacity(request, weights, device):
    moe = reference_moe(request, weights)

    def run(banks, x, ids, shares):
        load = (ids[..., None] == torch.arange(request.experts, device=x.device)).sum(1).cumsum(0)
        room = 32 + 2 * ids.numel() // request.experts
        return moe.run(banks, x, ids, shares * (load.gather(1, ids.long()) <= room))

    return attrs.evolve(moe, run=run)


@wrong("moe", formats=["nvfp4"], quantizes_inputs=True)
def has_the_wrong_global_scale(request, weights, device):
    moe = reference_moe(request, weights, round_inputs=True)
    return attrs.evolve(moe, run=lambda *arguments: 1.05 * moe.run(*arguments))


@wrong("layer_ops")
def forgets_the_offset(request, weights, device):
    class Ops(ReferenceLayerOps):
        def norm(self, x, weight, norm):
            return super().norm(x, weight, attrs.evolve(norm, offset=0.0))

    return Ops()


@wrong("load")
def stops_short(request, weights, device):
    return _loading(lambda transfer: attrs.evolve(transfer, into=transfer.into[: 2**23]))


@wrong("load")
def ignores_the_pitch(request, weights, device):
    return _loading(lambda transfer: attrs.evolve(transfer, pitch=None))


def _loading(change):
    class Load(ReferenceLoad):
        def start(self, transfers):
            return super().start(list(map(change, transfers)))

    return Load()


def hook(op):
    common = {"priority": -5, "targets": ["cpu", "sm_70"], "capturable": op == "gemm"}
    return core.hookimpl(
        lambda: [
            core.Backend(name=name, build=build, **common | {"dtypes": ["float32"]} | declared)
            for name, (build, declared) in BUILDS[op].items()
        ]
    )


globals().update({f"{op}_backends": hook(op) for op in BUILDS})
