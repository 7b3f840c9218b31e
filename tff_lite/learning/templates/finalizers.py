"""Applying an aggregated update to the model, at the server."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_lite.aggregators.factory import mapped, nothing
from tff_lite.frontend import Value, federated_computation, federated_eval, tf_computation
from tff_lite.learning.models import ModelWeights
from tff_lite.learning.optimizers import LEARNING_RATE_KEY, as_optimizer, split_schedule
from tff_lite.learning.templates.processes import FinalizerProcess
from tff_lite.templates import MeasuredProcessOutput
from tff_lite.types import (
    SERVER,
    at_server,
    infer_type,
    to_type,
    type_to_py_container,
    type_to_tf_tensor_specs,
)


def all_finite(tensors: Any) -> tf.Tensor:
    """A sum is not finite if any term is not, and it reads each number once without a copy."""
    floats = (tensor for tensor in tf.nest.flatten(tensors) if tensor.dtype.is_floating)
    sums = [
        tf.reduce_sum(tensor if tensor.dtype.size >= 4 else tf.cast(tensor, tf.float32)) for tensor in floats
    ]
    return tf.math.is_finite(tf.add_n([tf.cast(total, tf.float32) for total in sums] or [0.0]))


def either(condition: tf.Tensor, if_true: Any, if_false: Any) -> Any:
    """Chooses one of two structures, without copying; it has the containers of `if_true`."""
    if_false = type_to_py_container(if_false, infer_type(if_true))
    return tf.compat.v1.cond(condition, lambda: if_true, lambda: if_false, strict=True)


def reject_non_finite_update(state: Any, update: Any) -> tuple[tf.Tensor, OrderedDict[str, tf.Tensor]]:
    """Returns whether to reject `update`, and that as a measurement."""
    rejected = ~all_finite(update)
    return rejected, OrderedDict(update_non_finite=tf.cast(rejected, tf.int32))


def build_apply_optimizer_finalizer(
    optimizer_fn: Any,
    model_weights_type: Any,
    should_reject_update: Callable[[Any, Any], Any] = reject_non_finite_update,
    *,
    positions: Sequence[int] | None = None,
) -> FinalizerProcess:
    """Gives the update to an optimizer as the gradient of the trainable weights.

    `should_reject_update(state, update)` returns a flag and the measurements; a rejected update leaves
    the weights and the optimizer's state as they were. The rate that was used is measured too.
    With `positions`, the update is for those trainable weights alone.
    """
    optimizer, weights_type = as_optimizer(optimizer_fn), to_type(model_weights_type)
    inner, schedule = split_schedule(optimizer)
    trainable_type = weights_type[0]  # type: ignore[index]
    if positions is not None:
        trainable_type = to_type(tuple(trainable_type[i] for i in positions))
    initialize = tf_computation(lambda: optimizer.initialize(type_to_tf_tensor_specs(trainable_type)))
    state_type = initialize.type_signature.result

    def idle(state: Any) -> Any:
        """A schedule follows the rounds, whether or not the optimizer steps in them."""
        if schedule is None:
            return state
        round_num = state["round_num"] + 1
        rate = {LEARNING_RATE_KEY: schedule(round_num)}
        return OrderedDict(round_num=round_num, optimizer=inner.set_hparams(state["optimizer"], rate))

    def server_step(state: Any, weights: Any, update: Any) -> tuple[Any, ModelWeights, Any]:
        rejected, measurements = should_reject_update(state, update)
        if LEARNING_RATE_KEY in (hparams := optimizer.get_hparams(state)) and isinstance(measurements, dict):
            measurements = OrderedDict(measurements, learning_rate=hparams[LEARNING_RATE_KEY])
        old = weights[0] if positions is None else tuple(weights[0][i] for i in positions)
        state, trainable = either(rejected, (idle(state), old), optimizer.next(state, old, update))
        if positions is not None:
            stepped = dict(zip(positions, trainable, strict=True))
            trainable = [stepped.get(*pair) for pair in enumerate(weights[0])]
        return state, type_to_py_container((trainable, weights[1]), weights_type), measurements

    @federated_computation(at_server(state_type), at_server(weights_type), at_server(trainable_type))
    def next_fn(state: Value, weights: Value, update: Value) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(*mapped(server_step, state, weights, update))

    get_hparams = tf_computation(optimizer.get_hparams, state_type)
    process = FinalizerProcess(
        federated_computation(lambda: federated_eval(initialize, SERVER)),
        next_fn,
        get_hparams_fn=get_hparams,
        set_hparams_fn=tf_computation(optimizer.set_hparams, state_type, get_hparams.type_signature.result),
    )
    if schedule is not None:
        process.skip = lambda state: mapped(idle, state)  # type: ignore[method-assign]
    return process


def build_identity_finalizer(model_weights_type: Any, update_type: Any = ()) -> FinalizerProcess:
    """Leaves the model as it is."""

    @federated_computation(at_server(()), at_server(model_weights_type), at_server(update_type))
    def next_fn(state: Value, weights: Value, update: Value) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(state, weights, nothing())

    return FinalizerProcess(federated_computation(nothing), next_fn)
