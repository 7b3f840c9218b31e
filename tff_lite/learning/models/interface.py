"""The one model interface that algorithms are written on: pure functions of tensors."""

import abc
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from tff_lite.learning.metrics.functional import finalize
from tff_lite.types import structure

MetricState = OrderedDict[str, Any]


class ModelWeights(NamedTuple):
    """A model's weights, or one entry for each of them. Seed state is never a weight."""

    trainable: tuple[Any, ...]
    non_trainable: tuple[Any, ...]

    @classmethod
    def from_model(cls, model: Any) -> "ModelWeights":
        """Returns the variables of a Keras model or a `VariableModel`."""
        if isinstance(model, keras.Layer):
            return cls(tuple(model.trainable_weights), tuple(model.non_trainable_weights))
        frozen = (variable for variable in model.non_trainable_variables if not is_seed_state(variable))
        return cls(tuple(model.trainable_variables), tuple(frozen))

    @classmethod
    def from_tff_result(cls, result: Any) -> "ModelWeights":
        """Converts any pair of trainable and non-trainable weights, such as a `Struct`."""
        return cls(*map(tuple, result))

    def assign_weights_to(self, model: Any) -> None:
        """Copies the weights into a Keras model or a `VariableModel`, which is untouched if they misfit."""
        targets = ModelWeights.from_model(model)
        for kind, variables, values in zip(self._fields, targets, self, strict=True):
            expected, actual = ([tuple(weight.shape) for weight in group] for group in (variables, values))
            if expected != actual:
                raise ValueError(
                    f"The model's {kind} weights have shapes {expected}, but these have {actual}. Use a "
                    "built model with the architecture and the frozen layers of the one that was trained."
                )
        for variable, value in zip(targets.flat, self.flat, strict=True):
            variable.assign(value)

    def convert_variables_to_arrays(self) -> "ModelWeights":
        return self.map(to_numpy)

    def map(self, fn: Callable[[Any], Any]) -> "ModelWeights":
        return ModelWeights(tuple(map(fn, self.trainable)), tuple(map(fn, self.non_trainable)))

    @property
    def flat(self) -> tuple[Any, ...]:
        return (*self.trainable, *self.non_trainable)


class Forward(NamedTuple):
    """What one batch gives.

    Attributes:
      objective: The scalar to differentiate, regularisers included.
      statistics: New values for the weights that `Model.statistics` lists.
      num_examples: The size of the batch, as int64.
      metrics: The metric state of this batch alone.
      predictions: The model's outputs.
    """

    objective: tf.Tensor
    statistics: tuple[tf.Tensor, ...]
    num_examples: tf.Tensor
    metrics: MetricState
    predictions: Any


class Model(abc.ABC):
    """A model whose methods share no state, so that one instance serves every client and thread.

    Attributes:
      input_spec: The structure of one batch, with `tf.TensorSpec` leaves.
      statistics: Indices of the non-trainable weights that training changes, such as BatchNorm's.
    """

    input_spec: Any
    statistics: tuple[int, ...] = ()
    _weights: ModelWeights  # Arrays or variables.

    @property
    def initial_weights(self) -> ModelWeights:
        """A copy of the weights that training starts from, as NumPy arrays."""
        return self._weights.convert_variables_to_arrays()

    def starting_from(self, weights: ModelWeights) -> Self:
        """Returns the same model with other initial weights."""
        twin = copy.copy(self)
        twin._weights = weights
        return twin

    @property
    def weight_paths(self) -> ModelWeights:
        """A name for each weight, such as "sequential/dense/kernel"."""
        groups = self._weights._asdict().items()
        return ModelWeights(*(tuple(f"{kind}/{i}" for i in range(len(group))) for kind, group in groups))

    def select_weights(self, layers: Iterable[Any]) -> ModelWeights:
        """Returns the indices of the weights of `layers`.

        Each is a layer's name or a part of a weight's path. For a Keras model it may also be a
        layer, a variable, or a class such as `keras.layers.BatchNormalization`.
        """
        chosen: set[int] = set()
        for layer in [layers] if isinstance(layers, str | type | keras.Layer) else layers:
            matches = self._positions_of(layer)
            if not matches:
                raise ValueError(f"{layer!r} has none of the model's weights: {self.weight_paths.flat}.")
            chosen.update(matches)
        split, ordered = len(self.weight_paths.trainable), sorted(chosen)
        return ModelWeights(
            tuple(i for i in ordered if i < split), tuple(i - split for i in ordered if i >= split)
        )

    def _positions_of(self, layer: Any) -> list[int]:
        return [i for i, path in enumerate(self.weight_paths.flat) if f"/{layer}/" in f"/{path}/"]

    @abc.abstractmethod
    def forward(self, weights: ModelWeights, batch: Any, *, training: bool, seed: tf.Tensor) -> Forward:
        """Runs one batch. `seed`, an int64[2] tensor, decides what the random layers draw."""

    @abc.abstractmethod
    def predict(self, weights: ModelWeights, x: Any, training: bool = False) -> Any:
        """Returns the outputs for the inputs `x`."""

    def constrain(self, trainable: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        """Applies the weights' constraints. Call it after each optimizer step."""
        return trainable

    @abc.abstractmethod
    def initial_metrics(self) -> MetricState:
        """The metric state of no data, as NumPy arrays. Merging it changes nothing."""

    def update_metrics(self, state: MetricState, forward: Forward) -> MetricState:
        return self.merge_metrics(state, forward.metrics)

    def merge_metrics(self, a: MetricState, b: MetricState) -> MetricState:
        """Returns the state that the data behind `a` and `b` would give together."""
        return structure.map_structure(tf.add, a, b)

    @abc.abstractmethod
    def metric_finalizers(self) -> Any:
        """A function for each metric's state, by name, or one function of the whole state."""

    def finalize_metrics(self, state: MetricState) -> OrderedDict[str, Any]:
        """Turns metric state into the values to report."""
        return finalize(self.metric_finalizers(), state)


def with_gradients(value: tf.Tensor, weights: Sequence[Any], gradients: Mapping[int, tf.Tensor]) -> tf.Tensor:
    """Returns `value` as a function of `weights` that has the given gradients, by position."""

    @tf.custom_gradient
    def attach(*_: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return tf.stop_gradient(value), lambda up: [
            tf.scalar_mul(tf.cast(up, g.dtype), g) for g in gradients.values()
        ]

    return attach(*(tf.convert_to_tensor(weights[i]) for i in gradients)) if gradients else value


def fresh_seed() -> tf.Tensor:
    return tf.random.uniform([2], maxval=2**31, dtype=tf.int64)


def is_seed_state(variable: Any) -> bool:
    return variable.name.partition(":")[0].endswith("seed_generator_state")


def to_numpy(value: Any) -> np.ndarray:
    """Copies an array, an eager tensor or a variable, even while a function is being traced."""
    with tf.__internal__.eager_context.eager_mode():
        return np.array(value.numpy() if hasattr(value, "numpy") else value)
