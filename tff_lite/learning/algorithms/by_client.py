"""Evaluation with a row for each client, on that client's own model."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.factory import mapped
from tff_lite.aggregators.randomness import client_keys
from tff_lite.frontend import (
    Value,
    federated_broadcast,
    federated_client_ids,
    federated_computation,
    federated_map,
    federated_stack,
    federated_value,
    federated_zip,
)
from tff_lite.frontend.values import to_value
from tff_lite.learning.algorithms.evaluation import build_local_evaluation
from tff_lite.learning.models import Model, ModelWeights, as_model
from tff_lite.learning.templates import LearningAlgorithmState, LocalTraining, Visit
from tff_lite.learning.templates.model_metrics import pooled_metrics
from tff_lite.learning.templates.weight_split import with_local_layers, with_row
from tff_lite.types import SERVER, ClientStates, at_clients, at_server, infer_type


@dataclasses.dataclass(frozen=True)
class ClientMetrics:
    """Metrics by client and over all of them. A client with no examples has NaN, and counts in no summary.

    Attributes:
        clients: Each client's metrics, by id.
        pooled: The metrics of all the examples together, so larger clients weigh more.
        unweighted: The mean over the clients.
        worst: The worst client's value, for each scalar metric that says which way is better.
        worst_clients: That client's id.
    """

    clients: dict[str, dict[str, Any]]
    pooled: dict[str, Any]
    unweighted: dict[str, Any]
    worst: dict[str, Any]
    worst_clients: dict[str, str]

    def to_dataframe(self) -> Any:
        """A row for each client, then "(pooled)", "(unweighted)" and "(worst)"."""
        import pandas as pd

        summaries = {f"({name})": getattr(self, name) for name in ("pooled", "unweighted", "worst")}
        index = pd.Index([*self.clients, *summaries], name="client")
        return pd.DataFrame([*self.clients.values(), *summaries.values()], index)

    def __str__(self) -> str:
        return self.to_dataframe().to_string()


def build_evaluation_by_client(
    model_fn: Any, fine_tuning_optimizer: Any = None, *, seed: int | None = None
) -> Callable[..., ClientMetrics]:
    """Returns `evaluate(state, clients, fine_tune_on=None)`, which gives `ClientMetrics`.

    `state` is a learning process's state, in which case each client uses its own local layers, or
    `ModelWeights`. `clients` is a batched `ClientData`, a mapping from ids to data, or a list of data.
    With a `fine_tuning_optimizer`, each client first trains a copy on its data in `fine_tune_on`.
    """
    model = as_model(model_fn)
    tuning = None if fine_tuning_optimizer is None else LocalTraining(model, fine_tuning_optimizer, seed=seed)
    local, computations = build_local_evaluation(model), {}

    def evaluate(state: Any, clients: Any, fine_tune_on: Any = None) -> ClientMetrics:
        if (tuning is None) != (fine_tune_on is None):
            raise TypeError("Give `fine_tune_on` if, and only if, there is a `fine_tuning_optimizer`.")
        weights, table = _weights_and_table(state)
        if (table_type := infer_type(table)) not in computations:
            computations[table_type] = _by_client(model, local, table_type, tuning)
        data = [_by_id(clients)]
        if tuning:
            data.append(_matching(fine_tune_on, data[0]))
        return _summarized(model, *computations[table_type](weights, table, *data))

    return evaluate


def client_model_weights(state: LearningAlgorithmState, client_id: Any) -> ModelWeights:
    """One client's whole model: the shared weights, with its own local layers if it has trained any."""
    weights, table = _weights_and_table(state)
    has_own = isinstance(table, ClientStates) and str(client_id) in table.rows
    return with_row(weights, table[client_id] if has_own else {})


def _weights_and_table(state: Any) -> tuple[Any, Any]:
    if not hasattr(state, "global_model_weights"):
        return state, ()
    work = state.client_work
    return state.global_model_weights, work.get("local_layers", ()) if isinstance(work, Mapping) else ()


def _by_id(clients: Any) -> Any:
    if hasattr(clients, "client_ids"):
        return {client_id: clients[client_id] for client_id in clients.client_ids}
    return (
        {str(key): data for key, data in clients.items()} if isinstance(clients, Mapping) else list(clients)
    )


def _matching(others: Any, clients: Any) -> Any:
    """Lines up `others` with `clients`: by id if both have ids, and otherwise by position."""
    others, has_ids = _by_id(others), isinstance(clients, dict)
    ids = list(clients) if has_ids else [getattr(data, "client_id", None) for data in clients]
    if isinstance(others, list) and all(getattr(data, "client_id", None) for data in others):
        others = {data.client_id: data for data in others}
    if isinstance(others, list) or None in ids:
        return others
    if missing := [client_id for client_id in ids if client_id not in others]:
        raise ValueError(f"`fine_tune_on` has no data for the clients {missing[:5]}.")
    return [others[client_id] for client_id in ids]


def _by_client(model: Model, local: Any, table_type: Any, tuning: LocalTraining | None) -> Any:
    weights_type, data_type = local.type_signature.parameter

    def by_client(weights: Value, table: Value, data: Value, *fine_tune_on: Value) -> Value:
        own = with_local_layers(federated_broadcast(weights), table)
        if tuning:
            keys = client_keys(federated_value(tuning.first_key, SERVER))
            own = federated_map(_fine_tuned(tuning), (own, keys, *fine_tune_on))
        states, sizes = federated_map(local, (own, data))
        rows = federated_stack((federated_client_ids(), sizes, mapped(model.finalize_metrics, states)))
        return federated_zip((*rows, pooled_metrics(model, states)))

    data_types = [at_clients(data_type)] * (2 if tuning else 1)
    return federated_computation(by_client, at_server(weights_type), at_server(table_type), *data_types)


def _fine_tuned(tuning: LocalTraining) -> Any:
    if tuning.schedule is not None:
        raise ValueError("`fine_tuning_optimizer` cannot have a schedule, since schedules follow rounds.")

    @federated_computation
    def fine_tuned(weights: Value, key: Value, data: Value) -> Value:
        return tuning.run(to_value(Visit(weights, OrderedDict(), key, (), ())), data).weights

    return fine_tuned


def _summarized(model: Model, ids: Any, sizes: np.ndarray, columns: Any, pooled: Any) -> ClientMetrics:
    ids, present = [client_id.decode() for client_id in ids], np.flatnonzero(sizes)
    if not present.size:
        raise ValueError(f"There is nothing to evaluate: none of the {len(ids)} clients has an example.")
    flat = tf.nest.flatten(columns)
    for column in flat:
        if column.dtype.kind == "f":
            column[sizes == 0] = np.nan
    clients = {
        client_id: {name: _row(column, i) for name, column in columns.items()}
        for i, client_id in enumerate(ids)
    }
    if len(clients) < len(ids):
        raise ValueError("`clients` holds the same id more than once.")
    worst_clients = {
        name: ids[present[np.argmax(sign * column[present])]]
        for name, column in columns.items()
        if np.ndim(column) == 1 and (sign := badness(model, name))
    }
    return ClientMetrics(
        clients,
        dict(pooled),
        dict(tf.nest.map_structure(lambda column: column[present].mean(0), columns)),
        {name: clients[client_id][name] for name, client_id in worst_clients.items()},
        worst_clients,
    )


def _row(column: Any, index: int) -> Any:
    return (
        column[index] if isinstance(column, np.ndarray) else tf.nest.map_structure(lambda c: c[index], column)
    )


def badness(model: Model, name: str) -> int:
    """1 if a higher value is worse, -1 if it is better, and 0 if nothing says."""
    finalizers = model.metric_finalizers()
    metric = getattr(finalizers.get(name), "metric", None) if isinstance(finalizers, Mapping) else None
    if direction := getattr(metric, "_direction", None):
        return -1 if direction == "up" else 1
    return 1 if "loss" in name or "error" in name else -1 if "accuracy" in name else 0
