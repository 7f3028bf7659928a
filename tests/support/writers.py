"""Tiny quantized checkpoints, spelled as their writers do, with random codes and scales."""

import json
import re
import zlib
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from support.models import edit_json, write_checkpoint

GROUP = 32
BLOCK = (48, 32)
"""The tiny models' matrices end inside such blocks, and so do their ranks' outputs."""

FP8_INPUT_SCALE = 0.03
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed_tensors(layout, weights, inputs=None, **changes):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "format": layout}
    return settings | {"config_groups": {"group_0": group}} | changes


def pack(values, order=range(8)):
    """Eight values of the last axis to a word, where nibble i holds the value order[i]."""
    eights = F.pad(values, (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int().contiguous()


def group_index(inputs, group, order=None):
    """The groups are consecutive, or scattered in the activation order of that seed."""
    if order is None:
        return torch.arange(inputs, dtype=torch.int32) // (group or inputs)
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(order)).int() // group


def order_of(module):
    """A seed for each projection, but the same for an expert's gate and up."""
    return zlib.crc32(re.sub(r"(experts\.\d+\.)(up_proj|w3|gate_proj|w1)", r"\1", module).encode())


def int4(outputs, inputs, group=GROUP, symmetric=False, dtype=torch.float16, order=None):
    """A group of None is a whole row."""
    group = group or inputs
    codes = torch.randint(16, (outputs, inputs))
    zeros = torch.randint(16, (outputs, inputs // group)) * (not symmetric) + 8 * symmetric
    scales = ((0.5 + torch.rand(zeros.shape)) * inputs**-0.5 / 6).to(dtype)
    g_idx = group_index(inputs, group, order)
    return (codes - zeros[:, g_idx]) * scales.float()[:, g_idx], codes, zeros, scales


def awq(outputs, inputs, **scheme):
    wide, codes, zeros, scales = int4(outputs, inputs, **scheme)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    tensors = {"qweight": pack(codes.T, order), "qzeros": pack(zeros.T, order), "scales": scales.T}
    return wide, tensors


def packed(outputs, inputs, symmetric=False, **scheme):
    scheme.setdefault("group", None if symmetric else GROUP)
    wide, codes, zeros, scales = int4(outputs, inputs, symmetric=symmetric, **scheme)
    tensors = {"weight_packed": pack(codes), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(wide.shape)
    if (order := scheme.get("order")) is not None:
        tensors["weight_g_idx"] = group_index(inputs, scheme["group"], order)
    return wide, tensors if symmetric else tensors | {"weight_zero_point": pack(zeros.T).T}


def gptq(outputs, inputs, version=1, group=GROUP, order=None, **scheme):
    wide, codes, zeros, scales = int4(outputs, inputs, group, order=order, **scheme)
    words = pack(zeros.T) - 0x11111111 * (version == 1)
    tensors = {"qweight": pack(codes).T, "qzeros": words, "scales": scales.T}
    return wide, tensors | {"g_idx": group_index(inputs, group, order)}


def auto_round(outputs, inputs, **scheme):
    """GPTQ's packing without the index, and with every other output's scales negative."""
    wide, tensors = gptq(outputs, inputs, **scheme)
    del tensors["g_idx"]
    signs = torch.tensor([1, -1]).repeat(outputs // 2)
    return wide * signs[:, None], tensors | {"scales": tensors["scales"] * signs}


def renamed(write, **names):
    """The writer with other names for some tensors. None drops one."""

    def rewrite(*shape):
        wide, tensors = write(*shape)
        return wide, {new: t for key, t in tensors.items() if (new := names.get(key, key))}

    return rewrite


def block_fp8(outputs, inputs, block=BLOCK, name="weight_scale_inv", dtype=torch.float32):
    """Scales of one byte are powers of two."""
    values = fp8(outputs, inputs)[1]["weight"]
    grid = (-(-outputs // block[0]), -(-inputs // block[1]))
    scales = 4 ** (torch.rand(grid) - 0.5) * inputs**-0.5 / 100
    scales = scales.to(torch.float8_e8m0fnu if dtype.itemsize == 1 else dtype)
    wide = torch.kron(scales.float(), torch.ones(block))[:outputs, :inputs] * values.float()
    return wide, {"weight": values, name: scales.view(dtype)}


def modelopt_block_fp8(outputs, inputs):
    wide, tensors = block_fp8(outputs, inputs, (32, 32), "weight_scale")
    return wide, tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}


def modelopt_row_fp8(outputs, inputs):
    wide, tensors = fp8(outputs, inputs, (outputs, 1))
    return wide, {"weight": tensors["weight"], "weight_scale": tensors["weight_scale"].flatten()}


def mxfp4(outputs, inputs):
    codes = torch.randint(16, (outputs, inputs))
    exponents = torch.randint(120, 124, (outputs, inputs // 32))
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    wide = E2M1[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    return wide, {"weight_packed": pairs, "weight_scale": exponents.byte()}


def fp8(outputs, inputs, shape=(), scale=None):
    values = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.full(shape, scale) if scale else (0.5 + torch.rand(shape)) * inputs**-0.5 / 100
    tensors = {
        "weight": values,
        "weight_scale": scale,
        "input_scale": torch.tensor(FP8_INPUT_SCALE),
    }
    return values.float() * scale, tensors


def nvfp4(outputs, inputs, inverted=False, scale=None):
    codes = torch.randint(16, (outputs, inputs))
    blocks = (100 + 300 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    scale = torch.tensor(scale) if scale else (0.5 + torch.rand(())) * inputs**-0.5 / 800
    input_scale = torch.tensor(0.005)
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    tensors = {"weight": pairs, "weight_scale_2": scale, "input_scale": input_scale}
    if inverted:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / scale[None]}
        tensors["input_global_scale"] = 1 / input_scale[None]
    wide = E2M1[codes] * blocks.float().repeat_interleave(16, 1) * scale
    return wide, tensors | {"weight_scale": blocks}


def int4_settings(writer, group, symmetric=False):
    """The quantization_config that goes with `awq` or `packed`."""
    if writer is awq:
        settings = {"quant_method": "awq", "version": "gemm", "bits": 4}
        return settings | {"group_size": group or -1, "zero_point": not symmetric}
    weights = {"num_bits": 4, "type": "int", "group_size": group, "symmetric": symmetric}
    weights["strategy"] = "group" if group else "channel"
    return compressed_tensors("pack-quantized", weights, ignore=["lm_head"])


_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
_BY_TOKEN = _FP8 | {"strategy": "token", "dynamic": True}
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
        lambda outputs, inputs, **scale: fp8(outputs, inputs, (outputs, 1), **scale),
        compressed_tensors("float-quantized", _FP8, _BY_TOKEN),
    ),
    "compressed-tensors nvfp4": (
        lambda *shape, **scale: nvfp4(*shape, inverted=True, **scale),
        compressed_tensors("nvfp4-pack-quantized", _FP4, _FP4),
    ),
    "modelopt fp8": (fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}),
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": GROUP, "sym": True}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(BLOCK)}
STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
BY_GROUP = _BY_TOKEN | {"strategy": "group", "group_size": BLOCK[1]}
BY_BLOCK = _FP8 | {"strategy": "block", "block_structure": list(BLOCK)}
_MX = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
_UE8M0 = BLOCK_FP8 | {"scale_fmt": "ue8m0"}
MORE_WRITERS = {
    "qwen fp8_block": (block_fp8, BLOCK_FP8),
    "qwen fp8_block in bfloat16": (partial(block_fp8, dtype=torch.bfloat16), BLOCK_FP8),
    "deepseek fp8_block in e8m0": (partial(block_fp8, dtype=torch.float8_e8m0fnu), _UE8M0),
    "deepseek fp8_block in bytes": (partial(block_fp8, dtype=torch.uint8), _UE8M0),
    "compressed-tensors fp8_block": (
        partial(block_fp8, name="weight_scale"),
        compressed_tensors("float-quantized", BY_BLOCK, BY_GROUP),
    ),
    "modelopt fp8_block": (
        modelopt_block_fp8,
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32},
    ),
    "modelopt fp8 by row": (
        modelopt_row_fp8,
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "autofp8 fp8": (fp8, STATIC_FP8),
    "autofp8 fp8 dynamic": (renamed(fp8, input_scale=None), {"quant_method": "fp8"}),
    "mistral fp8": (
        renamed(fp8, weight_scale="weight_scale_inv", input_scale="activation_scale"),
        STATIC_FP8,
    ),
    "mistral fp8 native": (
        renamed(fp8, weight_scale="qscale_weight", input_scale="qscale_act"),
        STATIC_FP8,
    ),
    "compressed-tensors mxfp4": (
        mxfp4,
        compressed_tensors("mxfp4-pack-quantized", _MX, _MX | {"dynamic": True}),
    ),
    "gptq int4": (gptq, GPTQ),
    "gptq int4 v2": (partial(gptq, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq int4 by row": (
        partial(gptq, group=None, symmetric=True),
        GPTQ | {"group_size": -1, "sym": True, "desc_act": True},
    ),
    "gptq int4_act_order": (gptq, GPTQ | {"desc_act": True}),
    "compressed-tensors int4_act_order": (
        partial(packed, group=GROUP, symmetric=True),
        compressed_tensors("pack-quantized", _MX | {"type": "int", "actorder": "group"}),
    ),
    "auto-round int4": (
        partial(auto_round, symmetric=True),
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"},
    ),
    "auto-round int4 without an offset": (
        partial(auto_round, version=2),
        AUTO_ROUND | {"packing_format": "auto_round", "sym": False},
    ),
    "auto-round int4 as awq": (
        awq,
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "sym": False},
    ),
}
"""Like `WRITERS`, whose names also have the format as their second word."""

# What Qwen3.6-35B-A3B-NVFP4 lists for a layer of either kind, and for the model.
MIXED_LAYERS = {
    **{f"linear_attn.{part}": "FP8" for part in ("in_proj_qkv", "in_proj_z", "out_proj")},
    **{f"self_attn.{part}_proj": "FP8" for part in "qkvo"},
    **{f"mlp.shared_expert.{part}_proj": "W4A16_NVFP4" for part in ("gate", "up", "down")},
    "mlp.experts": "W4A16_NVFP4",
    "lm_head": "W4A16_NVFP4",
}


_LINEARS = ("_proj", ".w1", ".w2", ".w3", "_proj_qkv", "_proj_z", "_proj_qkvz", "_proj_ba")


def quantize_checkpoint(family, folder, writer, skipped, **changes):
    """Gives a transformers model with the weights that the files stand for."""
    write, settings = (WRITERS | MORE_WRITERS)[writer]
    method = settings["quant_method"]

    def writer_of(module):
        is_head = module.endswith("lm_head") and method in ("compressed-tensors", "modelopt")
        is_linear = module.endswith(_LINEARS) and not re.search("vision|visual", module)
        if not (is_linear or is_head) or any(name in module for name in skipped):
            return None
        return partial(write, order=order_of(module)) if "act_order" in writer else write

    exclusions = {
        "awq": {"modules_to_not_convert": skipped},
        "fp8": {"modules_to_not_convert": skipped},
        "gptq": {"dynamic": {f"-:model.{name}": {} for name in skipped}},
        "auto-round": {"extra_config": {f"model.{name}": {"bits": 16} for name in skipped}},
    }.get(method, {"ignore": skipped})
    return rewrite_checkpoint(family, folder, writer_of, settings | exclusions, **changes)


def rewrite_checkpoint(family, folder, writer_of, settings, **changes):
    """The same with a writer, or None, for each module."""
    oracle = _rewrite(family, folder, writer_of, **changes)
    edit_json(folder / "config.json", quantization_config=settings)
    return oracle


def mixed_checkpoint(folder):
    """The same for a tiny model with `MIXED_LAYERS`, described as ModelOpt does in both files."""
    listed = {}

    def writer_of(module):
        name = re.sub(r"(?<=\.experts)\..*", "", module)
        if algorithm := MIXED_LAYERS.get(re.sub(r"model\.layers\.\d+\.", "", name)):
            listed[name.replace("model.", "model.language_model.")] = {"quant_algo": algorithm}
        return {"FP8": fp8, "W4A16_NVFP4": nvfp4}.get(algorithm)

    oracle = _rewrite("qwen3_5_moe_text", folder, writer_of)
    common = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    settings = common | {"quant_method": "modelopt", "ignore": ["mtp*"]}
    side_file = common | {"kv_cache_quant_algo": "FP8", "exclude_modules": ["mtp*"]}
    edit_json(folder / "config.json", quantization_config=settings)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": side_file}))
    return oracle


def gpt_oss_checkpoint(folder):
    """The same for a tiny gpt-oss as it is released: its stacks of experts in MXFP4."""
    oracle = write_checkpoint("gpt-oss", folder)

    def edit(tensors):
        for name, stack in oracle.named_parameters():
            if re.search(r"experts\.\w+_proj$", name):
                values, stored = zip(*(mxfp4(*matrix.T.shape) for matrix in stack), strict=True)
                stack.copy_(torch.stack(values).mT)
                codes, scales = (torch.stack([each[key] for each in stored]) for key in stored[0])
                del tensors[name]
                tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
                tensors[f"{name}_scales"] = scales

    edit_tensors(folder, edit)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return oracle


def round_fp8_inputs(oracle):
    """Make the transformers model of a mixed checkpoint W8A8."""

    def rounded(module, inputs):
        steps = (inputs[0] / FP8_INPUT_SCALE).clamp(-448, 448).to(torch.float8_e4m3fn)
        return steps.float() * FP8_INPUT_SCALE

    names = tuple(name for name, algorithm in MIXED_LAYERS.items() if algorithm == "FP8")
    for name, module in oracle.named_modules():
        if name.endswith(names):
            module.register_forward_pre_hook(rounded)
    return oracle


def edit_tensors(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def _rewrite(family, folder, writer_of, **changes):
    model_class = type(write_checkpoint(family, folder, **changes))
    file, dense, stored = folder / "model.safetensors", {}, {}

    def quantize(module, *shape):
        values, parts = writer_of(module)(*shape)
        stored.update({f"{module}.{key}": part.contiguous() for key, part in parts.items()})
        return values

    for name, tensor in load_file(file).items():
        if stack := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name):
            # Quantizers store one by one the experts that transformers stacks.
            (count, outputs, inputs), parts = tensor.shape, stack[2].split("_")
            modules = (f"{stack[1]}.{e}.{part}_proj" for e in range(count) for part in parts)
            matrices = [quantize(module, outputs // len(parts), inputs) for module in modules]
            dense[name] = torch.cat(matrices).view(tensor.shape)
        elif writer_of(module := name.removesuffix(".weight")):
            dense[name] = quantize(module, *tensor.shape)
        else:
            dense[name] = stored[name] = tensor.clone()
    file.unlink()
    save_file(dense, file, {"format": "pt"})
    oracle = model_class.from_pretrained(folder, dtype=torch.float32).eval()
    file.unlink()
    save_file(stored, file)
    return oracle
