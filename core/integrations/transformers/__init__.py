"""transformers models on archfit's backends. docs/transformers.md is the manual."""

from importlib import metadata

from packaging.version import Version

if Version(_found := metadata.version("transformers")) < Version("5.17"):
    raise ImportError(
        f"the integration needs transformers 5.17 or later, not {_found}; "
        "install archfit with its extra, as in pip install '.[transformers]'"
    )

from core.integrations.transformers.loading import load
from core.integrations.transformers.replace import apply
from core.integrations.transformers.report import Report

__all__ = ["Report", "apply", "load"]
