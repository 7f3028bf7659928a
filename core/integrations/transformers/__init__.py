"""transformers models on archfit's backends. docs/transformers.md is the manual."""

from core.integrations.transformers.loading import load
from core.integrations.transformers.replace import apply
from core.integrations.transformers.report import Report

__all__ = ["Report", "apply", "load"]
