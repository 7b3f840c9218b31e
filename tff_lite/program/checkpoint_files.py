"""A checkpoint: a zip archive of serialized values, one for each leaf, so that no message is too large."""

import itertools
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tff_lite.executors.serialization import deserialize_value, serialize_value
from tff_lite.program.files import replacing
from tff_lite.program.nests import leaves_by_name, with_leaves
from tff_lite.types import ClientStates
from tff_lite.types.schema import FormatError

_VERSION = 1
_TABLE_PART_BYTES = 1 << 26


class DamagedCheckpointError(ValueError):
    pass


def write_checkpoint(path: Path, state: Any) -> None:
    parts: dict[str, list[str]] = {}
    entries = map(str, itertools.count())
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, leaf in leaves_by_name(state).items():
            parts[name] = []
            for part in _split(leaf):
                parts[name].append(entry := next(entries))
                archive.writestr(entry, serialize_value(part)[0].SerializeToString())
        archive.writestr("index.json", json.dumps({"version": _VERSION, "leaves": parts}))


def read_checkpoint(path: Path, structure: Any) -> Any:
    """`structure` gives the containers, and says which leaves are Python's own numbers and strings."""
    expected = leaves_by_name(structure)
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read("index.json"))
            if index["version"] != _VERSION:
                raise ValueError(f"{path} has format {index['version']}; this tff_lite reads {_VERSION}.")
            if differing := index["leaves"].keys() ^ expected.keys():
                raise ValueError(f"{path} and `structure` differ: only one of them has {min(differing)!r}.")
            parts = [
                [deserialize_value(archive.read(entry))[0] for entry in index["leaves"][name]]
                for name in expected
            ]
    except PermissionError:
        raise
    except (zipfile.BadZipFile, zlib.error, FormatError, KeyError, EOFError, RuntimeError, OSError) as error:
        raise DamagedCheckpointError(f"{path} is damaged ({error}).") from None
    return with_leaves(structure, map(_join, parts, expected.values()))


def _split(leaf: Any) -> list[Any]:
    if leaf is None:
        return []
    if isinstance(leaf, int | float):
        return [np.asarray(leaf)]  # At full width.
    if not (isinstance(leaf, ClientStates) and len(leaf)):
        return [leaf]
    rows = list(leaf.rows.items())
    step = max(1, _TABLE_PART_BYTES // max(1, sum(array.nbytes for array in rows[0][1])))
    return [ClientStates(leaf.type_signature, dict(rows[i : i + step])) for i in range(0, len(rows), step)]


def _join(parts: list[Any], like: Any) -> Any:
    if not parts:
        return None
    if isinstance(like, ClientStates):
        return ClientStates(
            like.type_signature, {key: row for part in parts for key, row in part.rows.items()}
        )
    [leaf] = parts
    if type(like) is str:
        return leaf.decode()
    return leaf.item() if type(like) in (bool, int, float) and isinstance(leaf, np.generic) else leaf
