"""The layers' caches on the device, and copies of one page or slot in all of them."""

from collections import defaultdict
from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from core.engine.cache.manager import CacheLayout, Copy
from core.models.layers import Model
from core.ops import AttentionRequest, KVCache, RecurrenceRequest, RecurrentState, Updates
from core.planning.kv_pools import kv_groups, window_of
from core.selection.selection import Selection


def layout_of(selection: Selection, model: Model) -> CacheLayout:
    return CacheLayout(
        sequences=selection.memory.max_batch,
        pages=selection.memory.group_pages,
        page_size=model.page_size,
        windows=tuple(group.window for group in kv_groups(model)),
        is_recurrent=model.slot_bytes > 0,
        snapshots=selection.memory.snapshots,
        prefix_cache=selection.prefix_cache,
    )


class CacheTensors:
    def __init__(self, layout: CacheLayout, device: torch.device) -> None:
        self.layout, self._device = layout, device
        self._pools: dict[int | None, dict[torch.dtype, list[Tensor]]] = defaultdict(dict)
        """By a `Copy`'s group, and by dtype, since torch copies only such a list in one launch."""

        self.kept = torch.zeros(layout.sequences, dtype=torch.int32, device=device)
        """The `Updates.kept` of all recurrent layers."""

    def group_of(self, request: AttentionRequest) -> int:
        return self.layout.windows.index(window_of(request))

    def add_kv(self, request: AttentionRequest) -> KVCache:
        group = self.group_of(request)
        cache = KVCache.allocate(request, self.layout.pages[group], self._device)
        as_bytes = (pool.view(torch.uint8) for pool in (cache.keys, cache.values))
        self._add(group, as_bytes)
        return cache

    def add_state(self, request: RecurrenceRequest) -> RecurrentState:
        slots = self.layout.sequences + self.layout.snapshots
        state = RecurrentState.allocate(request, slots, self._device)
        self._add(None, (state.conv, state.memory))
        if request.draft_rows:
            return attrs.evolve(state, updates=Updates.allocate(request, self.kept))
        return state

    def copy(self, copies: Iterable[Copy]) -> None:
        for group, source, target in copies:
            for pools in self._pools[group].values():
                torch._foreach_copy_([p[target] for p in pools], [p[source] for p in pools])

    def _add(self, group: int | None, pools: Iterable[Tensor]) -> None:
        for pool in pools:
            self._pools[group].setdefault(pool.dtype, []).append(pool)
