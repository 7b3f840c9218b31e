"""Loss scaling, which keeps small float16 gradients from vanishing."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_lite.learning.models.interface import Forward, with_gradients

_FIRST_SCALE = 2.0**15  # Keras starts here too.


def with_loss_scaling(run: Callable[[Sequence[tf.Tensor]], Forward], trainable: Sequence[Any]) -> Forward:
    """Returns `run(trainable)` with an objective whose gradient is taken at a scale that fits.

    Keras skips a step that overflows, and remembers a lower scale. A client's few steps cannot
    be spared, so we repeat the step at a lower scale instead.
    """
    weights = [tf.stop_gradient(weight) for weight in trainable]

    def attempt(scale: tf.Tensor) -> tuple[Forward, dict[int, tf.Tensor]]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            forward = run(weights)
        scaled = tape.gradient(forward.objective, weights, tf.cast(scale, forward.objective.dtype))
        connected = {i: tf.convert_to_tensor(g) for i, g in enumerate(scaled) if g is not None}
        return forward, {i: g / tf.cast(scale, g.dtype) for i, g in connected.items()}

    def overflowed(scale: tf.Tensor, gradients: dict[int, tf.Tensor]) -> tf.Tensor:
        finite = [tf.reduce_all(tf.math.is_finite(gradient)) for gradient in gradients.values()]
        return ~tf.reduce_all(finite) & (scale > 1 / _FIRST_SCALE)

    forward, first = attempt(tf.constant(_FIRST_SCALE))
    start = tf.constant(_FIRST_SCALE), tf.nest.map_structure(tf.stop_gradient, first)
    _, gradients = tf.while_loop(overflowed, lambda scale, _: (scale / 8, attempt(scale / 8)[1]), start)
    return forward._replace(objective=with_gradients(forward.objective, trainable, gradients))
