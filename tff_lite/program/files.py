"""Writing files so that a crash or a full disk leaves the old one or the new one, never a part."""

import contextlib
import csv
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

PathLike = str | os.PathLike[str]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path with the same suffix to write, which replaces `target` only if the block succeeds."""
    partial = target.with_name(f".partial.{os.getpid()}.{target.name}")
    try:
        partial.unlink(missing_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename and Path(error.filename).name != partial.name:  # The block was reading another.
            raise
        raise OSError(error.errno, error.strerror or str(error), str(target)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_csv(target: Path, rows: Iterable[Iterable[Any]]) -> None:
    with replacing(target) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        append_rows(file, rows)


def append_rows(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(as_cell, row) for row in rows)


def as_cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        try:
            float(value)
        except ValueError:
            return f"'{value}"
    return "" if value is None else str(value)
