"""Calling code that may crash or hang, in a fresh interpreter that is watched."""

from core.isolation.parent import Child, ChildError, Hang
from core.isolation.steps import Finding, Phase, Report

__all__ = ["Child", "ChildError", "Finding", "Hang", "Phase", "Report"]
