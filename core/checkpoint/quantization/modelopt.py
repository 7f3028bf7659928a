"""NVIDIA ModelOpt: one algorithm for the model or one per layer, in either of two files."""

from collections import defaultdict

import attrs

from core.checkpoint.config import Config
from core.checkpoint.quantization import floats
from core.checkpoint.quantization.kv_cache import KVScheme
from core.checkpoint.quantization.names import Modules
from core.checkpoint.quantization.readers import QuantizationReader, method_of
from core.checkpoint.quantization.scheme import Quantization, Scheme, Unsupported, if_supported
from core.checkpoint.repository import Repository
from core.formats import NVFP4_BLOCK

_SIDE_FILE = "hf_quant_config.json"
_NVFP4_NAMES = ("weight", "weight_scale_2", "input_scale")
_BY_BLOCK = "FP8_PB_WO"
_SCHEMES = {
    "FP8": floats.fp8(quantized_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": floats.fp8(dynamic_inputs=True, row=()),
    "NVFP4": floats.nvfp4(True, *_NVFP4_NAMES, inverted=False),
    "W4A16_NVFP4": floats.nvfp4(False, *_NVFP4_NAMES, inverted=False),
}


def _recognizes(settings: Config) -> bool:
    """Some releases add the algorithm to the method's name, and some write no method."""
    if method := method_of(settings):
        return method.startswith("modelopt")
    return "quant_algo" in settings or "quantization" in settings


def _read(settings: Config, repository: Repository) -> Quantization:
    """`config_groups` is ignored, because it cannot tell weight-only NVFP4 from W4A4."""
    side_file = Config.of_file(repository, _SIDE_FILE)
    sources = [
        file.section("quantization") if "quantization" in file else file
        for file in (settings, side_file)
        if file is not None and file.values
    ] or [side_file or settings]

    def having(*keys: str) -> list[Config]:
        return [source for source in sources if any(key in source for key in keys)]

    kv_cache = _kv_cache(sources)
    if kv_cache and not having("quant_algo"):
        return Quantization(kv_cache=kv_cache)
    first, *others = having("quant_algo") or sources
    algorithm = first.text("quant_algo")
    for other in others:
        if (rival := other.text("quant_algo")) != algorithm:
            raise first.refusal(f"quant_algo is {algorithm}, but {rival} in {other.origin}")
    lists = ("ignore", "exclude_modules")
    ignored = [name for source in sources for key in lists for name in source.items(key, str)]

    if algorithm != "MIXED_PRECISION":
        return Quantization(
            default=_scheme(first),
            ignored=Modules(ignored if having(*lists) else ["lm_head"], first),
            kv_cache=kv_cache,
        )
    layers = (having("quantized_layers") or sources)[0].section("quantized_layers")
    if not layers.values:
        raise first.refusal("MIXED_PRECISION without a quantized_layers map is not supported")
    names: dict[Scheme | Unsupported, list[str]] = defaultdict(list)
    for name in layers.values:
        entry = Config(layers.section(name).values, layers.origin)
        names[if_supported(_scheme, entry)].append(name)
    return Quantization(
        targets=tuple((Modules(listed, layers), scheme) for scheme, listed in names.items()),
        ignored=Modules(ignored, first),
        kv_cache=kv_cache,
    )


def _kv_cache(sources: list[Config]) -> KVScheme | None:
    """The side file names an algorithm. config.json has a scheme, or the name in its place."""
    for key in ("kv_cache_quant_algo", "kv_cache_scheme"):
        for source in (source for source in sources if key in source):
            if key == "kv_cache_scheme" and not isinstance(source.values[key], str):
                return KVScheme.read(source)
            return KVScheme(name=source.text(key))
    return None


def _scheme(settings: Config) -> Scheme:
    keys = filter(settings.__contains__, ("quant_algo", "group_size"))
    return attrs.evolve(_of_algorithm(settings), source=settings.cite(*keys))


def _of_algorithm(settings: Config) -> Scheme:
    if (algorithm := settings.text("quant_algo")) == _BY_BLOCK:
        size = settings.count("group_size", 128, most=2**31)
        return floats.fp8_block((size, size), False, "weight_scale", spacer=(1,))
    if algorithm not in _SCHEMES:
        known = ", ".join([*_SCHEMES, _BY_BLOCK])
        raise settings.refusal(f"the quant_algo {algorithm!r} is not supported; these are: {known}")
    scheme = _SCHEMES[algorithm]
    if scheme.format == "nvfp4" and settings.count("group_size", NVFP4_BLOCK) != NVFP4_BLOCK:
        raise settings.refusal(f"NVFP4 takes a group_size of {NVFP4_BLOCK}")
    return scheme


READER = QuantizationReader(
    name="modelopt", read=_read, recognizes=_recognizes, side_file=_SIDE_FILE
)
