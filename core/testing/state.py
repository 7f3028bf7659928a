"""What a step must have written to a KV cache or a recurrent state, and what not."""

import torch
from torch import Tensor

from core.isolation import Finding
from core.ops import Batch, KVCache, RecurrentState, Updates
from core.testing.tensors import require_close, same_bits

State = KVCache | RecurrentState

_FP8_FACTOR = 2.5
"""The tolerance for an FP8 cache grows by this. A value near a tie may be rounded either way."""


def require_state(
    when: str,
    before: State,
    found: State,
    expected: State,
    batch: Batch,
    tolerance: float,
    norms_values: bool,
) -> None:
    """Values and convolution inputs must be exact copies, unless the values get a norm first."""
    names = ("keys", "values") if isinstance(before, KVCache) else ("memory", "conv")
    written = _places(before, batch)
    for name, is_copy in zip(names, (False, not norms_values), strict=True):
        what = f"the {name} it stored {when}"
        old, new, wanted = (_by_place(state, name) for state in (before, found, expected))
        untouched = torch.ones(old.shape[:2], dtype=torch.bool, device=old.device)
        for places in written:
            untouched[places] = False
            ours, theirs = new[places], wanted[places]
            if ours.element_size() == 1:
                require_close(what, ours, theirs, _FP8_FACTOR * tolerance)
            elif not is_copy:
                require_close(what, ours, theirs, tolerance)
            elif not ((ours == theirs) | theirs.isnan()).all():  # NaN: no token has been there
                raise Finding(f"{what} differ from its inputs")
        if not same_bits(old[untouched], new[untouched]):
            raise Finding(f"it wrote to {name} that no token of the step owns {when}")
    updates = [s.updates for s in (before, found, expected) if isinstance(s, RecurrentState)]
    if any(updates):
        _require_updates(when, batch, tolerance, *filter(None, updates))


def _require_updates(
    when: str, batch: Batch, tolerance: float, before: Updates, found: Updates, expected: Updates
) -> None:
    """A call with drafts owns all of its sequences' updates, and any other call owns none."""
    if not same_bits(before.kept, found.kept):
        raise Finding(f"it changed `kept` {when}")
    untouched = torch.ones_like(before.kept, dtype=torch.bool)
    for span, rows in [] if same_bits(before, expected) else batch.real_spans():
        untouched[sequence := rows.start // span.count] = False
        ours, theirs = (_effects(updates, sequence, span.count) for updates in (found, expected))
        for name, effect in theirs.items():
            require_close(f"the {name} it recorded {when}", ours[name], effect, tolerance)
    for name in ("keys", "values", "decays"):
        if not same_bits(getattr(before, name)[untouched], getattr(found, name)[untouched]):
            raise Finding(f"it wrote to updates that no draft of the step owns {when}")


def _effects(updates: Updates, sequence: int, rows: int) -> dict[str, Tensor]:
    """What each row does to the memory. A backend may move a factor between a key and its value."""
    place = (sequence, slice(None), slice(rows))
    added = updates.values[place][..., None] * updates.keys[place][..., None, :]
    return {"decays": updates.decays[place], "updates": added.flatten(0, 1)}


def _by_place(state: State, name: str) -> Tensor:
    """View a state tensor as [page, token, ...] or [slot, 1, ...]."""
    pool: Tensor = getattr(state, name)
    return pool.transpose(1, 2) if isinstance(state, KVCache) else pool[:, None]


def _places(state: State, batch: Batch) -> list[tuple[Tensor, Tensor]]:
    """The indices into `_by_place` that each sequence writes.

    They go to the device once, since each upload waits for a turn on a GPU that children share.
    """
    places = []
    for span, _ in batch.real_spans():
        if isinstance(state, KVCache):
            size, positions = state.keys.shape[2], torch.arange(span.start, span.start + span.count)
            indices = torch.stack([torch.tensor(span.pages)[positions // size], positions % size])
        else:
            indices = torch.tensor([[span.slot], [0]])
        rows, tokens = indices.to(batch.slots.device)
        places.append((rows, tokens))
    return places
