"""A tokenizer of a real one's class and size, since the time to load it grows with its merges."""

import itertools
import json
import string
from pathlib import Path

import tokenizers

_BYTES = tokenizers.pre_tokenizers.ByteLevel


def write(folder: Path, size: int) -> None:
    """Byte-level BPE, with a token for each run of letters and spaces until `size` is reached."""
    alphabet, letters = sorted(_BYTES.alphabet()), "\u0120" + string.ascii_lowercase
    runs = (run for n in itertools.count(2) for run in itertools.product(letters, repeat=n))
    words = list(map("".join, itertools.islice(runs, max(0, size - len(alphabet) - 1))))
    vocabulary = {token: index for index, token in enumerate(alphabet + words)}
    codec = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [(w[:-1], w[-1]) for w in words])
    )
    codec.pre_tokenizer = _BYTES(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.add_special_tokens(["<|endoftext|>"])
    codec.save(str(folder / "tokenizer.json"))
    added = {len(vocabulary): {"content": "<|endoftext|>", "special": True}}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
