"""A round's nested metrics as one flat row of plain values, named as Keras would."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tff_lite.program.nests import leaves_by_name
from tff_lite.simulation import training_loop

Row = dict[str, Any]

_MOST_ENTRIES = 100  # Of an array, each of which gets a column.
_NAMES = {
    training_loop.ROUND_NUMBER_KEY: "round",
    training_loop.ROUND_TIME_KEY: "seconds",
    "client_work/hparams/learning_rate": "learning_rate",
    "finalizer/learning_rate": "server_learning_rate",
    "cohort/used": "clients",
}
_PREFIXES = {
    "client_work/train/": "",
    "client_work/left_out/": "left_out_",
    "cohort/": "",
    "bytes/": "bytes_",
    training_loop.EVALUATION_METRICS_PREFIX: "val_",
}
_UNSHOWN = (training_loop.TRAINING_TIME_KEY, training_loop.EVALUATION_TIME_KEY, "num_batches")


def as_row(metrics: Mapping[str, Any], *, noised_only: bool) -> Row:
    """If `noised_only`, leaves out all that shows the data or the cohort without noise, even the time."""
    row: Row = {"round": metrics[training_loop.ROUND_NUMBER_KEY]}
    is_skipped = bool(metrics.get("cohort", {}).get("skipped"))
    for path, leaf in leaves_by_name(metrics).items():
        if path.startswith(training_loop.EVALUATION_METRICS_PREFIX):
            is_shown = True  # `Privacy.check_run` has allowed it.
        elif noised_only:
            is_shown = "/dp_query_metrics/" in path
        else:  # With no client, a loss of 0 would be a lie.
            is_shown = not (is_skipped and path.startswith("client_work/train/"))
        if is_shown and (name := _column(path)):
            if not np.ndim(leaf):
                row[name] = _plain(leaf)
            elif np.size(leaf) <= _MOST_ENTRIES:
                row.update((f"{name}/{i}", _plain(entry)) for i, entry in enumerate(np.ravel(leaf)))
    return row


@functools.cache
def _column(path: str) -> str | None:
    if path.endswith(_UNSHOWN):
        return None
    prefix = next((prefix for prefix in _PREFIXES if path.startswith(prefix)), "")
    return _NAMES.get(path, _PREFIXES.get(prefix, "") + path.removeprefix(prefix))


def _plain(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # 0.1, and not float32's 0.10000000149.
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.item() if isinstance(value, np.generic | np.ndarray) else value
