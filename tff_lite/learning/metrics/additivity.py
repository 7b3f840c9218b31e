"""Checking that metric state which we can only add is indeed a sum."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.types import structure


def require_sums(state_after: Callable[[Any, int], Any], input_spec: Any) -> None:
    """Raises a `ValueError` unless a made-up batch, seen twice, doubles the state.

    `state_after(batch, times)` returns a dictionary of states by metric. This exposes maxima,
    ratios and constants, which would come out wrong when added across batches and clients.
    """

    def example(spec: tf.TensorSpec) -> tf.Tensor:
        shape = [1 if size is None else size for size in spec.shape]
        return tf.ones(shape, spec.dtype) if spec.dtype.is_floating else tf.zeros(shape, spec.dtype)

    with tf.__internal__.eager_context.eager_mode():
        batch = tf.nest.map_structure(example, input_spec)
        try:
            once, twice = state_after(batch, 1), state_after(batch, 2)
        except tf.errors.InvalidArgumentError:
            return  # The model accepts only real data.
    for name in once:
        for single, double in zip(structure.flatten(once[name]), structure.flatten(twice[name]), strict=True):
            if not np.allclose(2 * np.asarray(single), double, rtol=1e-3, equal_nan=True):
                raise ValueError(
                    f"The metric {name!r} cannot be combined across clients: its state is not a sum over "
                    "batches that starts at zero. Keep sums, and derive the value when it is finalized."
                )
