"""Small tokenizers of the kinds that real models have."""

import json
import string

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from core.checkpoint.hub import open_repository
from core.text.tokenizer import Tokenizer

SPACE = "\u2581"


def byte_level(specials=()):
    """As Qwen's and Llama 3's. Some tokens span the border between two characters."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("<", "|"), ("|", ">"), ("i", "m"), ("Ġ", "ç"), ("«", "ç"), ("ð", "Ł")]
    vocabulary = {token: i for i, token in enumerate([*alphabet, *map("".join, merges)])}
    codec = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    codec.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = decoders.ByteLevel()
    codec.add_special_tokens(list(specials))
    return codec


def byte_fallback(specials=()):
    """As Llama 2's, Mistral's and Gemma's: what is no lowercase ASCII is spelled in bytes."""
    merges = [(SPACE, letter) for letter in string.ascii_lowercase]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), SPACE]
    pieces += [*string.ascii_lowercase, *string.punctuation, *map("".join, merges)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    codec = tokenizers.Tokenizer(model)
    codec.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    codec.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    codec.add_special_tokens(["<unk>", "<s>", "</s>", *specials])
    codec.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return codec


def write_files(folder, codec=None, model_type="llama", **settings):
    """All that a tokenizer reads. A config that is there stays."""
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if codec:
        codec.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def ours(folder):
    tokenizer = Tokenizer(open_repository(folder))
    tokenizer.wait()
    return tokenizer


def allowed_along(grammars, matchers, drafts, width):
    """For each matcher, the tokens that it allows now and after each draft that it may accept."""
    rows = 1 + max(map(len, drafts), default=0)
    out = np.full((len(matchers), rows, -(-width // 32)), -1, np.int32)
    counts = grammars.fill_draft_masks(matchers, drafts, out)
    bits = np.unpackbits(out.view(np.uint8), axis=2, bitorder="little")
    return [
        [np.flatnonzero(mask).tolist() for mask in masks[: count + 1]]
        for masks, count in zip(bits, counts, strict=True)
    ]


def allowed_tokens(grammars, matchers, width):
    return [now for (now,) in allowed_along(grammars, matchers, [()] * len(matchers), width)]


def theirs(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)
