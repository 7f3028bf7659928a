"""Graphed decode against transformers in float32, beside transformers' own error in bfloat16."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

import core
from benchmarks.common.checks import relative_error
from benchmarks.common.context import Context
from benchmarks.common.figure import Figure
from benchmarks.common.settings import shape
from core.checkpoint.parameters import Parameter, Read
from core.engine.engine import Engine
from core.engine.scheduler import Scheduler
from core.engine.sequence import Sequence

CASES = ((1, 1024, 256), (32, 64, 64))
"""Sequences, the tokens of each that are prefilled, and those that are then decoded."""

QUICK_CASES = ((1, 70, 6), (3, 8, 6))

_SATURATED = 0.1
"""Beyond this error of transformers' own, a worse one might no longer show."""


def run(context: Context) -> Iterator[Figure]:
    context.release()
    config = context.config()
    selection = core.select_backends(
        config, device=str(context.where), dtype="bfloat16", cuda_graphs=context.device.is_gpu
    )
    yield from compare(config, selection, context.size(CASES, quick=QUICK_CASES))


def compare(
    config: Path, selection: core.Selection, cases: tuple[tuple[int, int, int], ...]
) -> Iterator[Figure]:
    model, where = selection.model, selection.device.torch_device
    assert model is not None
    generator = torch.Generator(where).manual_seed(0)
    oracle = _random_model(config, generator)
    random_ids = functools.partial(
        torch.randint, model.vocabulary, generator=generator, device=where
    )
    texts = [(random_ids((count, old + new)), new) for count, old, new in cases]
    with contextlib.closing(Engine(selection, model, _weights_of(oracle))) as engine:
        ours = [_decoded_logits(engine, *text) for text in texts]
    theirs = [_oracle_logits(oracle, *text) for text in texts]
    oracle.float().set_attn_implementation("eager")  # the fused kernels would use TF32

    for (count, old, new), text, our, their in zip(cases, texts, ours, theirs, strict=True):
        exact = _oracle_logits(oracle, *text)
        our_error, their_error = relative_error(our, exact), relative_error(their, exact)
        if not 0 < their_error < _SATURATED:
            problem = f"transformers' own error of {their_error} is no yardstick for {our_error}"
            raise core.ArchfitError(problem)
        yield Figure(
            name=f"error over transformers' in bfloat16, batch {count}",
            configuration={"config": shape(config), "batch": count, "tokens": [old, new]},
            value=our_error / their_error,
            unit="x",
            higher_is_better=False,
            details={"relative_l2_error": {"archfit": our_error, "transformers": their_error}},
        )


def _random_model(config: Path, generator: torch.Generator) -> Any:
    """In bfloat16, so that every side can hold the very same values.

    The embedding and each block add about equally to the residual stream, so that all of them count
    and the first blocks do not blow up rounding errors. No gain is neutral, and the recurrent heads
    remember from a few tokens to hundreds.
    """
    with generator.device:
        settings = AutoConfig.from_pretrained(config)
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    for name, weight in model.requires_grad_(False).named_parameters():
        if "embed" in name:
            weight.normal_(generator=generator)
        elif weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
        elif name.endswith("A_log"):
            weight.uniform_(-6, -1, generator=generator)
        else:
            weight += torch.empty_like(weight).normal_(std=0.1, generator=generator)
    return model


def _weights_of(oracle: Any) -> Read:
    stored = {name.removeprefix("model."): value for name, value in oracle.state_dict().items()}

    def read(parameter: Parameter) -> Tensor:
        parts = [stored[part.name].flatten() for part in parameter.parts(stored.__contains__)]
        return torch.cat(parts).view(parameter.field.shape).to(parameter.field.dtype)

    return read


def _decoded_logits(engine: Engine, tokens: Tensor, decoded: int) -> Tensor:
    """[sequences, decoded, vocabulary], from steps that each take the next token of every text."""
    prompts = tokens[:, :-decoded]
    sequences = [Sequence(prompt, limit=tokens.shape[1] + 1) for prompt in prompts.tolist()]
    scheduler = Scheduler(engine.scheduler.cache, prompts.numel())
    for sequence in sequences:
        scheduler.add(sequence)

    def step() -> Tensor:
        planned = scheduler.next_step()
        if planned is None or planned.sampled != sequences:
            raise core.ArchfitError(f"the engine has no room for {len(sequences)} such sequences")
        with engine.running() as runner:
            return runner.forward(planned).logits.clone()

    step()  # the prefill
    logits = []
    for column in tokens[:, -decoded:].T.tolist():
        for sequence, token in zip(sequences, column, strict=True):
            sequence.tokens.append(token)
        logits.append(step())
    scheduler.clear()
    return torch.stack(logits, dim=1)


def _oracle_logits(oracle: Any, tokens: Tensor, decoded: int) -> Tensor:
    """In plain torch, whatever kernels are installed, and without TF32, which cuDNN would use."""
    if torch.get_float32_matmul_precision() != "highest":
        raise core.ArchfitError("TF32 is switched on, so float32 would be no reference")
    names = ("torch_chunk_gated_delta_rule", "causal_conv1d_fn")
    plain: Any = {name: inspect.unwrap(getattr(modeling_qwen3_5, name)) for name in names}
    with mock.patch.multiple(modeling_qwen3_5, **plain), torch.backends.cudnn.flags(enabled=False):
        logits: Tensor = oracle(tokens, logits_to_keep=decoded, use_cache=False).logits
    return logits
