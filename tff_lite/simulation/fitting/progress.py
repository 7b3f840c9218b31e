"""Showing a run as it goes: a bar in a terminal or notebook, and a line now and then in a log."""

import sys
import time
import warnings
from collections.abc import Sequence

from tff_lite.simulation.fitting.rows import Row

_LINES_IN_A_LOG = 10
_MOST_SECONDS_BETWEEN_LINES = 30


class Progress:
    """Shows the latest epsilon, loss and first other metric, unless it is not `verbose`."""

    def __init__(self, done: int, rounds: int, metrics: Sequence[str], verbose: bool) -> None:
        self._rounds, self._verbose, self._last_line = rounds, verbose, time.monotonic()
        self._columns = [*metrics[:2], *(f"val_{name}" for name in metrics[:2]), "epsilon"]
        self._latest: dict[str, float] = {}
        self._bar = None
        if verbose and done < rounds and (sys.stdout.isatty() or "ipykernel" in sys.modules):
            with warnings.catch_warnings(action="ignore"):  # That a notebook without widgets gets text.
                from tqdm.auto import tqdm
            layout = "Round {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
            self._bar = tqdm(
                initial=done, total=rounds, file=sys.stdout, bar_format=layout, dynamic_ncols=True
            )

    def update(self, row: Row) -> None:
        if not self._verbose:
            return
        self._latest.update((name, row[name]) for name in self._columns if name in row)
        figures = [f"{name} {self._latest[name]:#.3g}" for name in self._columns if name in self._latest]
        if self._bar is not None:
            fitting = [*figures[:-1][:1], *figures[-1:]]  # In 80 columns, beside the bar.
            self._bar.set_postfix_str(", ".join(fitting), refresh=False)
            self._bar.update()
        elif (
            row["round"] % max(1, self._rounds // _LINES_IN_A_LOG) == 0
            or row["round"] == self._rounds
            or time.monotonic() - self._last_line > _MOST_SECONDS_BETWEEN_LINES
        ):
            print(f"Round {row['round']}/{self._rounds}: {', '.join(figures)}", flush=True)
            self._last_line = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
