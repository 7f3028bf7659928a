"""The least work that a model has to do. It follows from the requests, not from a schedule."""

from collections.abc import Sequence

from core.cli.bench.workload import Workload
from core.models.layers import Model, MoeBlock, RecurrenceBlock
from core.ops import AttentionRequest, GemmRequest, MoeRequest, Request


def step_bytes(model: Model, contexts: Sequence[float]) -> float:
    """What a decode step must move: weights and KV once, recurrent state in and out."""
    weights: float = sum(parameter.nbytes for parameter in model.parameters)
    if model.embedding not in model.head.parameters:
        weights -= model.embedding.nbytes * (1 - len(contexts) / model.vocabulary)
    for block in model.blocks:
        if isinstance(block, MoeBlock):  # the experts that uniform routing is expected to miss
            request = block.experts.request
            idle = (1 - request.top_k / request.experts) ** len(contexts)
            weights -= idle * sum(bank.nbytes for bank in block.experts.parameters)
    kv = sum(contexts) * model.page_bytes / model.page_size
    # A step writes one entry of the conv state and reads the others, so that state moves only once.
    recurrences = (b.mix.request for b in model.blocks if isinstance(b, RecurrenceBlock))
    conv_states = sum(r.conv_width * r.channels * r.dtype.itemsize for r in recurrences)
    return weights + kv + len(contexts) * (2 * model.slot_bytes - conv_states)


def decode_bytes(model: Model, work: Workload, concurrency: int) -> float:
    """Count decode's bytes, if every step is full. A request's first token comes from prefill."""
    steps = work.requests * (work.output_tokens - 1) / concurrency
    mean_context = work.input_tokens + work.output_tokens / 2
    return steps * step_bytes(model, [mean_context] * concurrency)


def prefill_flops(model: Model, work: Workload) -> int:
    """Count the FLOPs of every prompt through the blocks, and its last token through the head."""
    *layers, head = (layer.request for layer in model.layers)
    blocks = sum(_products(request, work.input_tokens) for request in layers)
    return 2 * work.requests * (blocks + _products(head, 1))


def _products(request: Request, tokens: int) -> int:
    """The multiplications for one prompt. A recurrence's depend on its algorithm, and count 0."""
    match request:
        case GemmRequest():
            return tokens * request.in_features * request.out_features
        case MoeRequest():
            return tokens * request.top_k * 3 * request.hidden * request.intermediate
        case AttentionRequest():  # a score and a weighted value for each causal pair
            return tokens * (tokens + 1) * request.heads * request.head_dim
    return 0
