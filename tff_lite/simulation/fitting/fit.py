"""`fit`: from a compiled Keras model and clients' data to a trained model."""

import contextlib
import math
import random
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras

from tff_lite.aggregators.checks import checked_integer
from tff_lite.frontend.contexts import current_context
from tff_lite.learning.models import ModelWeights
from tff_lite.program import GroupingReleaseManager, ReleaseManager
from tff_lite.program.files import PathLike
from tff_lite.program.waiting import wait_for
from tff_lite.simulation.fitting import baselines, inputs
from tff_lite.simulation.fitting.folders import RunFolder
from tff_lite.simulation.fitting.history import History
from tff_lite.simulation.fitting.privacy import Privacy
from tff_lite.simulation.fitting.progress import Progress
from tff_lite.simulation.fitting.recipe import Recipe, make_recipe
from tff_lite.simulation.fitting.rows import Row
from tff_lite.simulation.fitting.run import Run, Validation
from tff_lite.simulation.fitting.settings import describe_model


def fit(
    model: keras.Model,
    data: Any,
    rounds: int,
    clients_per_round: int | None = None,
    *,
    batch_size: int | None = None,
    local_epochs: int | None = None,
    class_weight: Mapping[int, float] | None = None,
    algorithm: str | Callable[..., Any] = "fed_avg",
    algorithm_options: Mapping[str, Any] | None = None,
    server_optimizer: Any = None,
    aggregator: Any = None,
    validation_data: Any = None,
    validation_freq: int = 1,
    patience: int | None = None,
    monitor: str = "val_loss",
    monitor_mode: str = "auto",
    dropout_rate: float = 0.0,
    quorum: int = 1,
    privacy: Privacy | None = None,
    seed: int | None = None,
    folder: PathLike | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
    metrics_managers: Iterable[ReleaseManager] = (),
    verbose: bool = True,
) -> History:
    """Trains a compiled model federatedly, and leaves the weights in it, also after Ctrl-C.

    Args:
        model: Its loss and metrics are used, and its optimizer is the clients'.
        data: A `ClientData` or `{client id: (x, y)}`. Unless it is batched, it is shuffled and batched here.
        rounds: The round to end at.
        clients_per_round: How many are drawn for each round; by default all.
        batch_size, local_epochs: For data that is not batched; by default 32 and 1.
        class_weight: As in Keras.
        algorithm: A builder, or "fed_avg", "fed_prox", "fed_sgd", "fed_nova", "mime_lite",
            "scaffold" or "dp_sgd".
        algorithm_options: More keywords for the builder, such as `proximal_strength` or `local_layers`.
        server_optimizer: By default SGD at rate 1, which adopts the clients' mean model.
        aggregator: An aggregation factory; by default the mean, weighted by examples.
        validation_data: Anything that `evaluate` takes. It is scored every `validation_freq` rounds,
            and at the last.
        patience: Stops after this many rounds without a better `monitor`, and keeps the best round.
        monitor_mode: "min" or "max", for a metric whose name does not tell which is better.
        dropout_rate: The chance that a client who was drawn never reports.
        quorum: A round in which fewer clients report is skipped.
        privacy: A budget. See `Privacy`.
        seed: Decides cohorts, dropouts, shuffles and random layers; by default it follows
            `keras.utils.set_random_seed`. It never decides the noise or the secret cohorts of a private run.
        folder: A new or empty folder for checkpoints, `metrics.csv` and TensorBoard's files.
        resume: Continues the run in `folder`, if there is one. Only `rounds` may have changed.
        checkpoint_every: In rounds. By default, every ten seconds or as often as costs 2% of the time.
        metrics_managers: Each gets every round's row.
        verbose: Whether to show progress.
    """
    checked_integer(rounds, "rounds", 1)
    if folder is None and (resume or checkpoint_every is not None):
        raise ValueError("`resume` and `checkpoint_every` need a `folder`.")
    if checkpoint_every is not None:
        checked_integer(checkpoint_every, "checkpoint_every", 1)
    store = None if folder is None else RunFolder(folder, resume)
    if seed is None:
        seed = store.stored["seed"] if store and store.stored else random.getrandbits(32)
    settings: dict[str, Any] = {
        "seed": checked_integer(seed, "seed", 0),
        "clients_per_round": clients_per_round,
        "batch_size": batch_size,
        "local_epochs": local_epochs,
        "class_weight": class_weight,
        "algorithm": algorithm,
        "algorithm_options": algorithm_options,
        "server_optimizer": server_optimizer,
        "aggregator": aggregator,
        "dropout_rate": dropout_rate,
        "quorum": quorum,
        "privacy": privacy,
    }
    data, managers = inputs.as_client_data(data, "data"), list(metrics_managers)
    everyone = GroupingReleaseManager(managers)
    recipe = make_recipe(model, data, rounds, **settings)
    held_out = (
        None if validation_data is None else inputs.evaluation_batches(validation_data, "validation_data")
    )
    validation = Validation(held_out, validation_freq, patience, monitor, monitor_mode)
    validation.check(recipe)
    if recipe.accountant:
        recipe.accountant.privacy.check_run(
            data, validates=held_out is not None, keeps_best=patience is not None
        )

    with contextlib.ExitStack() as stack:
        if store:
            stack.enter_context(store.open(_all_settings(settings, model, recipe, validation)))
        run = Run(recipe, validation, store)
        if run.latest.round > rounds:
            raise ValueError(
                f"`rounds` is {rounds}, but the run in {folder} is already at round {run.latest.round}."
            )
        sinks = [stack.enter_context(store.metrics_writer(run.latest.rows))] if store else []
        if managers:
            sinks.append(lambda row: wait_for(everyone.release(row, row["round"])))
        first_weights = None if run.latest.round else recipe.model.initial_weights
        if verbose:
            _announce(recipe, run.latest.round)
        try:
            _train(recipe, run, rounds, checkpoint_every, sinks, verbose)
        finally:
            kept_round, state = run.latest.kept
            _weights(recipe, state).assign_weights_to(model)

    def compare(test_data: Any, baseline_rounds: int | None) -> Any:
        start = first_weights or _weights(recipe, store and store.load(run.latest, 0).state)
        turns = math.ceil(kept_round * recipe.cohorts.size / len(data) * (1 - dropout_rate))
        return baselines.compare(
            recipe, start, state, test_data, turns if baseline_rounds is None else baseline_rounds
        )

    history = History(
        run.latest.rows, recipe.metric_names, kept_round, run.stopped_by, recipe.process, state, compare
    )
    _conclude(history, rounds, monitor if patience else None, verbose)
    return history


def _all_settings(
    given: dict[str, Any], model: keras.Model, recipe: Recipe, validation: Validation
) -> dict[str, Any]:
    """Causes come before their effects, as the first setting that differs is the one named."""
    return {
        **given,
        "noise_for_these_rounds": recipe.accountant and recipe.accountant.noise_multiplier,
        **{name: value for name, value in vars(validation).items() if name != "data"},
        "data": recipe.data.fingerprint(),
        "validation_data": validation.data and validation.data.fingerprint(),
        **describe_model(model),
    }


def _train(
    recipe: Recipe,
    run: Run,
    rounds: int,
    checkpoint_every: int | None,
    sinks: list[Callable[[Row], None]],
    verbose: bool,
) -> None:
    progress = Progress(run.latest.round, rounds, recipe.metric_names, verbose)
    try:
        for row in run.rounds(rounds, checkpoint_every):
            for sink in *sinks, progress.update:
                sink(row)
    finally:
        progress.close()
        run.save(run.latest)


def _weights(recipe: Recipe, state: Any) -> ModelWeights:
    return ModelWeights.from_tff_result(recipe.process.get_model_weights(state))


def _announce(recipe: Recipe, done: int) -> None:
    start = f"Resuming after round {done}" if done else "Training"
    print(f"{start} on {recipe}. Devices: {current_context().describe()}.", flush=True)
    if recipe.accountant:
        print(recipe.accountant, flush=True)


def _conclude(history: History, rounds: int, monitor: str | None, verbose: bool) -> None:
    done = len(history.rows)
    if history.stopped_by == "privacy":
        warnings.warn(
            f"Stopped after round {done} of {rounds}: the next would pass the privacy budget.", stacklevel=3
        )
    if diverged := sum(row.get("left_out_non_finite", 0) for row in history.rows):
        warnings.warn(
            f"{diverged:,} updates were not finite, and were left out. "
            "Lower the learning rate, or look for NaN in the data.",
            stacklevel=3,
        )
    if skipped := sum(row.get("skipped", 0) for row in history.rows):
        warnings.warn(
            f"{skipped:,} of {done:,} rounds were skipped for want of usable clients.", stacklevel=3
        )
    if verbose and monitor:
        print(f"Kept round {history.round} of {done}, which has the best {monitor}.")
