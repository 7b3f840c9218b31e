"""Reads CSV and Parquet files, and DataFrames, into columns of numbers and text."""

import csv
import difflib
import gzip
import io
import os
import re
import warnings
import zlib
from collections.abc import Collection, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_lite.simulation.datasets.cells import TableError, TextColumn, place

_SUMMARY_ROWS = "total", "totals", "grand total", "sum", "mean", "average"


def read_table(
    source: str | os.PathLike[str] | pd.DataFrame,
    client: str | None,
    *,
    text: Collection[str] = (),
    exclude: Collection[str] = (),
    required: Collection[str] = (),
    drop_missing: Collection[str] = (),
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    skip_rows: int = 0,
) -> pd.DataFrame:
    """Reads a CSV or Parquet file, or cleans a DataFrame, into float64 and text columns.

    Empty cells and `?` are missing, and so are `NA`, `null` and the like among numbers. A CSV file's
    rows are indexed by their line numbers.

    Args:
        source: A `.parquet` file, a text file (`.gz` too) or a DataFrame.
        client: The column of client ids, which stay as written (`007`), or None if there is none.
        text: Columns to keep as text, whatever they hold.
        exclude: Columns to leave out, unchecked.
        required: Columns that must have a value in every row, as `client` must.
        drop_missing: Rows without a value in one of these columns are dropped, with a warning.
        delimiter: By default the comma, semicolon, tab or bar that the header has most of.
        decimal: "." or ",". Needed only where cells such as `1.234` leave it open.
        encoding: The file's encoding, such as "cp1252" or "utf-16".
        skip_rows: The number of lines above the header.

    Raises:
        TableError: A `ValueError` that names the line, the cell and the way out.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', but is {decimal!r}.")
    text, exclude, drop_missing = (as_names(names) for names in (text, exclude, drop_missing))
    required = [*as_names(client), *as_names(required)]
    if both := set(exclude) & {*required, *drop_missing}:
        raise TableError(f"Column {min(both)!r} is needed, and so cannot be in `exclude`.")
    if isinstance(source, pd.DataFrame):
        name, frame = "The DataFrame", source
    elif Path(source).suffix.lower() in (".parquet", ".pq"):
        name, frame = str(source), _read_parquet(Path(source))
    else:
        name = str(source)
        frame, delimiter = _read_csv(Path(source), delimiter, encoding, skip_rows)
    if client in frame.index.names and client not in (*frame, "line", None):
        frame = frame.reset_index(client)
    wanted = [*required, *text, *exclude, *drop_missing]
    frame = frame.rename(columns=str)
    respelled = {column.casefold(): column for column in wanted if column not in frame}
    frame = frame.rename(columns=lambda c: c if c in wanted else respelled.get(c.casefold(), c))
    if frame.columns.has_duplicates:
        raise TableError(f"{name} has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    require_columns(name, frame.columns, wanted)
    if frame.empty:
        raise TableError(f"{name} has a header but no rows.")

    frame = _interpret(frame.drop(columns=exclude), name, client, text, decimal, delimiter)
    for column in drop_missing:
        if (missing := frame[column].isna()).any():
            first = place(name, frame[column], missing)
            warnings.warn(f"Dropped {missing.sum()} rows with no {column!r}, from {first} on.", stacklevel=2)
            frame = frame[~missing]
    for column in required:
        _require_values(name, frame[column])
    if frame.empty:
        raise TableError(f"{name} has no row with a value in each of {drop_missing}.")
    if client is not None and client not in text and str(frame[client].iloc[-1]).casefold() in _SUMMARY_ROWS:
        raise TableError(
            f"{name} ends in a row of totals. Remove it or, if it is a client's, list {client!r} in `text`."
        )
    return frame


def as_names(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(() if names is None else names)


def require_columns(source: str, columns: Iterable[str], wanted: Iterable[str]) -> None:
    columns = list(columns)
    for name in wanted:
        if name not in columns:
            close = difflib.get_close_matches(name.lower(), {column.lower() for column in columns}, 1)
            hints = [f" Did you mean {column!r}?" for column in columns if column.lower() in close]
            if len(columns) == 1:
                hints = [
                    " If the header is further down, set `skip_rows`; if it has more names, `delimiter`."
                ]
            raise TableError(f"{source} has no column {name!r}, only {columns!s:.400}.{''.join(hints)}")


def _require_values(source: str, column: pd.Series) -> None:
    if (missing := column.isna()).any():
        raise TableError(
            f"{place(source, column, missing)}: {column.name!r} is missing ({missing.sum()} such rows). "
            f"Fill it in, or list {column.name!r} in `drop_missing` to drop these rows."
        )


def to_arrays(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """`read_table`'s columns as arrays, with "" for missing text."""
    return {
        name: column.to_numpy() if column.dtype == np.float64 else column.fillna("").to_numpy(object)
        for name, column in frame.items()
    }


def arrays_by_client(frame: pd.DataFrame, client: str) -> dict[Hashable, dict[str, np.ndarray]]:
    """Splits `read_table`'s result. Clients are sorted, and their rows stay in order."""
    owners, ids = pd.factorize(frame[client], sort=True)
    columns = to_arrays(frame.drop(columns=client).iloc[np.argsort(owners, kind="stable")])
    ends = np.cumsum(np.bincount(owners)).tolist()
    return {
        id_: {name: column[start:end] for name, column in columns.items()}
        for id_, start, end in zip(ids.tolist(), [0, *ends], ends, strict=False)
    }


def _interpret(
    frame: pd.DataFrame,
    source: str,
    client: str | None,
    text: list[str],
    decimal: str | None,
    delimiter: str | None,
) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    undecided = {}
    for name, column in frame.infer_objects().items():
        kind = pd.api.types.infer_dtype(column, skipna=True)
        is_number = kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
        if name == client and is_number and name not in text:
            columns[name] = column.convert_dtypes()  # 7.0 becomes 7.
        elif name in text or kind == "categorical":
            columns[name] = TextColumn(column, source).verbatim()
        elif name == client:
            columns[name] = TextColumn(column, source).names()
        elif is_number:
            columns[name] = pd.Series(column.to_numpy(np.float64, na_value=np.nan), column.index)
            if (infinite := np.isinf(columns[name])).any():
                raise TableError(f"{place(source, column, infinite)}: {name!r} is infinite.")
        elif kind in ("string", "empty") or all(map(_is_cell, column.dropna())):
            undecided[name] = TextColumn(column, source)
        else:
            found = next(type(cell).__name__ for cell in column.dropna() if not _is_cell(cell))
            raise TableError(
                f"{source}: column {name!r} holds {found} values. Make it numbers or text, or `exclude` it."
            )
    proven = {
        mark for column in undecided.values() if len(marks := column.decimal_marks()) == 1 for mark in marks
    }
    plausible = proven or ("" if delimiter == ";" else ".")
    columns |= {name: column.values(decimal, plausible) for name, column in undecided.items()}
    return pd.DataFrame({name: columns[name].array for name in frame}, frame.index)


def _is_cell(value: Any) -> bool:
    return isinstance(value, str | int | float | np.number)


def _read_parquet(path: Path) -> pd.DataFrame:
    path.stat()
    try:
        return pd.read_parquet(path)
    except (ValueError, OSError) as error:
        raise TableError(f"{path} is not a readable Parquet file: {error}") from None


def _read_csv(path: Path, delimiter: str | None, encoding: str, skip_rows: int) -> tuple[pd.DataFrame, str]:
    """Every cell as text, without blank rows."""
    lines = _read_text(path, encoding).split("\n", skip_rows)
    content = lines[-1] if len(lines) > skip_rows else ""
    first_cell = re.search(r'[^\s,;|"]', content)
    if first_cell is None:
        raise TableError(f"{path} is empty.")
    start = content.rfind("\n", 0, first_cell.start()) + 1
    header_line, content = skip_rows + content.count("\n", 0, start) + 1, content[start:]
    unquoted = re.sub(r'"[^"]*"', "", content[:100_000]).partition("\n")[0]
    delimiter = delimiter or max("\t;,|", key=unquoted.count)
    if len(delimiter) != 1:
        raise ValueError(f"`delimiter` must be one character, but is {delimiter!r}.")

    def require_even_rows(strict: bool) -> None:
        rows = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=strict)
        _require_even_rows(path, rows, header_line)

    try:
        frame = pd.read_csv(
            io.StringIO(content),
            sep=delimiter,
            header=None,
            dtype="string",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        require_even_rows(strict=True)
        raise TableError(f"{path} is not valid CSV: {error}".strip()) from None
    frame.index = pd.RangeIndex(header_line, header_line + len(frame), name="line")
    filled = frame.apply(lambda column: column.str.strip() != "")
    # Without a word, pandas pads a short row, and lets a stray quote swallow the rows up to the next one.
    spans_lines = len(frame) < content.count("\n") + (not content.endswith("\n"))
    if spans_lines or (filled.any(axis=1) & ~filled.iloc[:, -1]).any():
        require_even_rows(strict=spans_lines)
    frame = frame.loc[filled.any(axis=1), filled.any()]
    frame = frame.iloc[1:].set_axis(frame.iloc[0].str.strip().str.normalize("NFC").tolist(), axis=1)

    if frame.columns[0] == "" and frame.iloc[:, 0].is_unique and frame.iloc[:, 0].str.isdigit().all():
        frame = frame.iloc[:, 1:]  # Row numbers, as pandas and R write them.
    if "" in frame.columns:
        raise TableError(
            f"{path}, line {header_line}: a column has no name. Name it or, if the header is further down, "
            "set `skip_rows`."
        )
    return frame, delimiter


def _read_text(path: Path, encoding: str) -> str:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding=encoding) as file:
            content = file.read()
    except (UnicodeError, LookupError) as error:
        raise TableError(
            f"{path} is not {encoding.removesuffix('-sig')} text ({error}). "
            "Save it as CSV in UTF-8, or set `encoding`, for example to 'cp1252' or 'utf-16'."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TableError(f"{path} is damaged: {error}.") from None
    if "\0" in content:
        raise TableError(f"{path} holds zero bytes: it is damaged, or its `encoding` is a form of UTF-16.")
    return content


def _require_even_rows(path: Path, rows: Iterator[list[str]], header_line: int) -> None:
    line = header_line - 1
    try:
        expected, line = next(rows), header_line
        named = max((count for count, name in enumerate(expected, 1) if name.strip()), default=0)
        for line, row in enumerate(rows, header_line + 1):
            if not named <= len(row) <= len(expected) and any(map(str.strip, row)):
                raise TableError(
                    f"{path}, line {line}: there are {len(row)} cells, but the header on line {header_line} "
                    f"has {len(expected)}. Correct the line (a cell that holds the delimiter needs quotes) "
                    "or, if the header is further down, set `skip_rows`."
                )
    except csv.Error:
        raise TableError(
            f"{path}, line {line + 1}: a quote is not closed, or a cell has over 128 kB."
        ) from None
