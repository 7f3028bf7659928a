"""transformers models with and without archfit's backends."""

import copy

import torch

from core.integrations import transformers as hf
from support.models import random_tokens


def applied(oracle, *placement, **keywords):
    model = copy.deepcopy(oracle)
    hf.apply(model.to(*placement) if placement else model, **keywords)
    return model


def padded_batch(length=12, pads=(0, 5, 9)):
    """Padded on the left, as `generate` wants it."""
    ids = torch.tensor([random_tokens(length, seed) for seed in range(len(pads))])
    mask = torch.arange(length) >= torch.tensor(pads)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def generated(model, inputs, tokens=5, **keywords):
    """The sequences, and the logits of every step."""
    out = model.generate(
        **{name: tensor.to(model.device) for name, tensor in inputs.items()},
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **keywords,
    )
    return out.sequences.cpu(), torch.stack(out.logits).cpu()


@torch.no_grad()
def logits_in_steps(model, tokens, cuts):
    """Through transformers' cache, with a call from each cut to the next."""
    from transformers import DynamicCache

    cache, ids = DynamicCache(config=model.config), torch.tensor([tokens], device=model.device)
    pieces = ids.tensor_split(list(cuts), dim=1)
    return torch.cat([model(piece, past_key_values=cache).logits[0].float() for piece in pieces])


def plugins_of(model):
    return {backend.split(".")[0] for backend in hf.apply(model).replaced.values()}
