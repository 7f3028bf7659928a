"""Tiny quantized checkpoints, spelled as their writers do, with random codes and scales."""

import torch
from safetensors.torch import load_file, save_file

from support.models import edit_json, write_checkpoint

GROUP = 32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed_tensors(layout, weights, inputs=None, **changes):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "format": layout}
    return settings | {"config_groups": {"group_0": group}} | changes


def pack(values, order=range(8)):
    """Eight values of the last axis to a word, where nibble i holds the value order[i]."""
    eights = values.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int().contiguous()


def int4(outputs, inputs, group=GROUP, symmetric=False):
    codes = torch.randint(16, (outputs, inputs))
    zeros = torch.randint(16, (outputs, inputs // group)) * (not symmetric) + 8 * symmetric
    scales = ((0.5 + torch.rand(zeros.shape)) * inputs**-0.5 / 6).half()
    wide = (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)
    return wide, codes, zeros, scales


def awq(outputs, inputs):
    wide, codes, zeros, scales = int4(outputs, inputs)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    tensors = {"qweight": pack(codes.T, order), "qzeros": pack(zeros.T, order), "scales": scales.T}
    return wide, tensors


def packed(outputs, inputs, symmetric=False):
    wide, codes, zeros, scales = int4(outputs, inputs, inputs if symmetric else GROUP, symmetric)
    tensors = {"weight_packed": pack(codes), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(wide.shape)
    return wide, tensors if symmetric else tensors | {"weight_zero_point": pack(zeros.T).T}


def fp8(outputs, inputs, shape=()):
    values = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = (0.5 + torch.rand(shape)) * inputs**-0.5 / 100
    tensors = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.03)}
    return values.float() * scale, tensors


def nvfp4(outputs, inputs, inverted=False):
    codes = torch.randint(16, (outputs, inputs))
    blocks = (100 + 300 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    scale, input_scale = (0.5 + torch.rand(())) * inputs**-0.5 / 800, torch.tensor(0.005)
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    tensors = {"weight": pairs, "weight_scale_2": scale, "input_scale": input_scale}
    if inverted:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / scale[None]}
        tensors["input_global_scale"] = 1 / input_scale[None]
    wide = E2M1[codes] * blocks.float().repeat_interleave(16, 1) * scale
    return wide, tensors | {"weight_scale": blocks}


_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
WRITERS = {
    "autoawq int4": (awq, {"quant_method": "awq", "version": "GEMM", "group_size": GROUP}),
    "compressed-tensors int4": (
        packed,
        compressed_tensors(
            "pack-quantized", {"num_bits": 4, "group_size": GROUP, "symmetric": False}
        ),
    ),
    "compressed-tensors int4 by row": (
        lambda *shape: packed(*shape, symmetric=True),
        compressed_tensors("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    ),
    "compressed-tensors fp8": (
        lambda outputs, inputs: fp8(outputs, inputs, (outputs, 1)),
        compressed_tensors("float-quantized", _FP8, _FP8 | {"dynamic": True}),
    ),
    "compressed-tensors nvfp4": (
        lambda *shape: nvfp4(*shape, inverted=True),
        compressed_tensors("nvfp4-pack-quantized", _FP4, _FP4),
    ),
    "modelopt fp8": (fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}),
}


def quantize_checkpoint(family, folder, writer, skipped):
    """Gives a transformers model with the weights that the files stand for."""
    from transformers import AutoModelForCausalLM

    write_checkpoint(family, folder)
    write, settings = WRITERS[writer]
    file, dense, stored = folder / "model.safetensors", {}, {}
    for name, tensor in load_file(file).items():
        module, is_awq = name.removesuffix(".weight"), write is awq
        is_linear = module.endswith("_proj") or (module == "lm_head" and not is_awq)
        if is_linear and module.removeprefix("model.") not in skipped:
            dense[name], parts = write(*tensor.shape)
            stored |= {f"{module}.{key}": part.contiguous() for key, part in parts.items()}
        else:
            dense[name] = stored[name] = tensor.clone()
    file.unlink()
    save_file(dense, file, {"format": "pt"})
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    file.unlink()
    save_file(stored, file)
    key = "modules_to_not_convert" if write is awq else "ignore"
    edit_json(folder / "config.json", quantization_config=settings | {key: skipped})
    return oracle
