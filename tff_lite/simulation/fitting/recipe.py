"""The parts of a run, put together and checked before anything trains."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer
from tff_lite.aggregators.factory import checked_factory
from tff_lite.learning.models import Model
from tff_lite.learning.templates import LearningProcess
from tff_lite.simulation.datasets.client_data import ClientData
from tff_lite.simulation.fitting import builders, inputs
from tff_lite.simulation.fitting.cohorts import Cohorts
from tff_lite.simulation.fitting.privacy import Accountant, Privacy, protect_clients, protect_records


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides a round.

    Attributes:
        optimizers: The clients' and the server's.
        plain_data: The clients, batched as FedAvg takes them.
        data: The same, as this algorithm takes them.
    """

    model: Model
    metric_names: list[str]
    optimizers: tuple[Any, Any]
    process: LearningProcess
    plain_data: ClientData
    data: ClientData
    cohorts: Cohorts
    quorum: int
    accountant: Accountant | None
    seed: int

    def train(self, state: Any, round_num: int) -> tuple[Any, dict[str, Any]]:
        """Below the quorum no client trains, and the state stays as it is."""
        positions, dropped = self.cohorts.draw(round_num)
        dropouts = {"dropped_out": dropped} if self.cohorts.dropout_rate else {}
        if len(positions) < self.quorum:
            return state, {"cohort": {"used": 0, "left_out": len(positions), "skipped": 1}, **dropouts}
        data = self.data.for_round(round_num, self.seed)
        state, metrics = self.process.next(state, [data[data.client_ids[i]] for i in positions])
        return state, {**(metrics if isinstance(metrics, Mapping) else {"metrics": metrics}), **dropouts}

    def __str__(self) -> str:
        about = "about " if self.cohorts.sampling == "poisson" else ""
        share = "all in each" if self.cohorts.size == len(self.data) else f"{about}{self.cohorts.size:,g} a"
        return f"{len(self.data):,} clients, {share} round"


def make_recipe(
    keras_model: keras.Model,
    data: ClientData,
    rounds: int,
    *,
    seed: int,
    clients_per_round: Any,
    batch_size: int | None,
    local_epochs: int | None,
    class_weight: Mapping[int, float] | None,
    algorithm: Any,
    algorithm_options: Mapping[str, Any] | None,
    server_optimizer: Any,
    aggregator: Any,
    dropout_rate: float,
    quorum: int,
    privacy: Privacy | None,
) -> Recipe:
    """The arguments are `fit`'s."""
    algorithm, options = builders.unwrapped(algorithm, algorithm_options)
    if "model_aggregator" in options:
        if aggregator is not None:
            raise ValueError(
                "The algorithm already has a `model_aggregator`. Leave out that or `aggregator`."
            )
        aggregator = options.pop("model_aggregator")
    is_private = aggregator is not None and checked_factory(aggregator, "aggregator").is_private
    if not isinstance(privacy, Privacy | None):
        raise TypeError(f"`privacy` must be a tff.simulation.Privacy, but is {privacy!r}.")
    batches = trained_on = inputs.training_batches(data, batch_size, local_epochs)
    quorum, accountant = checked_integer(quorum, "quorum", 1), None
    size = len(data) if clients_per_round is None else clients_per_round
    cohorts = Cohorts(len(data), size, "poisson" if is_private else "uniform", dropout_rate, seed)

    if getattr(algorithm, "__name__", algorithm) in ("dp_sgd", "build_dp_sgd"):
        if is_private:
            raise ValueError(
                "`fit` accounts for DP-SGD or for a private `aggregator`, but not for both at once."
            )
        if data.is_batched and "batch_size" not in options:
            raise ValueError(
                "DP-SGD draws its own batches. Give it data that is not batched, and `batch_size`."
            )
        # It needs each record once, so the epochs are its to run.
        trained_on = data if data.is_batched else data.batch(batch_size or inputs.BATCH_SIZE)
        options = {"batch_size": batch_size or inputs.BATCH_SIZE, "epochs": local_epochs or 1, **options}
        accountant, options = protect_records(privacy or Privacy(), data, options, rounds)
    elif privacy or is_private:
        if quorum > 1:
            raise ValueError(
                "`quorum` would reveal how many clients came. A private run never skips a round."
            )
        privacy, quorum = privacy or Privacy(), 0
        accountant, aggregator, size = protect_clients(
            privacy, aggregator, clients_per_round, len(data), rounds
        )
        sampling_seed = privacy.seed if accountant.sampling == "poisson" else seed
        cohorts = Cohorts(len(data), size, accountant.sampling, dropout_rate, sampling_seed)
    if aggregator is not None:
        quorum = max(quorum, aggregator.min_clients)
    if quorum > size:
        raise ValueError(f"`quorum` and the aggregator need {quorum} clients, but a round has only {size}.")

    model = inputs.federated_model(keras_model, trained_on, class_weight)
    process = builders.build_process(
        builders.find_builder(algorithm, aggregator),
        model,
        options,
        optimizer=keras_model.optimizer,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
        seed=seed,
        population=len(data),
    )
    if accountant is None and "dp_query_metrics" in str(process.next.type_signature.result):
        raise ValueError(
            "The builder hides a private aggregator. Pass it as `aggregator`, so that `fit` samples for it."
        )
    return Recipe(
        model,
        _scalar_metrics(model),
        (keras_model.optimizer, server_optimizer),
        process,
        batches,
        trained_on,
        cohorts,
        quorum,
        accountant,
        seed,
    )


def _scalar_metrics(model: Model) -> list[str]:
    metrics = model.finalize_metrics(tf.nest.map_structure(tf.constant, model.initial_metrics()))
    scalars = [name for name, value in metrics.items() if tf.is_tensor(value) and not value.shape.rank]
    return sorted((name for name in scalars if not name.startswith("num_")), key=lambda name: name != "loss")
