"""Loading a model for `serve` and `chat`, which speculate without being asked to."""

from collections.abc import Mapping
from typing import Any

import core
from core.errors import warn_once


def load(model: str, keywords: Mapping[str, Any]) -> "core.LLM":
    """Under "auto", start again without drafts if the draft head's values are damaged.

    A plan sees only headers, so it cannot pass over such a head. Ranks do not start again, since
    only one of them may have met the damage.
    """
    from core.checkpoint.drafts import DraftValuesError

    try:
        return core.LLM(model, **keywords)
    except DraftValuesError as error:
        if keywords["speculation"] != "auto" or keywords["tensor_parallel"] > 1:
            raise
        warn_once(f"loading again without drafts: {error}")
    return core.LLM(model, **{**keywords, "speculation": "off", "draft_tokens": None})
