"""The embedding and the head, when each rank holds a part of the vocabulary."""

from collections.abc import Callable

import torch
from torch import Tensor

from core.models.layers import Model
from core.models.shard import Shard
from core.ranks import Ranks


def embed(table: Tensor, tokens: Tensor, model: Model, ranks: Ranks) -> Tensor:
    """Look the tokens up. One rank holds each token's row, and the others add zeros."""
    served, place = model.shard.tokens_served(model.vocabulary)
    rows = tokens + (place.start - served.start)
    is_foreign = (rows < place.start) | (rows >= place.stop)
    found = table.index_select(0, rows.masked_fill_(is_foreign, 0))
    return ranks.all_reduce(found.masked_fill_(is_foreign[:, None], 0))


def whole_head(
    head: Callable[[Tensor], Tensor], model: Model, ranks: Ranks
) -> Callable[[Tensor], Tensor]:
    """Wrap a rank's part of the head, so that every rank gets all the logits."""
    shards = (Shard(rank, ranks.size) for rank in range(ranks.size))
    places = [shard.tokens_served(model.vocabulary)[1] for shard in shards]

    def logits(x: Tensor) -> Tensor:
        parts = ranks.all_gather(head(x))
        return torch.cat([parts[rank, :, place] for rank, place in enumerate(places)], dim=1)

    return logits
