"""Quantization configs, read into a scheme for each projection. One module per writer."""

from core.checkpoint.config import Config
from core.checkpoint.quantization import autoawq, compressed_tensors, modelopt
from core.checkpoint.quantization.scheme import DENSE, Quantization, Scheme
from core.checkpoint.repository import Repository

__all__ = ["DENSE", "Quantization", "Scheme", "read_quantization"]

_COPIES = ("quantization_config.json", "quant_config.json", "quantize_config.json")
"""Where AutoRound, early AutoAWQ and GPTQ tools put their settings, some of them only there."""


def read_quantization(repository: Repository, config: Config) -> Quantization:
    if "quantization" in config and "quant_method" not in config.section("quantization_config"):
        raise config.refusal("a top-level quantization, as MLX writes it, is not supported")
    settings = config.section("quantization_config")
    if not settings.values:
        settings = _find_copy(repository) or settings
    method = settings.text("quant_method", "awq" if "w_bit" in settings else "").lower()
    if method == "awq":
        return autoawq.read(settings)
    if method in ("compressed-tensors", "compressed_tensors"):
        return compressed_tensors.read(settings)
    if not method or method.startswith("modelopt"):  # which did not always give its name
        side_file = Config.of_file(repository, modelopt.SIDE_FILE)
        if method or side_file or "quant_algo" in settings or "quantization" in settings:
            return modelopt.read(settings, side_file)
        if not settings.values:
            return Quantization()
        raise settings.refusal("quant_method is missing")
    raise settings.refusal(
        f"the quant_method {method!r} is not supported; awq, compressed-tensors and modelopt are"
    )


def _find_copy(repository: Repository) -> Config | None:
    """Only among the files at hand: asking the hub would delay every unquantized model."""
    names = (name for name in _COPIES if (repository.folder / name).is_file())
    return next((Config.of_file(repository, name) for name in names), None)
