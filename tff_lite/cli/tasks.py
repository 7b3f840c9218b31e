"""From the DATA argument to clients, and the settings that suit them."""

import argparse
import dataclasses
import difflib
import json
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras

from tff_lite.cli.arguments import DATA_SETS, READ_OPTIONS
from tff_lite.simulation import baselines, datasets
from tff_lite.simulation.datasets.client_data import ClientData

_DEFAULTS = {
    "model": "mlp",
    "rounds": 50,
    "clients_per_round": 100,  # At most.
    "local_epochs": 1,
    "batch_size": 32,
    "learning_rate": 0.1,
    "server_momentum": 0.0,
    "validation_freq": 1,
}
_BENCHMARK = {
    "rounds": 100,
    "clients_per_round": 10,
    "batch_size": 20,
    "learning_rate": 0.1,
    "validation_freq": 10,
}
_DEFAULTS_BY_NAME: dict[str, dict[str, Any]] = {
    "digits": {
        "rounds": 60,
        "local_epochs": 2,
        "batch_size": 16,
        "learning_rate": 0.1,
        "server_momentum": 0.9,
    },
    "synthetic": _BENCHMARK | {"model": "linear", "learning_rate": 0.01},
    "mnist": _BENCHMARK,
    "fashion_mnist": _BENCHMARK,
    "emnist": _BENCHMARK | {"model": None, "validation_freq": 50},
    "shakespeare": _BENCHMARK | {"model": None, "batch_size": 4, "validation_freq": 50},
    "cifar100": _BENCHMARK | {"model": None, "validation_freq": 50},
}
_STANDARD_TASKS = {
    "emnist": ("create_character_recognition_task", 62),
    "shakespeare": ("create_character_prediction_task", None),
    "cifar100": ("create_image_classification_task", 100),
}
_ARRAY_FILES = (".npz", ".sqlite", ".db", ".h5", ".hdf5", ".json")
_TABLE_FLAGS = (
    "group",
    "exclude",
    "categorical",
    "text",
    "drop_missing",
    "preprocessing",
    "delimiter",
    "decimal",
)


@dataclasses.dataclass(frozen=True)
class Task:
    """Clients' `(x, y)` examples. `classes` are given where they are known without a look at the labels."""

    train: ClientData
    test: ClientData | None
    classes: Any = None
    preprocessing: Any = None
    standard_model: Callable[[], keras.Model] | None = None


def setting(arguments: argparse.Namespace, name: str) -> Any:
    """A flag's value, or the default for this data."""
    given = getattr(arguments, name, None)
    return (_DEFAULTS | _DEFAULTS_BY_NAME.get(arguments.data, {}))[name] if given is None else given


def load_task(arguments: argparse.Namespace, preprocessing: Any, test_fraction: float) -> Task:
    """`preprocessing` is for tables, and `test_fraction` for the user's data."""
    if arguments.data in DATA_SETS:
        refuse(
            arguments,
            "a named data set",
            "client",
            "label",
            "test_fraction",
            "test_clients",
            "image_size",
            *_TABLE_FLAGS,
        )
        return _named(arguments)
    path = Path(arguments.data)
    if not path.exists():
        [hint] = difflib.get_close_matches(arguments.data, DATA_SETS, 1) or [", ".join(DATA_SETS)]
        raise ValueError(
            f"There is no file {arguments.data!r}, and no data set of that name. Did you mean {hint}?"
        )
    refuse(arguments, "your own data", "num_clients", "alpha", "data_folder")
    if arguments.test_clients:
        refuse(arguments, "a split by `test_clients`", "test_fraction")
    if is_table(arguments.data):
        return _table(arguments, preprocessing, test_fraction)
    refuse(arguments, "data that is not a table", *_TABLE_FLAGS)
    data = _arrays(path, arguments)
    if arguments.test_clients:
        by_name = {str(client): client for client in data}
        return Task(*data.leave_out(*(by_name.get(name, name) for name in arguments.test_clients)))
    return (
        Task(*data.train_test_split(test_fraction, seed=arguments.split_seed))
        if test_fraction
        else Task(data, None)
    )


def is_table(data: str) -> bool:
    path = Path(data)
    if data in DATA_SETS or not path.exists():
        return False
    return not any(path.glob("[!.]*/")) if path.is_dir() else path.suffix.lower() not in _ARRAY_FILES


def refuse(arguments: argparse.Namespace, case: str, *flags: str) -> None:
    for flag in flags:
        if getattr(arguments, flag) not in (None, []):
            raise ValueError(f"`{flag}` does not apply to {case}.")


def read_preprocessing(path: Path) -> Any:
    try:
        return datasets.TablePreprocessing.from_config(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} does not describe a table's preprocessing: {error}") from None


def _named(arguments: argparse.Namespace) -> Task:
    name = arguments.data
    if name in _STANDARD_TASKS:
        refuse(arguments, name, "num_clients", "alpha")
        create, classes = _STANDARD_TASKS[name]
        spec = baselines.ClientSpec(setting(arguments, "local_epochs"), setting(arguments, "batch_size"))
        task = getattr(getattr(baselines, name), create)(spec, cache_dir=arguments.data_folder)
        return Task(
            task.datasets.train, task.datasets.test, classes and range(classes), None, task.keras_model_fn
        )
    refuse(arguments, name, *{"digits": ["alpha", "data_folder"], "synthetic": ["data_folder"]}.get(name, []))
    given = {"num_clients": arguments.num_clients, "alpha": arguments.alpha, "folder": arguments.data_folder}
    options = {key: value for key, value in given.items() if value is not None}
    train, test = getattr(datasets, name).load_data(**options, seed=arguments.split_seed)
    return Task(train, test, range(10))


def _table(arguments: argparse.Namespace, preprocessing: Any, test_fraction: float) -> Task:
    label = arguments.label or (preprocessing and preprocessing.label)
    if not label:
        raise ValueError("Name the column to predict with `label`.")
    names = ("test_clients", "group", "categorical", "scaling", "max_categories", *READ_OPTIONS)
    train, test, preprocessing = datasets.load_table(
        arguments.data,
        arguments.client,
        label,
        test_fraction=test_fraction,
        preprocessing=preprocessing,
        seed=arguments.split_seed,
        **{name: getattr(arguments, name) for name in names},
    )
    return Task(train, test, preprocessing.classes, preprocessing)


def _arrays(path: Path, arguments: argparse.Namespace) -> ClientData:
    match path.suffix.lower():
        case _ if path.is_dir():
            data = ClientData.from_images(path, arguments.image_size and (arguments.image_size,) * 2)
        case ".npz":
            data = ClientData.from_npz(path, arguments.client or "client")
        case ".json":
            data = ClientData.from_leaf(path)
        case ".h5" | ".hdf5":
            data = ClientData.from_hdf5(path)
        case _:
            data = ClientData.from_sqlite(path)
    if not isinstance(spec := data.element_spec, Mapping):
        return data
    label = arguments.label or next((name for name in ("y", "label") if name in spec), None)
    if label not in spec or len(spec) != 2:
        raise ValueError(
            f"{path} has the arrays {list(spec)}, but needs one input, and one that `label` names."
        )
    [features] = spec.keys() - {label}
    return data.map_arrays(operator.itemgetter(features, label))
