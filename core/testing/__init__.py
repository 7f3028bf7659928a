"""The conformance kit, which docs/testing.md describes. Verification runs the same trials."""

from core.testing.kit import Case, cases

__all__ = ["Case", "cases"]
