"""Client work that trains locally and sends how far the weights moved."""

import enum
import random
from collections import OrderedDict
from typing import Any

import tensorflow as tf

from tff_lite.aggregators.factory import mapped
from tff_lite.aggregators.randomness import client_keys, first_key, next_key
from tff_lite.frontend import (
    Value,
    federated_among,
    federated_broadcast,
    federated_computation,
    federated_eval,
    federated_map,
    federated_sum,
    federated_zip,
    tf_computation,
)
from tff_lite.learning.models import Model, ModelWeights, as_model
from tff_lite.learning.optimizers import LEARNING_RATE_KEY, as_optimizer, split_schedule
from tff_lite.learning.templates.finalizers import all_finite
from tff_lite.learning.templates.local_training import LocalTraining, Progress
from tff_lite.learning.templates.model_metrics import pooled_metrics
from tff_lite.learning.templates.processes import ClientResult, ClientWorkProcess, ModelUpdate
from tff_lite.templates import MeasuredProcessOutput
from tff_lite.types import SERVER, SequenceType, at_clients, at_server, infer_type, type_to_tf_tensor_specs


class ClientWeighting(enum.Enum):
    """How much a client's update counts: by the examples that it processed, or equally."""

    NUM_EXAMPLES = enum.auto()
    UNIFORM = enum.auto()


def build_model_delta_client_work(
    model_fn: Any,
    optimizer: Any,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    metrics_aggregator: Any = None,
    *,
    seed: int | None = None,
) -> ClientWorkProcess:
    """Each client trains from the server's weights, and sends those minus its own.

    A client with no examples, or whose update is not finite, is left out of the update and the
    metrics, and counted under `left_out`. Random layers draw from `seed`, the round and the client's
    id; the default seed follows `keras.utils.set_random_seed`.
    """
    if not isinstance(client_weighting, ClientWeighting):
        raise TypeError(
            f"`client_weighting` must be a tff.learning.ClientWeighting, but got {client_weighting!r}."
        )
    model = as_model(model_fn)
    optimizer, schedule = split_schedule(as_optimizer(optimizer, model.weight_paths.trainable))
    training, weights_type = LocalTraining(model, optimizer), infer_type(model.initial_weights)
    key = first_key(random.getrandbits(63) if seed is None else seed, "training")

    def scheduled(hparams: Any, round_num: Any) -> Any:
        if schedule is None:
            return hparams
        return OrderedDict(
            hparams, learning_rate=tf.cast(schedule(round_num), hparams[LEARNING_RATE_KEY].dtype)
        )

    @tf_computation
    def first_state() -> OrderedDict[str, Any]:
        hparams = optimizer.get_hparams(optimizer.initialize(type_to_tf_tensor_specs(weights_type[0])))
        hparams = tf.nest.map_structure(tf.convert_to_tensor, hparams)
        return OrderedDict(hparams=scheduled(hparams, tf.constant(0)), round_num=0, key=key)

    def advance(state: Any) -> OrderedDict[str, Any]:
        round_num = state["round_num"] + 1
        return OrderedDict(
            hparams=scheduled(state["hparams"], round_num), round_num=round_num, key=next_key(state["key"])
        )

    @tf_computation
    def report(start: ModelWeights, end: Progress) -> tuple[ClientResult, Any, Any, tf.Tensor]:
        update = model_update(model, start, end.weights)
        is_empty, is_finite = tf.equal(end.num_examples, 0), all_finite(update)
        is_usable = is_finite & ~is_empty
        counts = client_weighting is ClientWeighting.NUM_EXAMPLES
        weight = tf.cast(is_usable, tf.float32) * (tf.cast(end.num_examples, tf.float32) if counts else 1.0)
        left_out = OrderedDict(
            empty=tf.cast(is_empty, tf.int64), non_finite=tf.cast(~is_finite & ~is_empty, tf.int64)
        )
        update = tf.compat.v1.cond(
            is_usable, lambda: update, lambda: tf.nest.map_structure(tf.zeros_like, update), strict=True
        )
        return ClientResult(update, weight), end.metrics, left_out, is_usable

    @federated_computation
    def train(weights: Value, hparams: Value, key: Value, data: Value) -> Value:
        return report(weights, training.run(weights, hparams, key, data))

    state_type = first_state.type_signature.result

    @federated_computation(
        at_server(state_type), at_clients(weights_type), at_clients(SequenceType(model.input_spec))
    )
    def next_fn(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        arguments = weights, federated_broadcast(state.hparams), client_keys(state.key), client_data
        result, metrics, left_out, is_usable = federated_map(train, arguments)
        measurements = OrderedDict(
            train=federated_among(is_usable, pooled_metrics, model, metrics, metrics_aggregator),
            left_out=federated_sum(left_out),
            hparams=state.hparams,
        )
        return MeasuredProcessOutput(mapped(advance, state), result, federated_zip(measurements))

    def set_hparams(state: Value, hparams: Value) -> OrderedDict[str, Value]:
        return OrderedDict(hparams=hparams, round_num=state.round_num, key=state.key)

    return ClientWorkProcess(
        federated_computation(lambda: federated_eval(first_state, SERVER)),
        next_fn,
        get_hparams_fn=federated_computation(lambda state: state.hparams, state_type),
        set_hparams_fn=federated_computation(set_hparams, state_type, state_type.hparams),
        settle_fn=lambda weights, statistics: settle(model, weights, statistics),
    )


def model_update(model: Model, start: ModelWeights, end: ModelWeights) -> Any:
    """`start - end`: of the trainable weights, or a `ModelUpdate` if there are statistics too."""
    trainable = tuple(map(tf.subtract, start.trainable, end.trainable))
    moved = (start.non_trainable[index] - end.non_trainable[index] for index in model.statistics)
    statistics = tuple(delta if delta.dtype.is_floating else tf.cast(delta, tf.float32) for delta in moved)
    return ModelUpdate(trainable, statistics) if statistics else trainable


def settle(model: Model, weights: ModelWeights, statistics: Any) -> ModelWeights:
    """Moves the statistics by their aggregated update, and applies the weights' constraints."""
    non_trainable, is_finite = list(weights.non_trainable), all_finite(statistics)
    for index, delta in zip(model.statistics, statistics, strict=True):
        old = non_trainable[index]
        new = old - tf.cast(delta if old.dtype.is_floating else tf.round(delta), old.dtype)
        if "variance" in model.weight_paths.non_trainable[index].rpartition("/")[2]:
            new = tf.maximum(new, 0)  # Noise or rounding can make it negative, and every prediction NaN.
        non_trainable[index] = tf.where(is_finite, new, old)
    return ModelWeights(model.constrain(tuple(weights.trainable)), tuple(non_trainable))
