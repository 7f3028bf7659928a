"""Mistral 3: a vision tower beside a text model, which is Mistral or Ministral 3."""

from core.checkpoint import Config
from core.models import Decoder, Family
from core.models.families import ministral3, mistral

_TEXT_MODELS = {family.name: family for family in (mistral.FAMILY, ministral3.FAMILY)}


def _describe(config: Config) -> Decoder:
    name = config.section("text_config").choice("model_type", *_TEXT_MODELS)
    return _TEXT_MODELS[name].describe(config)


FAMILY = Family(name="mistral3", describe=_describe)
