"""Quantization configs, read into a scheme for each projection. One module per writer."""

from core.checkpoint.config import Config
from core.checkpoint.quantization import autoawq, compressed_tensors, modelopt
from core.checkpoint.quantization.scheme import DENSE, Quantization, Scheme
from core.checkpoint.repository import Repository

__all__ = ["DENSE", "Quantization", "Scheme", "read_quantization"]


def read_quantization(repository: Repository, config: Config) -> Quantization:
    if "quantization" in config and "quant_method" not in config.section("quantization_config"):
        raise config.refusal("a top-level quantization, as MLX writes it, is not supported")
    settings = config.section(config.spelling("quantization_config", "compression_config"))
    method = settings.text("quant_method", "").lower()
    if method == "awq":
        return autoawq.read(settings)
    if method in ("compressed-tensors", "compressed_tensors"):
        return compressed_tensors.read(settings)
    if not method or method.startswith("modelopt"):  # which did not always give its name
        side_file = modelopt.read_side_file(repository)
        if method or side_file or "quant_algo" in settings or "quantization" in settings:
            return modelopt.read(settings, side_file)
        if not settings.values:
            return Quantization()
        raise settings.refusal("quant_method is missing")
    raise settings.refusal(
        f"the quant_method {method!r} is not supported; awq, compressed-tensors and modelopt are"
    )
