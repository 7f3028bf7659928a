"""The least work that a model has to do. It follows from the requests, not from a schedule."""

import math
from collections.abc import Sequence

import attrs

from core.cli.bench.workload import Workload
from core.models.layers import Model, layers_of
from core.ops import (
    AttentionRequest,
    GemmRequest,
    MoeBlockRequest,
    MoeRequest,
    RecurrenceRequest,
    Request,
)


def step_bytes(model: Model, contexts: Sequence[float]) -> float:
    """What a decode step must move: weights and visible KV once, recurrent state in and out."""
    weights: float = sum(parameter.nbytes for parameter in model.parameters)
    if model.embedding not in model.head.parameters:
        weights -= model.embedding.nbytes * (1 - len(contexts) / model.vocabulary)
    state = _kv_bytes(model, contexts)
    for layer, count in model.kinds:
        match request := layer.request:
            case (MoeRequest() as routed) | MoeBlockRequest(experts=routed):
                # These are the experts that uniform routing is expected to miss.
                idle = (1 - routed.top_k / routed.experts) ** len(contexts)
                weights -= count * idle * routed.record_bytes
            case RecurrenceRequest():
                # A step writes one entry of the conv state and reads the others, so it moves once.
                conv = request.conv_width * request.channels * request.dtype.itemsize
                slot = attrs.evolve(request, draft_rows=0).slot_bytes  # Drafts lengthen its ring.
                state += count * len(contexts) * (2 * slot - conv)
    return weights + state


def decode_bytes(model: Model, work: Workload, concurrency: int) -> float:
    """Count decode's bytes, if every step is full. A request's first token comes from prefill."""
    contexts = range(work.input_tokens + 1, work.input_tokens + work.output_tokens)
    # A window may fill on the way, so the mean context would overstate what is read.
    without_kv = len(contexts) * step_bytes(model, [0] * concurrency)
    return work.requests * (without_kv / concurrency + _kv_bytes(model, contexts))


def prefill_flops(model: Model, work: Workload) -> int:
    """Count the prompts' FLOPs. Only their last tokens go on after the last mixer."""
    total = products(model.head.request, 1)
    for place, block in enumerate(model.blocks):
        tokens = work.input_tokens if place < model.blocks_on_all_rows else 1
        total += sum(products(layer.request, tokens) for layer in layers_of(block))
    return 2 * work.requests * total


def _kv_bytes(model: Model, contexts: Sequence[float]) -> float:
    """The keys and values that a token attends to, summed over one token in each context."""
    total = 0.0
    for layer, count in model.kinds:
        if isinstance(request := layer.request, AttentionRequest):
            tokens = sum(min(context, request.window or context) for context in contexts)
            total += count * tokens * request.page_bytes / request.page_size
    return total


def products(request: Request, tokens: int) -> int:
    """The multiplications for one prompt. A recurrence's depend on its algorithm, and count 0."""
    match request:
        case GemmRequest():
            return tokens * request.in_features * request.out_features
        case MoeRequest():
            matrices = (outputs * inputs for _, outputs, inputs in request.bank_shapes.values())
            return tokens * request.top_k * sum(matrices)
        case MoeBlockRequest():
            banks = sum(products(bank, tokens) for bank in request.banks)
            return banks + tokens * math.prod(request.router_shape)
        case AttentionRequest():  # a score and a weighted value for each visible pair
            seen = min(tokens, request.window or tokens)
            pairs = seen * (seen + 1) // 2 + (tokens - seen) * seen
            return 2 * pairs * request.heads * request.head_dim
    return 0
