"""What `fit` returns."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from tff_lite.program.files import PathLike
from tff_lite.simulation.fitting.rows import Row

_PANELS_IN_A_ROW = 3


@dataclasses.dataclass(frozen=True, repr=False)
class History:
    """A run's metrics, from its first round even if it was resumed.

    `loss` and its kin are measured on the clients while they train, before aggregation. `val_loss`
    and its kin are the global model's after the round, on the pooled validation data.

    Attributes:
        rows: A flat dict for each round.
        metric_names: The model's metrics.
        round: The round whose weights the model now holds: the best with `patience`, else the last.
        stopped_by: "rounds", "patience" or "privacy".
        process: The `LearningProcess`.
        state: Its state at `round`, with optimizers and each client's own state.
    """

    rows: list[Row]
    metric_names: Sequence[str]
    round: int
    stopped_by: str
    process: Any
    state: Any
    _baselines: Callable[..., Any]

    @property
    def history(self) -> dict[str, list[Any]]:
        """As in Keras, a list for each column. It has NaN for a round without that value."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return {name: [row.get(name, math.nan) for row in self.rows] for name in names}

    def to_dataframe(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.history or {"round": []}).set_index("round")

    def plot(self, path: PathLike | None = None, metrics: Sequence[str] | None = None) -> Any:
        """Draws each of `metrics`, by default the model's. Saves to `path`, and returns the axes."""
        from matplotlib import pyplot, ticker

        frame = self.to_dataframe()
        wanted = [metrics] if isinstance(metrics, str) else metrics or [*self.metric_names, "epsilon"]
        names = [name for name in wanted if name in frame or f"val_{name}" in frame]
        if not names or (metrics and len(names) < len(wanted)):
            raise ValueError(f"Cannot plot {list(wanted)}: the history's columns are {list(frame)}.")
        across, down = min(len(names), _PANELS_IN_A_ROW), math.ceil(len(names) / _PANELS_IN_A_ROW)
        figure = pyplot.figure(figsize=(4.5 * across, 3.4 * down), layout="constrained")
        for position, name in enumerate(names, 1):
            axes = figure.add_subplot(down, across, position, xlabel="round", title=name)
            own = "clients, before aggregation" if name in self.metric_names else None
            for column, label, color in (name, own, "C0"), (f"val_{name}", "global model, validation", "C1"):
                if column in frame:
                    values = frame[column].dropna()
                    axes.plot(values, label=label, color=color, marker="." if len(values) < 25 else None)
            if self.round != frame.index[-1]:
                axes.axvline(self.round, color="gray", linestyle=":", label="best round")
            axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
            axes.grid(alpha=0.3)
            if position == 1 and axes.get_legend_handles_labels()[0]:
                axes.legend()
        if path is not None:
            figure.savefig(path, dpi=120)
            pyplot.close(figure)
        return figure.axes

    def baselines(self, test_data: Any, rounds: int | None = None) -> Any:
        """Trains on the pooled data, and on each client alone, and scores both beside this run's model.

        They start from this run's first weights, and use its optimizers without its aggregator or
        privacy. By default they pass over each example as often as this run did, on average.

        Returns:
            A DataFrame with a row for each test client, and the columns (metric, "federated" | "pooled" |
            "local"). "local" is the client's own model, or if it did not train the mean over all of them.
        """
        return self._baselines(test_data, rounds)

    def __repr__(self) -> str:
        return f"<History of {len(self.rows)} rounds, stopped by {self.stopped_by}>"
