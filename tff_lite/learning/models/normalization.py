"""A faster call for Keras's BatchNormalization on images, on a CPU.

Keras spells it out in a dozen elementwise ops, each a pass over memory. TensorFlow has one op for it.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def fused_call(layer: keras.Layer) -> Callable[..., Any] | None:
    """Returns a stand-in for `layer.call`, or None if Keras's own should stay."""
    if type(layer) is not keras.layers.BatchNormalization or tf.config.get_visible_devices("GPU"):
        return None
    is_standard = layer.axis in (-1, 3) and not (layer.renorm or layer.synchronized)
    is_single = layer.compute_dtype == layer.variable_dtype == "float32"
    return functools.partial(_call, layer) if is_standard and is_single else None


def _call(layer: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
    is_plain = mask is None and inputs.shape.rank == 4 and inputs.dtype == tf.float32
    if not (is_plain and training and layer.trainable):
        return type(layer).call(layer, inputs, training, mask)
    shape = layer.moving_mean.shape
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(shape),
        offset=tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(shape),
        mean=tf.zeros([0]),
        variance=tf.zeros([0]),
        epsilon=layer.epsilon,
    )
    count = tf.cast(tf.size(inputs, tf.int64) // shape[0], tf.float32)
    variance *= (count - 1) / count  # The op divides by one less than Keras does.
    for moving, value in (layer.moving_mean, mean), (layer.moving_variance, variance):
        moving.assign(moving * layer.momentum + value * (1.0 - layer.momentum))
    return outputs
