"""Write a config's checkpoint at its true shape, with random values, as its writer would store it.

python -m benchmarks.common.random_checkpoint CONFIG OUT_FOLDER [--layers N]
"""

import json
import math
import os
import shutil
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.common.random_llm import describe
from benchmarks.common.script import new_parser, run_script
from core.checkpoint.header import DTYPES
from core.checkpoint.parameters import Parameter, Stored

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_POOL = 2**24 + 43  # Tensors repeat this many random values, each from another start.


def write(config: Path, folder: Path, layers: int | None = None) -> Path:
    """One file, ordered by dtype and then name as safetensors' own are. Only scalars are wide."""
    folder.mkdir(parents=True, exist_ok=True)
    for source in config.glob("*.json"):
        shutil.copyfile(source, folder / source.name)
    if layers:
        _keep_layers(folder / "config.json", layers)
    model = describe(folder)
    parts = {
        part.name if part.name.startswith("lm_head") else f"model.{part.name}": part
        for parameter in model.parameters
        for part in _parts(parameter)
    }
    dtypes = {
        name: part.dtype or (model.dtype if part.shape else torch.float32)
        for name, part in parts.items()
    }
    names = sorted(parts, key=lambda name: (-dtypes[name].itemsize, str(dtypes[name]), name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape, start = dtypes[name], parts[name].shape, end
        end += math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    pools = {dtype: _pool(dtype).view(torch.uint8).numpy().data for dtype in set(dtypes.values())}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for index, name in enumerate(names):
            pool, itemsize = pools[dtypes[name]], dtypes[name].itemsize
            start, left = index * 7919 % _POOL * itemsize, math.prod(parts[name].shape) * itemsize
            while left:
                left, start = left - file.write(pool[start : start + left]), 0
        file.flush()
        os.fsync(file.fileno())  # dirty pages cannot be evicted
    return folder


def _parts(parameter: Parameter) -> list[Stored]:
    return parameter.parts(lambda name: True)  # which gives a tensor for each expert


def _pool(dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if not dtype.is_floating_point:
        shape = (_POOL * dtype.itemsize,)
        return torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    return (0.002 + 0.02 * torch.rand(_POOL, generator=generator)).to(dtype)


def _keep_layers(path: Path, layers: int) -> None:
    config = json.loads(path.read_bytes())
    text = config.get("text_config", config)
    text["num_hidden_layers"] = layers
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:layers]
    path.write_text(json.dumps(config))


def main(config: Path, folder: Path, layers: int | None) -> None:
    print(f"wrote {write(config, folder, layers)}")


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="keep only so many decoder layers")
    run_script(main, parser)
