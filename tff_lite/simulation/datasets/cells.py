"""Decides whether a table's text columns hold numbers or text, and stops where that is in doubt."""

import re
from collections.abc import Collection
from typing import NoReturn

import numpy as np
import pandas as pd

_ALWAYS_MISSING = ["", "?"]
# In a text column these may be real values: "NA" is also Namibia.
_MISSING_NUMBERS = ["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]
_SPACES = " \xa0\u202f\u2009"
_SLIPS = "[ \\t\\n\u200b-\u200f\ufeff]|[.,;:]$"
_NUMBER_WITH_UNIT = r"[-+(]?[$€£¥]? ?[-+]?\d[\d.,' ]*[%$€£¥)-]?|[-+]?inf(?:inity)?"


class TableError(ValueError):
    """A table cannot be read without guessing."""


def _number_pattern(decimal: str) -> str:
    point, separators = re.escape(decimal), f"[{'.' if decimal == ',' else ','}'{_SPACES}]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{separators}\d{{3}})+)"
    return rf"[-+]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"


class TextColumn:
    """A column of strings. Work is done once for each distinct cell."""

    def __init__(self, column: pd.Series, source: str) -> None:
        self._column, self._source = column, source
        self._codes, distinct = pd.factorize(column.astype("string").fillna(""))
        cells = pd.Series(distinct, dtype="string").str.strip()
        self._cells = cells.mask(cells.isin(_ALWAYS_MISSING), "")
        self._digits = self._cells.str.replace("\u2212", "-")
        self._present = (self._cells != "") & ~self._cells.str.lower().isin(_MISSING_NUMBERS)
        self._fits = {mark: self._digits.str.fullmatch(_number_pattern(mark)) for mark in ".,"}

    def decimal_marks(self) -> set[str]:
        """The marks under which every cell is a number."""
        return {mark for mark, fits in self._fits.items() if (fits | ~self._present).all()}

    def verbatim(self) -> pd.Series:
        return self._spread(self._cells.str.normalize("NFC").mask(self._cells == ""))

    def names(self) -> pd.Series:
        """The cells as text, unless two are one name spelled two ways, which would split its rows."""
        distinct = self._cells.str.normalize("NFC").drop_duplicates()
        distinct = distinct[distinct != ""]
        folded = distinct.str.normalize("NFKC").str.casefold().str.replace(_SLIPS, "", regex=True)
        if len(repeats := folded[folded.duplicated()]):
            other = distinct[folded == repeats.iloc[0]].iloc[0]
            self._refuse(repeats.index[0], f"is also spelled {other!r}. Spell it one way, or {self._keep()}.")
        return self.verbatim()

    def values(self, decimal: str | None, plausible: Collection[str]) -> pd.Series:
        """Numbers or names. `plausible` holds the decimal marks that the rest of the table suggests."""
        marks = self.decimal_marks() & set(decimal or ".,")
        if not marks:
            self._require_no_numbers(decimal)
            return self.names()
        if len(marks) == 2 and (unclear := self._present & self._cells.str.contains("[.,]")).any():
            used = set("".join(self._cells[unclear])) & marks
            if len(used) > 1 or used != set(plausible):
                advice = "could have a decimal mark or a thousands separator. Set `decimal` to '.' or ','."
                self._refuse(unclear.idxmax(), advice)
            marks = used
        mark = marks.pop()
        digits = self._digits.where(self._present, "nan").str.replace(rf"[^-+\w{mark}]", "", regex=True)
        numbers = pd.Series(digits.str.replace(",", ".").to_numpy(object).astype(np.float64))
        if np.isinf(numbers).any():
            self._refuse(np.isinf(numbers).idxmax(), "is too large a number.")
        return self._spread(numbers)

    def _require_no_numbers(self, decimal: str | None) -> None:
        rows = np.bincount(self._codes)
        mark = decimal or max(".,", key=lambda mark: rows[self._fits[mark]].sum())
        numbers = self._fits[mark]
        if numbers.any():
            problem = f"is not a number like {self._cells[numbers.idxmax()]!r} in the same column"
            advice = f"Correct it, leave it empty if it is missing, or {self._keep()}."
            self._refuse((self._present & ~numbers).idxmax(), f"{problem}. {advice}")
        cells = self._cells[self._present].str.replace(f"[{_SPACES}]", " ", regex=True)
        if cells.str.fullmatch(_NUMBER_WITH_UNIT, case=False).all():
            self._refuse(cells.index[0], f"is not a plain number. Write plain numbers, or {self._keep()}.")

    def _keep(self) -> str:
        return f"list {self._column.name!r} in `text` to keep its cells as they are"

    def _spread(self, by_cell: pd.Series) -> pd.Series:
        return by_cell.take(self._codes).set_axis(self._column.index)

    def _refuse(self, cell: int, problem: str) -> NoReturn:
        where = place(self._source, self._column, self._codes == cell)
        raise TableError(f"{where}: {self._cells[cell][:80]!r} in column {self._column.name!r} {problem}")


def place(source: str, column: pd.Series, is_bad: np.ndarray) -> str:
    """Such as `heart.csv, line 7`, for the first bad row."""
    return f"{source}, {'line' if column.index.name == 'line' else 'row'} {column.index[np.argmax(is_bad)]}"
