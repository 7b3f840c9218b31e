"""The operators that only look up or gather clients' values, and so run no graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tff_lite import types
from tff_lite.executors import events
from tff_lite.executors.invocation import Invocation
from tff_lite.executors.values import PerClient, client_leaf, size_in_bytes
from tff_lite.ir import Leaves


def true_at(keep: Any, positions: Sequence[int]) -> list[int]:
    return [position for position in positions if client_leaf(keep, position)]


def client_ids(cohort: Invocation) -> Leaves:
    return [PerClient(np.array([client_id.encode() for client_id in cohort.ids], object))]


def stack(columns: Leaves, stacked: Sequence[Any], positions: Sequence[int]) -> Leaves:
    results = []
    with events.timed("stack") as details:
        for column, found in zip(columns, stacked, strict=True):
            results.append(np.empty((len(positions), *found.shape[1:]), found.spec.dtype.as_numpy_dtype))
            for row, position in enumerate(positions):
                results[-1][row, ...] = client_leaf(column, position)
        details["bytes_to_server"] = sum(map(size_in_bytes, results))
    return results


def load(leaves: Leaves, cohort: Invocation) -> Leaves:
    table, *default = leaves
    rows = [table.rows.get(key, default) for key in cohort.state_keys]
    return [PerClient([row[index] for row in rows]) for index in range(len(default))]


def store(table: types.ClientStates, columns: Leaves, positions: Sequence[int], cohort: Invocation) -> Leaves:
    # A copy, as a view would keep every other client's old state alive along with this one's.
    return [
        table.updated(
            {
                cohort.state_keys[at]: [client_leaf(column, at).copy() for column in columns]
                for at in positions
            }
        )
    ]
