"""The prefix cache's decisions: where a sequence can resume, and where it leaves snapshots.

Keys and values can be cut after any page, but a recurrent state cannot be rewound. So in a hybrid
model a hit ends at a snapshot: a slot that holds the state after exactly those tokens.

A windowed layer keeps few of its old pages, so its windows are kept at the same places, and count
as snapshots here. But they cost no copy, and a prefill need not stop for them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from core.engine.cache.groups import KVGroup
from core.engine.cache.pool import BlockPool
from core.engine.prefix_keys import PrefixKeys, length_of

SNAPSHOT_GAP_PAGES = 2
"""A snapshot that is closer to the previous one would save less than it costs."""


class Match(NamedTuple):
    """What the cache holds of a sequence, in tokens."""

    hit: int = 0
    """Where it can resume."""

    junction: int = 0
    """How far its pages match. Beyond `hit`, another sequence has passed without a snapshot."""

    snapshots: tuple[int, ...] = ()
    """All snapshots at which it could resume, in ascending order."""


def find_match(
    keys: PrefixKeys, most: int, groups: list[KVGroup], states: BlockPool | None, page_size: int
) -> Match:
    """Match up to `most` tokens. `states` is None for a model without recurrent layers."""
    whole = keys.of_pages(most // page_size)
    found = [set(group.resumable(whole, most // page_size)) for group in groups]
    ends = set.intersection(*found)
    windowed = [group for group in groups if group.window]
    reached = (group.last_published(whole, most // page_size) for group in windowed)
    junction = max((*map(max, found), *reached)) * page_size
    if states is None:
        windows = sorted(end * page_size for end in ends if end) if windowed else ()
        return Match(max(ends) * page_size, junction, tuple(windows))

    def can_resume_at(key: bytes) -> bool:
        pages, rest = divmod(count := length_of(key), page_size)
        if count > most or pages not in ends or keys.of_tokens(count) != key:
            return False
        # A reply may end inside a page, which is then published under the snapshot's key.
        return not rest or all(key in group.pool.published for group in groups)

    snapshots = sorted(length_of(key) for key in states.published if can_resume_at(key))
    return Match(max(snapshots, default=0), junction, tuple(snapshots))


def place_snapshots(match: Match, resume_points: Iterable[int], page_size: int) -> list[int]:
    """Return the token counts at which a prefill stops for a snapshot. Each ends a page."""
    # The next sequence may branch off a little earlier: these two can agree further by chance.
    wanted = {*resume_points, match.junction - page_size}
    places = [match.hit]
    for place in sorted(point // page_size * page_size for point in wanted):
        if place - places[-1] >= SNAPSHOT_GAP_PAGES * page_size:
            places.append(place)
    return places[1:]


def worth_keeping(match: Match, resume_points: Sequence[int], takes_newer: bool) -> list[int]:
    """Return the snapshots that a sequence saves from eviction, the most valuable last.

    They are the nearest to each resume point but the last, and the hit. But a chat that merely
    continues from its hit, and takes a newer snapshot, has no more use for that.
    """
    earlier = resume_points[:-1]
    nearest = (max((s for s in match.snapshots if s <= point), default=0) for point in earlier)
    is_superseded = earlier and takes_newer and match.junction <= match.hit
    kept = [] if is_superseded else [match.hit]
    return [snapshot for snapshot in (*kept, *sorted(nearest, reverse=True)) if snapshot]
