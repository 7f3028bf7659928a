"""The tactic cache, which docs/tuning.md describes. A plugin only declares a `TacticSet`."""

from core.tuning.tactics import Specialize, TacticSet

__all__ = ["Specialize", "TacticSet"]
