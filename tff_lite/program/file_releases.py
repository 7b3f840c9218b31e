"""Release managers that write CSV, TensorBoard and SavedModel files."""

import csv
import enum
import io
import operator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.program import files
from tff_lite.program.files import PathLike
from tff_lite.program.nests import leaves_by_name, leaves_by_path, with_leaves
from tff_lite.program.releases import ReleaseManager

_HISTOGRAM_BUCKETS = 30


class CSVKeyFieldnameNotFoundError(ValueError):
    pass


class CSVSaveMode(enum.Enum):
    """Whether a release adds a line, or writes the whole file again."""

    APPEND = "append"
    WRITE = "write"


class CSVFileReleaseManager(ReleaseManager):
    """Writes a row for each value, with a column for each leaf. New leaves add columns.

    Keys are whole numbers. A release first drops the rows of that key and later ones, so that a
    resumed run neither loses nor doubles a row.
    """

    def __init__(
        self, file_path: PathLike, save_mode: CSVSaveMode = CSVSaveMode.APPEND, key_fieldname: str = "key"
    ) -> None:
        if not file_path or not key_fieldname:
            raise ValueError("`file_path` and `key_fieldname` must not be empty.")
        self._path, self._mode, self._key = Path(file_path), CSVSaveMode(save_mode), key_fieldname
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._columns, _ = self._read()
        self._last_key: int | None = None  # None if the file may end in a torn line.

    async def release(self, value: Any, key: int) -> None:
        self.write(value, key)

    def write(self, value: Any, key: int) -> None:
        """`release` for ordinary code."""
        key, last_key, self._last_key = operator.index(key), self._last_key, None
        row = {files.as_cell(name): _plain(leaf) for name, leaf in leaves_by_name(value).items()}
        row[self._key] = key
        is_next = last_key is not None and key > last_key
        if is_next and self._mode is CSVSaveMode.APPEND and row.keys() <= set(self._columns):
            with self._path.open("a", encoding="utf-8", newline="") as file:
                files.append_rows(file, [map(row.get, self._columns)])
        else:
            columns, rows = self._read()
            self._columns = list(dict.fromkeys([*columns, *row]))
            rows = [*(old for old in rows if int(old[self._key]) < key), row]
            files.write_csv(self._path, [self._columns, *(map(kept.get, self._columns) for kept in rows)])
        self._last_key = key

    def _read(self) -> tuple[list[str], list[dict[str, Any]]]:
        content = self._path.read_bytes() if self._path.exists() else b""
        whole_lines = content[: content.rfind(b"\n") + 1] or content
        reader = csv.DictReader(io.StringIO(whole_lines.decode("utf-8-sig"), newline=""))
        columns = list(reader.fieldnames or [self._key])
        if self._key not in columns:
            raise CSVKeyFieldnameNotFoundError(
                f"{self._path} has no column {self._key!r}, so another program wrote it. Choose another file."
            )
        return columns, list(reader)


def _plain(leaf: Any) -> Any:
    leaf = leaf.numpy() if hasattr(leaf, "numpy") else leaf
    return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf


class TensorBoardReleaseManager(ReleaseManager):
    """Writes numbers as scalars and arrays as histograms, at step `key`. It needs no tensorboard package."""

    def __init__(self, summary_dir: PathLike) -> None:
        if not summary_dir:
            raise ValueError("`summary_dir` must name a folder, but is empty.")
        self._writer = tf.summary.create_file_writer(str(summary_dir), flush_millis=1000)

    async def release(self, value: Any, key: int) -> None:
        self.write(value, key)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def write(self, value: Any, key: int) -> None:
        """`release` for ordinary code. Values in quick succession wait for a later one, or for `close`."""
        summary = tf.compat.v1.Summary()
        for name, leaf in leaves_by_name(value).items():
            numbers = np.asarray(leaf)
            if numbers.dtype.kind not in "biuf":
                continue
            if not numbers.ndim:
                summary.value.add(tag=name, simple_value=float(numbers))
            elif (finite := numbers[np.isfinite(numbers)].astype(np.float64)).size:
                summary.value.add(tag=name, histo=_histogram(finite))
        with self._writer.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step=operator.index(key))


def _histogram(numbers: np.ndarray) -> Any:
    counts, edges = np.histogram(numbers, _HISTOGRAM_BUCKETS)
    return tf.compat.v1.HistogramProto(
        min=numbers.min(),
        max=numbers.max(),
        num=numbers.size,
        sum=numbers.sum(),
        sum_squares=numbers @ numbers,
        bucket_limit=edges[1:],
        bucket=counts,
    )


class SavedModelFileReleaseManager(ReleaseManager):
    """Writes each value as the SavedModel `root_dir/<prefix><key>`, with the variables `leaves`."""

    def __init__(self, root_dir: PathLike, prefix: str = "release_") -> None:
        self._root, self._prefix = Path(root_dir), prefix

    async def release(self, value: Any, key: Any) -> None:
        module = tf.Module()
        module.leaves = [tf.Variable(leaf) for _, leaf in leaves_by_path(value)]
        tf.saved_model.save(module, str(self._root / f"{self._prefix}{key}"))

    async def get_value(self, key: Any, structure: Any) -> Any:
        """What was released under `key`, in the containers of `structure`."""
        module = tf.saved_model.load(str(self._root / f"{self._prefix}{key}"))
        return with_leaves(structure, (leaf.numpy() for leaf in module.leaves))
