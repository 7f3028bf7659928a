"""The processes that run one model together, on torch.distributed."""

from core.ranks.ranks import Ranks
from core.ranks.world import needs_process_group

__all__ = ["Ranks", "needs_process_group"]
