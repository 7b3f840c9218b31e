"""Turns a `LocalTraining` into client work, with what every algorithm needs around it."""

import enum
from collections import OrderedDict
from typing import Any, NamedTuple, Unpack

import tensorflow as tf

from tff_lite.aggregators.factory import mapped, nothing
from tff_lite.aggregators.randomness import client_keys, next_key
from tff_lite.frontend import (
    Value,
    federated_among,
    federated_broadcast,
    federated_client_ids,
    federated_client_states,
    federated_computation,
    federated_eval,
    federated_load,
    federated_map,
    federated_store,
    federated_sum,
    federated_value,
    federated_zip,
    tf_computation,
)
from tff_lite.learning.models import ModelWeights
from tff_lite.learning.optimizers import LEARNING_RATE_KEY
from tff_lite.learning.templates.finalizers import all_finite, either
from tff_lite.learning.templates.local_training import LocalTraining, Progress, Server, TrainingOptions, Visit
from tff_lite.learning.templates.model_metrics import pooled_metrics
from tff_lite.learning.templates.processes import ClientResult, ClientWorkProcess, ModelUpdate
from tff_lite.learning.templates.weight_split import is_table, with_local_layers
from tff_lite.templates import MeasuredProcessOutput
from tff_lite.types import CLIENTS, SERVER, SequenceType, at_clients, infer_type, without_placements
from tff_lite.types.structure import name_list


class ClientWeighting(enum.Enum):
    """How much a client's update counts: by the examples that it processed, or equally."""

    NUM_EXAMPLES = enum.auto()
    UNIFORM = enum.auto()


def build_model_delta_client_work(
    model_fn: Any,
    optimizer: Any,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> ClientWorkProcess:
    """Each client trains from the server's weights, and sends those minus its own."""
    training = LocalTraining(model_fn, optimizer, **options)
    return build_client_work(training, client_weighting, metrics_aggregator)


def build_client_work(
    training: LocalTraining,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    metrics_aggregator: Any = None,
) -> ClientWorkProcess:
    """Runs `training` at each client.

    A client with no examples, with an update that is not finite, or that the hook drops, is left out
    of the update and the metrics, keeps its old state, and is counted under `left_out`.
    """
    if not isinstance(client_weighting, ClientWeighting):
        raise TypeError(
            f"`client_weighting` must be a tff.learning.ClientWeighting, but got {client_weighting!r}."
        )
    work = _ClientWork(training, client_weighting, metrics_aggregator)
    initialize = federated_computation(work.initialize)
    state_type = initialize.type_signature.result
    placed = at_clients(training.split.type), at_clients(SequenceType(training.model.input_spec))
    process = ClientWorkProcess(
        initialize,
        federated_computation(work.next, state_type, *placed),
        get_hparams_fn=federated_computation(lambda state: state.hparams, state_type.member),
        set_hparams_fn=federated_computation(
            lambda state, hparams: _replaced(state, hparams=hparams),
            state_type.member,
            state_type.member.hparams,
        ),
    )
    process.receive, process.settle = work.receive, work.settle  # type: ignore[method-assign]
    process.has_update_hook = training.update_hook is not None
    process.also_broadcast = state_type.member.shared
    return process


class _Report(NamedTuple):
    result: ClientResult
    is_usable: tf.Tensor
    left_out: OrderedDict[str, tf.Tensor]
    metrics: Any
    notes: Any
    memory: Any
    local_layers: Any


class _ClientWork:
    def __init__(self, training: LocalTraining, weighting: ClientWeighting, metrics_aggregator: Any) -> None:
        self._training, self._weighting, self._metrics_aggregator = training, weighting, metrics_aggregator
        self._first_memory = tf_computation(training.first_memory)

    def initialize(self) -> Value:
        training = self._training

        def first() -> OrderedDict[str, Any]:
            hparams = training.optimizer.get_hparams(training.first_optimizer_state())
            hparams = self._scheduled(tf.nest.map_structure(tf.convert_to_tensor, hparams), tf.constant(0))
            shared = training.first_shared()
            return OrderedDict(hparams=hparams, round_num=0, key=training.first_key, shared=shared)

        def table(row: Any) -> Value:
            return federated_client_states(row) if row.leaf_types else nothing()

        return federated_zip(
            _replaced(
                federated_eval(tf_computation(first), SERVER),
                memory=table(self._first_memory.type_signature.result),
                local_layers=table(infer_type(training.split.kept(training.model.initial_weights))),
            )
        )

    def next(self, state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        training, absent = self._training, federated_value((), CLIENTS)
        shared, sent = training.send(state.shared)
        visit = Visit(
            with_local_layers(weights, state.local_layers),
            federated_broadcast(state.hparams),
            client_keys(state.key),
            sent,
            federated_load(state.memory, federated_eval(self._first_memory, SERVER))
            if is_table(state.memory)
            else absent,
        )

        @federated_computation
        def train(visit: Value, data: Value, client_id: Value) -> Value:
            return tf_computation(self._report)(visit, training.run(visit, data), client_id)

        ids = federated_client_ids() if training.update_hook else absent
        report = federated_map(train, (visit, client_data, ids))

        def of_usable(computation: Any, *arguments: Any) -> Value:
            return federated_among(report.is_usable, computation, *arguments)

        tables = {}
        for name in "memory", "local_layers":
            if is_table(state[name]):
                everyone = name == "memory" and training.remembers_when_left_out
                pair = state[name], report[name]
                tables[name] = federated_store(*pair) if everyone else of_usable(federated_store, *pair)
        measurements = OrderedDict(
            train=of_usable(pooled_metrics, training.model, report.metrics, self._metrics_aggregator)
            if training.releases_metrics
            else of_usable(federated_sum, report.metrics),
            left_out=federated_sum(report.left_out),
            hparams=state.hparams,
        )
        hparams, round_num, key = mapped(self._advance, state.hparams, state.round_num, state.key)
        shared = of_usable(training.observe, shared, report.notes, report.result.update_weight)
        new_state = _replaced(state, hparams=hparams, round_num=round_num, key=key, shared=shared, **tables)
        return MeasuredProcessOutput(federated_zip(new_state), report.result, federated_zip(measurements))

    def receive(self, state: Value, weights: Value, aggregate: Value, used: Value) -> tuple[Value, Value]:
        def received(server: Server, aggregate: Any) -> tuple[Any, Any]:
            update = _whole(aggregate)
            shared, gradient = self._training.receive(server, update.trainable, update.extras)
            if shared is not server.shared:
                shared = either((server.used > 0) & all_finite(aggregate), shared, server.shared)
            return shared, gradient

        server = federated_zip(Server(weights, state.hparams, state.shared, used))
        shared, gradient = mapped(received, server, aggregate)
        return federated_zip(_replaced(state, shared=shared)), gradient

    def settle(self, weights: Value, aggregate: Value) -> Value:
        def settled(weights: ModelWeights, aggregate: Any) -> ModelWeights:
            trainable, non_trainable = map(tuple, weights)
            if statistics := _whole(aggregate).statistics:
                moved = self._training.split.moved(non_trainable, statistics)
                non_trainable = either(all_finite(aggregate), moved, non_trainable)
            return ModelWeights(self._training.model.constrain(trainable), non_trainable)

        return mapped(settled, weights, aggregate)

    def _report(self, visit: Visit, end: Progress, client_id: Any) -> _Report:
        training = self._training
        update, extras, memory, notes = training.finish(visit, end)
        statistics = training.split.statistics_update(visit.weights, end.weights)
        if statistics or tf.nest.flatten(extras):
            update = ModelUpdate(update, statistics, extras)
        kept = training.split.kept(end.weights)
        by_examples = self._weighting is ClientWeighting.NUM_EXAMPLES
        weight = tf.cast(end.num_examples, tf.float32) if by_examples else tf.constant(1.0)
        has_examples = end.num_examples > 0
        is_finite = all_finite((update, kept))
        if training.update_hook:
            update, weight = _hooked(training.update_hook, client_id, update, weight)
            is_finite &= all_finite((update, weight))
        is_usable = has_examples & is_finite
        left_out = OrderedDict(empty=~has_examples, non_finite=has_examples & ~is_finite)
        if training.update_hook:
            left_out["dropped"], is_usable = is_usable & (weight <= 0), is_usable & (weight > 0)
        result = ClientResult(update, weight)
        result = tf.compat.v1.cond(
            is_usable, lambda: result, lambda: tf.nest.map_structure(tf.zeros_like, result), strict=True
        )
        left_out = OrderedDict((name, tf.cast(flag, tf.int64)) for name, flag in left_out.items())
        counts = OrderedDict(num_examples=end.num_examples, num_batches=end.num_steps)
        metrics = end.metrics if training.releases_metrics else counts
        return _Report(result, is_usable, left_out, metrics, notes, memory, kept)

    def _advance(self, hparams: Any, round_num: tf.Tensor, key: tf.Tensor) -> tuple[Any, Any, Any]:
        return self._scheduled(hparams, round_num + 1), round_num + 1, next_key(key)

    def _scheduled(self, hparams: Any, round_num: tf.Tensor) -> Any:
        if self._training.schedule is None:
            return hparams
        rate = tf.cast(self._training.schedule(round_num), hparams[LEARNING_RATE_KEY].dtype)
        return OrderedDict(hparams, learning_rate=rate)


def _replaced(state: Value, **changes: Value) -> OrderedDict[str, Value]:
    fields: Any = without_placements(state.type_signature)
    return OrderedDict(zip(name_list(fields), state, strict=True), **changes)


def _whole(update: Any) -> ModelUpdate:
    return update if isinstance(update, ModelUpdate) else ModelUpdate(update, ())


def _hooked(hook: Any, client_id: tf.Tensor, update: Any, weight: tf.Tensor) -> tuple[Any, tf.Tensor]:
    # With AutoGraph, a hook can say `if client_id == "7"`.
    returned = tf.function(hook)(client_id, update, weight)
    try:
        changed, weight = returned
        pairs = zip(tf.nest.flatten(changed), tf.nest.flatten(update), strict=True)
        leaves = [tf.ensure_shape(tf.cast(new, old.dtype), old.shape) for new, old in pairs]
        return tf.nest.pack_sequence_as(update, leaves), tf.ensure_shape(tf.cast(weight, tf.float32), [])
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`update_hook` must return (update, weight): an update of type {infer_type(update)} and a "
            f"scalar, but it returned {returned}. To drop a client, return a weight of 0."
        ) from error
