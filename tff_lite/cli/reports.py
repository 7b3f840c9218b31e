"""Tables by client, for the terminal and for CSV files."""

from pathlib import Path

import numpy as np
import pandas as pd

from tff_lite.learning.algorithms import ClientMetrics
from tff_lite.program.files import write_csv

_MOST_CLIENTS_SHOWN = 20


def client_table(report: ClientMetrics) -> pd.DataFrame:
    """A row for each client, then three of summaries."""
    frame = report.to_dataframe()
    scalars = [
        name for name, value in report.pooled.items() if np.isscalar(value) and not name.startswith("num_")
    ]
    examples = frame["num_examples"].iloc[:-2].astype("Int64")
    table = frame[sorted(scalars, key=lambda name: name != "loss")].astype("float32")
    table.insert(0, "examples", examples)
    return table


def show(title: str, table: pd.DataFrame, summaries: int) -> None:
    """Of many clients, it shows only the last `summaries` rows."""
    if (clients := len(table) - summaries) > _MOST_CLIENTS_SHOWN:
        title, table = f"{title} ({clients:,} clients)", table.iloc[clients:]
    cells = table.astype(object).map(
        lambda cell: "" if pd.isna(cell) else f"{cell:,.4f}" if isinstance(cell, float) else f"{cell:,}"
    )
    print(f"\n{title}\n{cells.to_string(index_names=False, col_space=10)}")


def write(table: pd.DataFrame, path: Path) -> None:
    header = ["_".join(name) if isinstance(name, tuple) else name for name in table]
    rows = ([None if pd.isna(cell) else cell for cell in row] for row in table.itertuples())
    write_csv(path, [["client", *header], *rows])
