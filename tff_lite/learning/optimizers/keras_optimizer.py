"""Keras optimizers behind the `Optimizer` interface."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.optimizers.base_optimizer import BaseOptimizer

from tff_lite.learning.metrics.binding import Binding, constant_of
from tff_lite.learning.optimizers.interface import (
    LEARNING_RATE_KEY,
    Optimizer,
    check_weights_gradients_match,
    subtract,
)
from tff_lite.learning.optimizers.schedules import Scheduled
from tff_lite.types import structure


class _Stateless(keras.Optimizer):
    """Restores Keras's portable methods, which its TensorFlow backend replaces with in-place ones."""

    assign = BaseOptimizer.assign
    _var_key = BaseOptimizer._var_key
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_update_step = BaseOptimizer._backend_update_step

    def assign_add(self, variable: keras.Variable, value: Any) -> None:
        is_sparse = isinstance(value, tf.IndexedSlices)
        variable.assign(subtract(variable.value, -1.0, value) if is_sparse else variable.value + value)

    def assign_sub(self, variable: keras.Variable, value: Any) -> None:
        is_sparse = isinstance(value, tf.IndexedSlices)
        variable.assign(subtract(variable.value, 1.0, value) if is_sparse else variable.value - value)


def from_keras_optimizer(optimizer: keras.Optimizer, weight_paths: Sequence[str] | None) -> Optimizer:
    """Uses the settings of `optimizer`, and neither reads nor changes its slots."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer  # The model scales its own loss.
    for option in "use_ema", "gradient_accumulation_steps":
        if getattr(optimizer, option):
            raise ValueError(
                f"A Keras optimizer's `{option}` is not supported, since it would lose what it has "
                "gathered when a client's round ends. Use larger batches, or momentum on the server."
            )
    if getattr(optimizer, "_exclude_from_weight_decay", None):
        raise ValueError(
            "Exclude weights from decay with `var_names`: `var_list` names one model's variables."
        )
    by_name = getattr(optimizer, "_exclude_from_weight_decay_pattern", None) or isinstance(
        optimizer, keras.optimizers.Muon
    )
    if by_name and weight_paths is None:
        raise ValueError(
            "This Keras optimizer treats weights by name, so `as_optimizer` needs `weight_paths`."
        )
    rate = optimizer._learning_rate
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return Scheduled(_KerasOptimizer(optimizer, 0.0, weight_paths if by_name else None), rate)
    if not isinstance(rate, keras.Variable):
        raise TypeError("A Keras optimizer's learning rate must be a number or a `LearningRateSchedule`.")
    with tf.__internal__.eager_context.eager_mode():
        return _KerasOptimizer(optimizer, float(rate.numpy()), weight_paths if by_name else None)


class _KerasOptimizer(Optimizer):
    def __init__(self, optimizer: keras.Optimizer, rate: float, paths: Sequence[str] | None) -> None:
        self._class: Any = type(type(optimizer).__name__, (type(optimizer), _Stateless), {})
        with tf.__internal__.eager_context.eager_mode():
            self._config = optimizer.get_config() | {"learning_rate": rate, "loss_scale_factor": None}
        self._undecayed: re.Pattern | None = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
        self._paths = paths
        self._built: dict[tuple, keras.Optimizer] = {}
        # Only here does a sparse step equal the dense one, since indices may repeat.
        options = ("momentum", "clipnorm", "clipvalue", "global_clipnorm")
        self._takes_sparse = type(optimizer) is keras.optimizers.SGD and not any(
            map(self._config.get, options)
        )

    def initialize(self, specs: Any) -> OrderedDict[str, Any]:
        slots = _slots(self._built_for(structure.flatten(specs)))
        rate = tf.constant(self._config["learning_rate"], tf.float32)
        return OrderedDict(learning_rate=rate, slots=tuple(map(_first_value, slots)))

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[OrderedDict[str, Any], Any]:
        check_weights_gradients_match(weights, gradients)
        values = [tf.convert_to_tensor(weight) for weight in structure.flatten(weights)]
        optimizer = self._built_for(values)
        variables, slots = optimizer._trainable_variables, _slots(optimizer)
        steps = [
            (gradient if self._takes_sparse and tf.is_tensor(gradient) else tf.convert_to_tensor(gradient), v)
            for gradient, v in zip(structure.flatten(gradients), variables, strict=True)
            if gradient is not None
        ]
        rate = state[LEARNING_RATE_KEY]
        bound = zip((*variables, *slots), (*values, *state["slots"]), strict=True)
        with Binding([*bound, (optimizer._learning_rate, tf.cast(rate, keras.config.floatx()))]) as binding:
            if steps:
                optimizer.apply_gradients(steps)
        new_state = OrderedDict(learning_rate=rate, slots=tuple(map(binding.get_current_value, slots)))
        return new_state, structure.pack_sequence_as(weights, map(binding.get_current_value, variables))

    def get_hparams(self, state: Any) -> OrderedDict[str, Any]:
        return OrderedDict(learning_rate=state[LEARNING_RATE_KEY])

    def _built_for(self, specs: Sequence[Any]) -> keras.Optimizer:
        """Returns a Keras optimizer whose variables, shaped like `specs`, serve only as keys."""
        key = tuple((tuple(spec.shape), tf.as_dtype(spec.dtype).name) for spec in specs)
        if key in self._built:
            return self._built[key]
        paths = self._paths or [f"weight_{i}" for i in range(len(key))]
        with tf.init_scope():
            variables = []
            for (shape, dtype), path in zip(key, paths, strict=True):
                variables.append(keras.Variable("zeros", shape, dtype, name=path.rpartition("/")[2]))
                variables[-1]._path = path
            optimizer = self._class.from_config(dict(self._config))
            optimizer._exclude_from_weight_decay_pattern = self._undecayed
            optimizer.build(variables)
        return self._built.setdefault(key, optimizer)


def _slots(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return [variable for variable in optimizer.variables if variable is not optimizer._learning_rate]


def _first_value(slot: keras.Variable) -> tf.Tensor:
    with tf.__internal__.eager_context.eager_mode():
        values = slot.numpy().ravel()
    # A fill keeps a model-sized constant out of the graph.
    return (
        tf.fill(slot.shape, values[0]) if values.size and np.all(values == values[0]) else constant_of(slot)
    )
