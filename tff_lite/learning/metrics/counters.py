"""Keras metrics that count the data. `from_keras_model` reports both without being asked."""

from typing import Any

import keras
import tensorflow as tf


class NumExamplesCounter(keras.metrics.Sum):
    def __init__(self, name: str = "num_examples", dtype: Any = "int64") -> None:
        super().__init__(name, dtype)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        super().update_state(tf.shape(tf.nest.flatten(y_true)[0])[0])


class NumBatchesCounter(keras.metrics.Sum):
    def __init__(self, name: str = "num_batches", dtype: Any = "int64") -> None:
        super().__init__(name, dtype)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        super().update_state(1)
