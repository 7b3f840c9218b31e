"""Chooses which of a client's examples to hold out."""

import dataclasses
import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from tff_lite.simulation.datasets.columns import leaves, map_leaves


def random_share(seed: int, name: Any) -> float:
    """A number in [0, 1) that depends on the arguments alone."""
    return int.from_bytes(hashlib.shake_128(f"{seed}/{name}".encode()).digest(6)) / 2**48


def is_missing(column: np.ndarray) -> np.ndarray:
    return column == b"" if column.dtype == object else column != column


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """A split within each client. `stratify` and `group` are keys of a client's arrays.

    Attributes:
        shared_groups: The groups that several clients have, or None if that is not known. Such a group
            takes its side from its name alone, so that it is on the same side everywhere.
    """

    test_fraction: float
    stratify: Any
    group: Any
    seed: int
    shared_groups: frozenset[Any] | None

    def side(self, is_test: bool, client: Hashable, examples: Any) -> Any:
        keep = self._held_out(client, examples) == is_test
        return map_leaves(lambda column: column[keep], examples)

    def _held_out(self, client: Hashable, examples: Any) -> np.ndarray:
        rows = len(leaves(examples)[0])
        if not rows:
            return np.zeros(0, bool)
        names = np.arange(rows) if self.group is None else examples[self.group]
        if missing := is_missing(names).sum():
            raise ValueError(f"Client {client!r} has {missing} rows with no {self.group!r} to group them by.")
        names, first_rows, group_of_row, sizes = np.unique(names, True, True, True)
        strata = np.zeros(len(names), int)
        if self.stratify is not None:
            labels = examples[self.stratify][first_rows]
            strata = np.unique(labels, return_inverse=True, axis=0 if labels.ndim > 1 else None)[1]

        # Systematic sampling: lay the groups along a line, stratum by stratum, and hold out those at
        # evenly spaced marks. Each stratum and the whole then get their share, to within one group.
        rng = np.random.default_rng(int(random_share(self.seed, client) * 2**48))
        line = np.lexsort((rng.random(len(names)), strata))
        marks = np.floor(np.arange(len(names) + 1) * self.test_fraction + rng.random())
        held_out = np.empty(len(names), bool)
        held_out[line] = np.diff(marks) > 0
        if len(names) > 1 and held_out.all():
            held_out[sizes.argmax()] = False

        if self.group is not None:
            for index, name in enumerate(names.tolist()):
                if self.shared_groups is None or name in self.shared_groups:
                    held_out[index] = random_share(self.seed, name) < self.test_fraction
        return held_out[group_of_row]
