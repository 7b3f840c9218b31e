"""Divides a shard into the runs of clients that one graph call can take."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tff_lite import types
from tff_lite.compiler.staging import ClientPass
from tff_lite.executors.invocation import blame, plain_errors
from tff_lite.executors.shards import Shard
from tff_lite.ir import Leaves
from tff_lite.local import packing
from tff_lite.local.draining import drained
from tff_lite.local.packing import is_regular
from tff_lite.local.sequences import open_sequence

# One graph call takes clients until their data reach this size, so memory stays flat in the cohort.
_CHUNK_BYTES = 4 * 2**20


def chunks(client_pass: ClientPass, shard: Shard) -> Iterator[tuple[int, int, list[Any]]]:
    """Opens a shard's data, and yields the (first index, count, columns) of each run."""
    fixed_bytes = packing.regular_bytes(var.type for var in (*client_pass.columns, *client_pass.kept))
    most = max(1, _CHUNK_BYTES // max(1, fixed_bytes)) if client_pass.kept_values_stack else 1
    varying = [index for index, var in enumerate(client_pass.columns) if not is_regular(var.type)]

    def chunk(first: int, stop: int, opened: list[Leaves]) -> tuple[int, int, list[Any]]:
        columns = [
            column if stop - first == len(shard.ids) else column[first:stop] for column in shard.columns
        ]
        for index, column in zip(varying, zip(*opened, strict=True), strict=True):
            columns[index] = column
        return first, stop - first, columns

    if not varying:
        yield from (
            chunk(first, min(first + most, len(shard.ids)), []) for first in range(0, len(shard.ids), most)
        )
        return
    first, size, keys, opened = 0, 0, None, []  # type: ignore[var-annotated]
    for index, client_id in enumerate(shard.ids):
        try:
            leaves = [_open(client_pass, column, shard.columns[column][index]) for column in varying]
        except Exception as error:
            raise blame(error, client_id, shard.start + index) from error
        new_keys, sizes = zip(*map(packing.measure, leaves), strict=True)
        if opened and (new_keys != keys or size + sum(sizes) > _CHUNK_BYTES or len(opened) == most):
            yield chunk(first, index, opened)
            first, size, opened = index, 0, []
        keys, size = new_keys, size + sum(sizes)
        opened.append(leaves)
    yield chunk(first, len(shard.ids), opened)


def _open(client_pass: ClientPass, column: int, leaf: Any) -> Any:
    opened, var = open_sequence(leaf), client_pass.columns[column]
    if isinstance(opened, tf.data.Dataset) and var in client_pass.folded_once:
        assert isinstance(var.type, types.SequenceType)
        with plain_errors():
            return drained(opened, var.type)
    return opened
