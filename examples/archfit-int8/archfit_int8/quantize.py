"""Writes an int8 copy of an unquantized checkpoint that is one safetensors file."""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def quantize(source: Path, target: Path) -> None:
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        scales = weight.abs().amax(1).clamp(min=1e-30) / 127
        tensors[name] = (weight / scales[:, None]).round().to(torch.int8)
        tensors[f"{name}_scale"] = scales
    config = json.loads((source / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "int8", "ignore": ["lm_head"]}
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    quantize(*map(Path, sys.argv[1:]))
