"""After any change to a header or an index, we refuse, or read what safetensors itself reads."""

import copy
import json
import os
import random
from collections import Counter

import pytest
import safetensors
import torch
from safetensors.torch import save

import core
from core.checkpoint.header import read_header
from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.ops.load import ReferenceLoad
from support.files import INDEX, SINGLE, join, put_shards, put_tensors, split
from support.models import write_config

EXAMPLES = int(os.environ.get("MUTATIONS", 600))  # set it for a longer search
CONFIG = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
SHARDS = ("a.safetensors", "b.safetensors")
VALUES = [
    *(None, True, False, 0, 1, -1, 8, 8.0, 64, 2**32, 2**63, 2**64, 10**400, float("nan")),
    *("", "F16", "BF16", "I32", "F4", "f32", "\0", "\u00e9", ".", "..", "../a", "config.json"),
    *(*SHARDS, "spare.safetensors", [], [0], [0, 0], [8, 8], [64], [[8]], {}, {"a": "b"}),
]


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate_structure(rng, document):
    document = copy.deepcopy(document)
    everywhere = list(places(document))
    container, key = rng.choice(everywhere)
    value = container[key]
    alike = [(c, k) for c, k in everywhere if type(c[k]) is type(value) and k == key]
    other, other_key = rng.choice(alike if len(alike) > 1 else everywhere)
    match rng.randrange(6):
        case 0:
            del container[key]
        case 1 | 2:  # swapping like with like often leaves a valid file, with another meaning
            container[key], other[other_key] = copy.deepcopy((other[other_key], value))
        case 3 if type(value) is int:
            container[key] += rng.choice([-4, -1, 1, 4, value])
        case 4 if isinstance(container, dict):
            moved = container.pop(key) if rng.random() < 0.5 else value
            container[rng.choice(["model.", "mtp.", "x"]) + key] = moved
        case _:
            container[key] = rng.choice(VALUES)
    return json.dumps(document).encode()


def mutate_bytes(rng, text):
    at = rng.randrange(len(text))
    new = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(b'0189 -.e,:"\\/[]{}')])])
    if rng.random() < 0.2:
        new = text[rng.randrange(len(text)) :][: rng.randrange(80)]
    return text[:at] + new + text[at + rng.choice([0, 1, 1, len(new), 30]) :]


def mutate_json(rng, document):
    if rng.random() < 0.6:
        return mutate_structure(rng, document)
    text = mutate_bytes(rng, json.dumps(document).encode())
    return text.replace(b"-0", b"0")  # a 0 to Python, and a float to the library


def mutate_file(rng, content):
    header, data = split(content)
    match rng.randrange(10):
        case 0:
            return content[: rng.randrange(len(content))]
        case 1:
            return mutate_bytes(rng, content[:8]) + content[8:]
        case 2:
            return mutate_bytes(rng, content)
    return join(mutate_json(rng, header), data)


def attempt(call, *arguments, refusal=core.ArchfitError):
    try:
        return call(*arguments)
    except refusal:
        return None


def test_a_header_is_refused_or_read_as_the_library_does(tmp_path):
    tensors = {"a": torch.randn(2, 3), "b": torch.randn(3, 2), "c": torch.randn(()).half()}
    tensors |= {"d": torch.randn(0, 4), "e": torch.arange(5, dtype=torch.uint8)}
    original, file, outcomes = save(tensors, {"format": "pt"}), tmp_path / SINGLE, Counter()
    for seed in range(5 * EXAMPLES):
        file.write_bytes(content := mutate_file(random.Random(seed), original))
        entries = attempt(read_header, file)
        theirs = attempt(safetensors.deserialize, content, refusal=safetensors.SafetensorError)
        outcomes[entries is None] += 1
        if entries is None and theirs is not None:  # it lets a key's last value win
            with pytest.raises(core.ArchfitError, match="more than once"):
                read_header(file)
        elif entries is not None:
            assert theirs is not None, (seed, content)
            theirs = dict(theirs)
            assert {entry.key for entry in entries} == theirs.keys(), seed
            for _, key, offset, dtype, shape in entries:
                data = content[offset:][: len(theirs[key]["data"])]
                assert {"dtype": dtype, "shape": list(shape), "data": data} == theirs[key], seed
    assert min(outcomes[True], outcomes[False]) > EXAMPLES / 5


def read_parameters(model):
    tensors = CheckpointTensors(model.repository)
    tensors.check(model.parameters)
    return list(map(Reader(tensors, ReferenceLoad(), torch.device("cpu")), model.parameters))


def read_by_library(folder, model):
    stored = []
    for name in {
        folder / n for n in json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    }:
        stored += safetensors.torch.load(name.read_bytes()).items()
    named = {key.replace("model.", ""): tensor for key, tensor in stored}
    assert len(named) == len(stored)
    found = [
        torch.cat([named.pop(part.name) for part in parameter.parts(named.__contains__)])
        for parameter in model.parameters
    ]
    assert all(name.startswith("mtp.") for name in named)
    return found


@pytest.mark.parametrize("name", [SHARDS[0], INDEX])
def test_a_model_is_refused_or_gets_the_librarys_tensors(tmp_path, name):
    model = core.select_backends(write_config(tmp_path, CONFIG), device="cpu").model
    parts = [part for parameter in model.parameters for part in parameter.parts(lambda _: True)]
    tensors = {f"model.{part.name}": torch.randn(part.shape) for part in parts}
    put_shards(tmp_path, tensors | {"mtp.fc.weight": torch.randn(8, 8)}, SHARDS)
    put_tensors(tmp_path, {"model.norm.weight": torch.randn(8)}, "spare.safetensors")
    original, outcomes = (tmp_path / name).read_bytes(), Counter()
    for seed in range(EXAMPLES):
        rng = random.Random(seed)
        (tmp_path / name).write_bytes(
            mutate_json(rng, json.loads(original)) if name == INDEX else mutate_file(rng, original)
        )
        ours = attempt(read_parameters, model)
        outcomes[ours is None] += 1
        if ours is not None:
            for found, right in zip(ours, read_by_library(tmp_path, model), strict=True):
                assert torch.equal(found.view(torch.int32), right.view(torch.int32)), seed
    assert min(outcomes[True], outcomes[False]) > EXAMPLES / 20
