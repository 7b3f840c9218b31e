"""The optimizer interface: explicit state, and a step that returns new state and weights."""

import abc
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tff_lite.types import structure

LEARNING_RATE_KEY = "learning_rate"


class Optimizer(abc.ABC):
    """An optimizer that holds no state of its own, so that one object serves every client."""

    @abc.abstractmethod
    def initialize(self, specs: Any) -> Any:
        """Returns the first state, for weights described by a structure of `tf.TensorSpec`s."""

    @abc.abstractmethod
    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        """Returns the state and the weights after one step.

        A gradient may be `tf.IndexedSlices`, or None to leave that weight and its slots alone.
        """

    def get_hparams(self, state: Any) -> OrderedDict[str, Any]:
        return OrderedDict()

    def set_hparams(self, state: Any, hparams: Mapping[str, Any]) -> Any:
        """Returns `state` with some of the values that `get_hparams` lists replaced."""
        known = self.get_hparams(state)
        if unknown := [name for name in hparams if name not in known]:
            raise ValueError(f"This optimizer's hyperparameters are {list(known)}, but got {unknown}.")
        if not hparams:
            return state
        changes = {name: tf.cast(value, tf.as_dtype(known[name].dtype)) for name, value in hparams.items()}
        return OrderedDict(state, **changes)


def check_weights_gradients_match(weights: Any, gradients: Any) -> None:
    """Raises a `ValueError` unless there is one gradient, or None, of each weight's shape."""
    try:
        tf.nest.assert_same_structure(weights, gradients, check_types=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The weights and the gradients have different structures. {error}") from None
    pairs = zip(structure.flatten(weights), structure.flatten(gradients), strict=True)
    for index, (weight, gradient) in enumerate(pairs):
        if gradient is None or isinstance(gradient, tf.IndexedSlices):
            continue
        expected, actual = (tf.TensorShape(getattr(value, "shape", ())) for value in (weight, gradient))
        if not expected.is_compatible_with(actual):
            raise ValueError(f"Weight {index} has shape {expected}, but its gradient has shape {actual}.")


def handle_indexed_slices_gradients(gradients: Any) -> Any:
    """Makes sparse gradients dense."""
    return structure.map_structure(
        lambda g: tf.convert_to_tensor(g) if isinstance(g, tf.IndexedSlices) else g, gradients
    )


def subtract(weight: tf.Tensor, rate: tf.Tensor, direction: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """Returns `weight - rate * direction`, touching only the rows that a sparse direction has."""
    if isinstance(direction, tf.IndexedSlices):
        rows = tf.expand_dims(direction.indices, 1)
        # This op reuses a buffer that nothing else holds; `tensor_scatter_nd_sub` always copies it.
        return tf.raw_ops.ScatterNdNonAliasingAdd(
            input=weight, indices=rows, updates=direction.values * -rate
        )
    return weight - direction * rate
