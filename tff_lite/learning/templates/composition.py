"""Joins a distributor, client work, an aggregator and a finalizer into a learning process."""

from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.encoding.payload import encoded_bytes
from tff_lite.aggregators.factory import mapped
from tff_lite.frontend import (
    Value,
    federated_among,
    federated_computation,
    federated_sum,
    federated_value,
    federated_zip,
)
from tff_lite.learning.templates.finalizers import either
from tff_lite.learning.templates.processes import (
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
)
from tff_lite.local.packing import regular_bytes
from tff_lite.templates import AggregationProcess
from tff_lite.types import CLIENTS, SERVER, Type, is_valid_weight


def compose_learning_process(
    initial_model_weights_fn: Any,
    model_weights_distributor: DistributionProcess,
    client_work: ClientWorkProcess,
    model_update_aggregator: AggregationProcess,
    model_finalizer: FinalizerProcess,
) -> LearningProcess:
    """Each round distributes the weights, runs the client work, aggregates its updates and applies them.

    Besides each part's measurements, the metrics hold `cohort` (clients `used` and `left_out`, and
    whether the round was `skipped`) and `bytes` (those broadcast and those uploaded).
    A round with no usable client changes neither the model nor the finalizer's state, unless the
    aggregator is private: then nothing but its noised result may steer the model.
    """
    distributor, aggregator, finalizer = model_weights_distributor, model_update_aggregator, model_finalizer
    parts = {
        "model_weights_distributor": (distributor, DistributionProcess),
        "client_work": (client_work, ClientWorkProcess),
        "model_update_aggregator": (aggregator, AggregationProcess),
        "model_finalizer": (finalizer, FinalizerProcess),
    }
    for name, (part, kind) in parts.items():
        if not isinstance(part, kind):
            raise TypeError(f"`{name}` must be a {kind.__name__}, but got a {type(part).__name__}.")
    if client_work.has_update_hook and aggregator.is_secure:
        raise ValueError(
            "`update_hook` sees each client's update, which secure aggregation is there to hide. "
            "Use one or the other."
        )

    @federated_computation
    def initialize() -> Value:
        weights = federated_value(initial_model_weights_fn(), SERVER)
        return federated_zip(
            LearningAlgorithmState(weights, *(part.initialize() for part, _ in parts.values()))
        )

    def count_clients(everyone: tf.Tensor, used: tf.Tensor) -> OrderedDict[str, tf.Tensor]:
        skipped = tf.equal(used, 0) & (not aggregator.is_private)
        return OrderedDict(used=used, left_out=everyone - used, skipped=tf.cast(skipped, tf.int32))

    @federated_computation(initialize.type_signature.result, client_work.next.type_signature.parameter[2])
    def next_fn(state: Value, client_data: Value) -> LearningProcessOutput:
        weights = state.global_model_weights
        sent = getattr(distributor, "counted_next", distributor.next)(state.distributor, weights)
        worked = client_work.next(state.client_work, sent.result, client_data)
        update, weight = worked.result
        arguments = (update, weight) if aggregator.is_weighted else (update,)
        usable = (
            mapped(_is_usable, weight)
            if is_valid_weight(weight.type_signature.member)
            else federated_value(True, CLIENTS)
        )
        aggregated = federated_among(usable, aggregator.next, state.aggregator, *arguments)
        one = federated_value(np.int64(1), CLIENTS)
        cohort = mapped(count_clients, federated_sum(one), federated_among(usable, federated_sum, one))

        # The exact number of clients must not steer a private model.
        used = federated_value(np.int64(1), SERVER) if aggregator.is_private else cohort.used
        work_state, step = client_work.receive(worked.state, weights, aggregated.result, used)
        finalized = finalizer.next(state.finalizer, weights, step)
        settled = client_work.settle(finalized.result, aggregated.result)
        weights, finalizer_state = mapped(
            _unless_skipped,
            cohort.skipped,
            federated_zip((settled, finalized.state)),
            federated_zip((weights, finalizer.skip(state.finalizer))),
        )

        new_state = LearningAlgorithmState(weights, sent.state, work_state, aggregated.state, finalizer_state)
        metrics = OrderedDict(
            distributor=sent.measurements,
            client_work=worked.measurements,
            aggregator=aggregated.measurements,
            finalizer=finalized.measurements,
            cohort=cohort,
            bytes=_bytes_sent(
                cohort,
                weights,
                sent.measurements,
                client_work.also_broadcast,
                update,
                aggregated.measurements,
            ),
        )
        return LearningProcessOutput(federated_zip(new_state), federated_zip(metrics))

    state_type = next_fn.type_signature.parameter.state.member

    @federated_computation(state_type)
    def get_hparams(state: Value) -> OrderedDict[str, Value]:
        return OrderedDict(
            client_work=client_work.get_hparams(state.client_work),
            finalizer=finalizer.get_hparams(state.finalizer),
        )

    @federated_computation(state_type, get_hparams.type_signature.result)
    def set_hparams(state: Value, hparams: Value) -> LearningAlgorithmState:
        return LearningAlgorithmState(*state)._replace(
            client_work=client_work.set_hparams(state.client_work, hparams.client_work),
            finalizer=finalizer.set_hparams(state.finalizer, hparams.finalizer),
        )

    return LearningProcess(
        initialize,
        next_fn,
        federated_computation(lambda state: state.global_model_weights, state_type),
        federated_computation(
            lambda state, weights: LearningAlgorithmState(*state)._replace(global_model_weights=weights),
            state_type,
            state_type.global_model_weights,
        ),
        get_hparams_fn=get_hparams,
        set_hparams_fn=set_hparams,
    )


def _is_usable(weight: tf.Tensor) -> tf.Tensor:
    return weight > 0


def _unless_skipped(skipped: tf.Tensor, new: Any, old: Any) -> Any:
    return either(skipped > 0, old, new)


def _bytes_sent(
    cohort: Value, weights: Value, sent: Value, also_sent: Type, update: Value, aggregated: Value
) -> Value:
    """An encoder has measured its payload; anything else is as large as its type says."""

    def size(encoded: Value | None, value: Value) -> Value:
        plain = np.int64(regular_bytes(value.type_signature.leaf_types))
        return federated_value(plain, SERVER) if encoded is None else encoded

    down, up = encoded_bytes(sent), encoded_bytes(aggregated)

    def count_bytes(clients: Any, each_down: tf.Tensor, upload: tf.Tensor) -> OrderedDict[str, tf.Tensor]:
        each_down += regular_bytes(also_sent.leaf_types)
        broadcast = each_down * (clients["used"] + clients["left_out"])
        return OrderedDict(broadcast=broadcast, upload=upload * clients["used"] if up is None else upload)

    return mapped(count_bytes, cohort, size(down, weights), size(up, update))
