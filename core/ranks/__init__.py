"""The processes that run one model together, on torch.distributed."""

from core.ranks.ranks import Ranks
from core.ranks.world import is_wanted

__all__ = ["Ranks", "is_wanted"]
