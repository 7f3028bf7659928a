"""Finding a checkpoint's quantization settings, and the reader that understands them."""

from collections.abc import Callable, Mapping

import attrs
from attrs import validators

from core.checkpoint.config import Config
from core.checkpoint.quantization.scheme import Quantization
from core.checkpoint.repository import Repository
from core.errors import blaming

_COPIES = ("quantization_config.json", "quant_config.json", "quantize_config.json")
"""Where AutoRound, early AutoAWQ and GPTQ tools put their settings, some of them only there."""


@attrs.frozen(kw_only=True)
class QuantizationReader:
    """What the hook `quantization_readers` returns. Its functions get the `quantization_config`."""

    name: str = attrs.field(validator=validators.matches_re(r"[a-z0-9_-]+"))
    """The `quant_method` that it reads, in lower case."""

    read: Callable[[Config, Repository], Quantization]
    recognizes: Callable[[Config], bool] = lambda settings: False
    """Claims settings whose `quant_method` is missing, or is no reader's name."""

    side_file: str | None = None
    """A file of the quantizer's own, which claims a checkpoint that has no `quant_method`."""

    def claims(self, settings: Config, repository: Repository) -> bool:
        if settings.values and self.recognizes(settings):
            return True
        return bool(self.side_file and not method_of(settings) and repository.find(self.side_file))


def method_of(settings: Config) -> str:
    return settings.text("quant_method", "").lower()


def read_quantization(
    repository: Repository, config: Config, readers: Mapping[str, QuantizationReader]
) -> Quantization:
    if "quantization" in config and "quant_method" not in config.section("quantization_config"):
        raise config.refusal("a top-level quantization, as MLX writes it, is not supported")
    settings = config.section("quantization_config")
    if not settings.values:
        settings = _find_copy(repository) or settings
    method = method_of(settings)
    for reader in [readers[method]] if method in readers else readers.values():
        with blaming(f"the quantization reader {reader.name}"):
            if reader.name == method or reader.claims(settings, repository):
                if not isinstance(found := reader.read(settings, repository), Quantization):
                    raise TypeError(f"it gave {found!r}, not a Quantization")
                return attrs.evolve(found, origin=settings.origin)
    if not settings.values:
        return Quantization()
    if not method:
        raise settings.refusal("quant_method is missing")
    known = ", ".join(readers)
    raise settings.refusal(f"the quant_method {method!r} is not supported; these are: {known}")


def _find_copy(repository: Repository) -> Config | None:
    """It looks only at local files, because asking the hub would delay every unquantized model."""
    names = (name for name in _COPIES if (repository.folder / name).is_file())
    return next((Config.of_file(repository, name) for name in names), None)
