"""The prefix cache's decisions: where a sequence can resume, and where it leaves snapshots.

Keys and values can be cut after any page, but a recurrent state cannot be rewound. So in a hybrid
model a hit ends at a snapshot: a slot that holds the state after exactly those tokens.
"""

from collections.abc import Iterable
from typing import NamedTuple

from core.engine.cache.groups import KVGroup
from core.engine.cache.keys import PrefixKeys
from core.engine.cache.pool import BlockPool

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
    ends = sorted(set.intersection(*(set(g.resumable(whole, most // page_size)) for g in groups)))
    junction = ends[-1] * page_size
    if states is None:
        return Match(junction, junction)
    snapshots = [pages * page_size for pages in ends if whole[pages] in states.published]
    # Only a reply's end has a snapshot inside a page. That page is the first that does not match.
    pools = [states, *(group.pool for group in groups)]
    for count in range(junction + 1, min(junction + page_size - 1, most) + 1):
        key = keys.of_tokens(count)
        if all(key in pool.published for pool in pools):
            snapshots.append(count)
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


def worth_keeping(match: Match, resume_points: Iterable[int]) -> list[int]:
    """Return the snapshots that a sequence vouches for, the most valuable last.

    Its own snapshot at its last resume point will supersede the hit, but not those at the others.
    """
    *earlier, _ = resume_points
    nearest = (max((s for s in match.snapshots if s <= point), default=0) for point in earlier)
    return [snapshot for snapshot in (match.hit, *sorted(nearest, reverse=True)) if snapshot]
