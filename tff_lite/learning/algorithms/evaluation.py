"""Evaluating a model on the clients' data."""

from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators import SumFactory
from tff_lite.aggregators.factory import mapped, nothing
from tff_lite.frontend import (
    Value,
    federated_computation,
    federated_map,
    federated_value,
    federated_zip,
    sequence_reduce,
    tf_computation,
)
from tff_lite.learning.models import Model, ModelWeights, as_model
from tff_lite.learning.templates import (
    ClientResult,
    ClientWorkProcess,
    LearningProcess,
    build_broadcast_process,
    build_identity_finalizer,
    compose_learning_process,
)
from tff_lite.learning.templates.model_metrics import merged_metrics, pooled_metrics
from tff_lite.templates import AggregationProcess, MeasuredProcessOutput
from tff_lite.types import CLIENTS, SERVER, SequenceType, at_clients, at_server, infer_type, to_type


def build_local_evaluation(model_fn: Any, model_weights_type: Any = None, batch_type: Any = None) -> Any:
    """A computation from weights and one dataset to `local_outputs` (metric state) and `num_examples`."""
    model = as_model(model_fn)

    @tf_computation
    def evaluate_batch(so_far: Any, weights: Any, batch: Any) -> OrderedDict[str, Any]:
        forward = model.forward(weights, batch, training=False, seed=tf.zeros([2], tf.int64))
        return OrderedDict(
            local_outputs=model.update_metrics(so_far["local_outputs"], forward),
            num_examples=so_far["num_examples"] + forward.num_examples,
        )

    weights_type = infer_type(model.initial_weights) if model_weights_type is None else model_weights_type

    @federated_computation(weights_type, SequenceType(model.input_spec if batch_type is None else batch_type))
    def evaluate(incoming_model_weights: Value, dataset: Value) -> Value:
        start = OrderedDict(local_outputs=model.initial_metrics(), num_examples=np.int64(0))
        weights = ModelWeights(*map(tuple, incoming_model_weights))
        return sequence_reduce(
            dataset,
            start,
            federated_computation(lambda so_far, batch: evaluate_batch(so_far, weights, batch)),
        )

    return evaluate


def build_federated_evaluation(
    model_fn: Any, broadcast_process: Any = None, metrics_aggregator: Any = None
) -> Any:
    """A stateless computation from (server_model_weights, federated_dataset) to `{"eval": metrics}`."""
    model = as_model(model_fn)
    local = build_local_evaluation(model)
    weights_type, data_type = local.type_signature.parameter
    distributor = broadcast_process or build_broadcast_process(weights_type)

    @federated_computation(at_server(weights_type), at_clients(data_type))
    def evaluate(server_model_weights: Value, federated_dataset: Value) -> Value:
        weights = distributor.next(distributor.initialize(), server_model_weights).result
        states = federated_map(local, (weights, federated_dataset)).local_outputs
        return federated_zip(OrderedDict(eval=pooled_metrics(model, states, metrics_aggregator)))

    return evaluate


def build_fed_eval(
    model_fn: Any, model_distributor: Any = None, metrics_aggregation_process: Any = None
) -> LearningProcess:
    """A process that evaluates the weights in its state; put them there with `set_model_weights`.

    Its `metrics["client_work"]["eval"]` holds `current_round_metrics`, and `total_rounds_metrics` over
    every round so far. A `metrics_aggregation_process` must give those two as its result.
    """
    model = as_model(model_fn)
    weights, local = model.initial_weights, build_local_evaluation(model)
    weights_type, data_type = local.type_signature.parameter
    totals = metrics_aggregation_process or _running_totals(model)

    @federated_computation(totals.state_type, at_clients(weights_type), at_clients(data_type))
    def next_fn(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        output = totals.next(state, federated_map(local, (weights, client_data)).local_outputs)
        metrics = OrderedDict(current_round_metrics=output.result[0], total_rounds_metrics=output.result[1])
        return MeasuredProcessOutput(
            output.state,
            federated_value(ClientResult((), ()), CLIENTS),
            federated_zip(OrderedDict(eval=metrics)),
        )

    return compose_learning_process(
        lambda: weights,
        model_distributor or build_broadcast_process(weights_type),
        ClientWorkProcess(totals.initialize, next_fn),
        SumFactory().create(to_type(())),
        build_identity_finalizer(weights_type),
    )


def _running_totals(model: Model) -> AggregationProcess:
    initialize = federated_computation(lambda: federated_value(model.initial_metrics(), SERVER))
    state_type = initialize.type_signature.result

    @federated_computation(state_type, at_clients(state_type.member))
    def next_fn(total: Value, states: Value) -> MeasuredProcessOutput:
        current = merged_metrics(model, states)
        total = mapped(model.merge_metrics, total, current)
        results = [mapped(model.finalize_metrics, state) for state in (current, total)]
        return MeasuredProcessOutput(total, federated_zip(results), nothing())

    return AggregationProcess(initialize, next_fn)
