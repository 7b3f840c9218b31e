"""Cuts a cohort into shards, and fixes the order in which their results merge.

Both depend on the cohort alone, so results are bit-identical for any number or kind of workers.
"""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tff_lite.ir import Leaves

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_FEWEST_SHARDS, _MOST_SHARDS = 16, 256

Span = tuple[int, int]


@dataclass(frozen=True)
class Shard:
    """Consecutive clients.

    Attributes:
        start: The first one's position in the cohort.
        ids: Each one's own id, if it has one.
        columns: For each of a pass's `columns`, each one's leaf.
        share: Their part of the cohort's work.
        op_threads: How many threads an op may use: more than one only if cores would lie idle.
        metered: Whether to count the bytes that they upload.
    """

    start: int
    ids: Sequence[str | None]
    columns: Sequence[Any]
    share: float
    op_threads: int
    metered: bool


class Folded(NamedTuple):
    """What consecutive clients came to: `kept` has, for each kept value, runs of clients' leaves."""

    partial: Leaves
    kept: list[list[Any]]
    uploaded: int

    def followed_by(self, other: "Folded", partial: Leaves) -> "Folded":
        kept = [first + second for first, second in zip(self.kept, other.kept, strict=True)]
        return Folded(partial, kept, self.uploaded + other.uploaded)


def cut(columns: Sequence[Any], ids: Sequence[str | None], metered: bool) -> list[Shard]:
    """Shards with about equal numbers of examples, where those are known."""
    count = len(ids)
    costs = np.ones(count)
    for column in columns:
        if isinstance(column, list):
            costs += [getattr(leaf, "cost", None) or 0 for leaf in column]
    done = np.concatenate([[0], np.cumsum(costs)]) / costs.sum()
    wanted = min(max(_FEWEST_SHARDS, math.isqrt(count) // 2), _MOST_SHARDS)
    bounds = list(range(count + 1))
    if count > wanted:
        middles = (done[:-1] + done[1:]) / 2
        bounds = np.unique(np.searchsorted(middles, np.linspace(0, 1, wanted + 1))).tolist()
    shards = []
    for start, stop in itertools.pairwise(bounds):
        share = float(done[stop] - done[start])
        parts = [column[start:stop] for column in columns]
        shards.append(Shard(start, ids[start:stop], parts, share, max(1, int(CORES * share + 0.25)), metered))
    return shards


def merge_tree(start: int, stop: int) -> Iterator[tuple[Span, Span]]:
    """Yields each pair of neighbouring runs of shards that merge, children before their parent."""
    if stop - start > 1:
        middle = (start + stop) // 2
        yield from merge_tree(start, middle)
        yield from merge_tree(middle, stop)
        yield (start, middle), (middle, stop)
