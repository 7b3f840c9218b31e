"""From a table to training and test examples in one call."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd

from tff_lite.program.files import PathLike
from tff_lite.simulation.datasets import tables
from tff_lite.simulation.datasets.cells import TableError
from tff_lite.simulation.datasets.client_data import ClientData
from tff_lite.simulation.datasets.features import TablePreprocessing


class Table(NamedTuple):
    """Clients' `(x, y)` examples, not yet batched, and the preprocessing that made them."""

    train: ClientData
    test: ClientData | None
    preprocessing: TablePreprocessing


def load_table(
    source: PathLike | pd.DataFrame,
    client: str | None,
    label: str,
    *,
    test_fraction: float = 0.2,
    test_clients: Collection[Any] = (),
    group: str | None = None,
    categorical: Collection[str] = (),
    scaling: Literal["global", "per_site"] = "global",
    max_categories: int = 100,
    preprocessing: TablePreprocessing | None = None,
    seed: int = 0,
    **read_options: Any,
) -> Table:
    """Reads a table, holds out a test set, and preprocesses both with the training rows' statistics.

    Args:
        source: A DataFrame, a CSV or Parquet file, or a folder with one file for each client.
        client: The column of client ids; None for a folder.
        label: The column to predict.
        test_fraction: The share of each client's rows to hold out, stratified by label; 0 for none.
        test_clients: Whole clients to hold out instead.
        group: A column, such as a patient's id, whose rows stay on one side. It is not a feature.
        categorical, scaling, max_categories: As in `TablePreprocessing.fit`.
        preprocessing: Your own statistics. Nothing is then computed from the data.
        seed: Decides the split.
        **read_options: As in `read_table`.
    """
    if label == client:
        raise TableError(f"{label!r} cannot be both the client and the label.")
    if preprocessing is not None and preprocessing.label != label:
        raise ValueError(f"`label` is {label!r}, but `preprocessing` is for {preprocessing.label!r}.")
    groups = tables.as_names(group)
    known_text = preprocessing.text_columns if preprocessing else []
    for option, names in ("text", known_text), ("required", [label, *groups]):
        read_options[option] = [*tables.as_names(read_options.get(option)), *names]
    if client is not None:
        data = ClientData.from_table(source, client, **read_options)
    elif isinstance(source, pd.DataFrame) or Path(source).is_file():
        raise ValueError("`client` must name the column that says whose each row is.")
    else:
        data = ClientData.from_folder(source, **read_options).cache()

    train, test = data, None
    if test_clients := tables.as_names(test_clients):
        by_name = {str(id_): id_ for id_ in data}  # A command line knows ids only as text.
        train, test = data.leave_out(*(by_name.get(str(id_), id_) for id_ in test_clients))
        if group is not None:
            _require_separate_groups(train, test, group)
    elif test_fraction:
        train, test = data.train_test_split(test_fraction, stratify=label, group=group, seed=seed)
    preprocessing = preprocessing or TablePreprocessing.fit(
        train,
        label,
        categorical=categorical,
        exclude=groups,
        scaling=scaling,
        client=client or "client",
        max_categories=max_categories,
        classes_of=data,
    )
    return Table(preprocessing.apply(train), test and preprocessing.apply(test), preprocessing)


def _require_separate_groups(train: ClientData, test: ClientData, group: str) -> None:
    held_out = {name for client in test for name in test.arrays(client)[group].tolist()}
    for client in train:
        if shared := held_out.intersection(train.arrays(client)[group].tolist()):
            name = min(shared).decode() if isinstance(min(shared), bytes) else min(shared)
            raise TableError(
                f"The {group!r} {name!r} has rows both in `test_clients` and in client "
                f"{client!r}. Remove them from one side, or split by `test_fraction`."
            )
