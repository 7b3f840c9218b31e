"""`tff-lite train`."""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from tff_lite import aggregators, learning
from tff_lite.cli import models, reports, tasks
from tff_lite.cli.arguments import DATA_SETS
from tff_lite.cli.tasks import Task, setting
from tff_lite.learning import optimizers
from tff_lite.simulation.fitting.evaluation import evaluate
from tff_lite.simulation.fitting.fit import fit
from tff_lite.simulation.fitting.folders import RunFolder
from tff_lite.simulation.fitting.history import History
from tff_lite.simulation.fitting.privacy import Privacy

_TEST_FRACTION = _VALIDATION_FRACTION = 0.2
_PASSED_ON = ("algorithm", "patience", "dropout_rate", "quorum", "seed", "resume", "checkpoint_every")


def run(arguments: argparse.Namespace) -> None:
    if arguments.output:
        RunFolder(arguments.output, arguments.resume)  # Refuses a folder in use before the data loads.
    elif arguments.resume:
        raise ValueError("`resume` needs `output`, the folder of the run to continue.")
    privacy = _privacy(arguments)
    keras.utils.set_random_seed(arguments.seed)
    saved, preprocessing = models.load(arguments)
    if privacy and preprocessing is None and tasks.is_table(arguments.data):
        raise ValueError(
            "A table's exact means and vocabularies are not private. State public ones in a JSON file, "
            'such as {"label": "y", "classes": [0, 1], "numeric": {"age": [50, 15]}}, '
            "and give it to `preprocessing`."
        )
    usual_fraction = 0.0 if privacy else _TEST_FRACTION
    task = tasks.load_task(
        arguments,
        preprocessing,
        usual_fraction if arguments.test_fraction is None else arguments.test_fraction,
    )
    model = saved or models.built_in(arguments, task, may_read_labels=not privacy)
    _set_optimizer(model, arguments, is_its_own=bool(saved or task.standard_model) or model.loss == "mse")

    train, validation = task.train, task.test
    if arguments.patience:  # The held-out data must not choose the round that it then scores.
        train, validation = train.train_test_split(_VALIDATION_FRACTION, seed=arguments.split_seed)
    steps = (
        {}
        if train.is_batched
        else {name: setting(arguments, name) for name in ("batch_size", "local_epochs")}
    )
    if arguments.baselines and task.test is None:
        raise ValueError("`baselines` needs held-out data. Give `test_fraction` or `test_clients`.")
    with _results_folder(arguments) as folder:
        history = fit(
            model,
            train,
            setting(arguments, "rounds"),
            arguments.clients_per_round or min(setting(arguments, "clients_per_round"), len(train)),
            algorithm_options=_algorithm_options(arguments),
            server_optimizer=_server_optimizer(arguments),
            aggregator=_aggregator(arguments.aggregator),
            validation_data=validation,
            validation_freq=setting(arguments, "validation_freq"),
            privacy=privacy,
            folder=folder,
            **steps,
            **{name: getattr(arguments, name) for name in _PASSED_ON},
        )
        _report(model, task, history, folder, arguments.baselines)


def _report(model: keras.Model, task: Task, history: History, folder: Path, with_baselines: bool) -> None:
    models.save(model, task.preprocessing, folder / "model.keras")
    if history.rows:
        history.plot(folder / "history.png")
    if task.test:
        table = reports.client_table(evaluate(model, task.test))
        reports.write(table, folder / "clients.csv")
        reports.show("Held-out data", table, summaries=3)
    if with_baselines:
        table = history.baselines(task.test)
        table.loc["(unweighted)"] = table.mean()
        reports.write(table, folder / "baselines.csv")
        reports.show("Beside training on the pooled data, and each client alone", table, summaries=1)
    print(f"\nSaved {folder / 'model.keras'}, with metrics and a plot beside it.")


@contextlib.contextmanager
def _results_folder(arguments: argparse.Namespace) -> Iterator[Path]:
    folder = arguments.output.expanduser() if arguments.output else _new_folder(arguments.data)
    try:
        yield folder
    except KeyboardInterrupt as interruption:
        interruption.add_note(f"To continue, run the same command with: --output {folder} --resume")
        raise
    finally:
        if not arguments.output and not any(folder.iterdir()):
            folder.rmdir()


def _new_folder(data: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{Path(data).resolve().stem}-{number}")).mkdir()
            break
    return folder


def _privacy(arguments: argparse.Namespace) -> Privacy | None:
    """A named data set's held-out side is public, and clients that the user holds out are not protected."""
    if not (arguments.epsilon or arguments.noise_multiplier):
        tasks.refuse(arguments, "a run without `epsilon` or `noise_multiplier`", "delta", "clip")
        return None
    tasks.refuse(arguments, "a private run, as it would choose a round by data without noise", "patience")
    is_public = arguments.data in DATA_SETS or bool(arguments.test_clients)
    if arguments.test_fraction and not (is_public or arguments.release_metrics):
        raise ValueError(
            "Scores on held-out rows have no noise. Leave out `test_fraction`, or add `release_metrics`."
        )
    if arguments.baselines and not (arguments.data in DATA_SETS or arguments.release_metrics):
        raise ValueError("`baselines` train without noise. Leave it out, or add `release_metrics`.")
    given = ("epsilon", "delta", "clip", "noise_multiplier", "release_metrics")
    return Privacy(public_validation=is_public, **{name: getattr(arguments, name) for name in given})


def _set_optimizer(model: keras.Model, arguments: argparse.Namespace, *, is_its_own: bool) -> None:
    """A model that came with an optimizer keeps whatever the flags do not replace."""
    if arguments.optimizer == "adam":
        optimizer = keras.optimizers.Adam(arguments.learning_rate or 0.001)
    elif arguments.optimizer or not is_its_own:
        optimizer = keras.optimizers.SGD(setting(arguments, "learning_rate"))
    elif arguments.learning_rate:
        config = model.optimizer.get_config() | {"learning_rate": arguments.learning_rate}
        optimizer = type(model.optimizer).from_config(config)
    else:
        return
    model.compile(**model._compile_config.config | {"optimizer": optimizer})


def _server_optimizer(arguments: argparse.Namespace) -> Any:
    if arguments.server_optimizer != "sgd":
        tasks.refuse(arguments, f"a server that runs {arguments.server_optimizer}", "server_momentum")
        return getattr(optimizers, f"build_{arguments.server_optimizer}")(
            arguments.server_learning_rate or 0.01
        )
    takes_gradients = arguments.algorithm == "fed_sgd"
    rate = arguments.server_learning_rate or (setting(arguments, "learning_rate") if takes_gradients else 1.0)
    return optimizers.build_sgdm(rate, setting(arguments, "server_momentum") or None)


def _algorithm_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.algorithm == "fed_prox":
        return {"proximal_strength": arguments.proximal_strength or 0.01}
    tasks.refuse(arguments, arguments.algorithm, "proximal_strength")
    return {"allow_duplicates": arguments.allow_duplicates} if arguments.algorithm == "dp_sgd" else {}


def _aggregator(name: str) -> Any:
    makers: dict[str, Callable[[], Any]] = {
        "mean": lambda: None,
        "robust": learning.robust_aggregator,
        "compressed": learning.compression_aggregator,
        "secure": learning.secure_aggregator,
        "median": aggregators.MedianFactory,
        "trimmed_mean": aggregators.TrimmedMeanFactory,
        "krum": lambda: aggregators.KrumFactory(num_byzantine=1),
    }
    return makers[name]()
