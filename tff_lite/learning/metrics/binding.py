"""Running Keras objects on tensors in place of their variables."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf


def constant_of(variable: keras.Variable) -> tf.Tensor:
    with tf.__internal__.eager_context.eager_mode():
        value = variable._value.numpy()
    return tf.constant(value, variable.dtype)


class Binding(keras.StatelessScope):
    """A scope in which Keras variables read as the given tensors, and assignments stay local.

    A variable without a tensor reads as `default(variable)`, so that no graph captures it.
    """

    def __init__(
        self,
        values: Iterable[tuple[keras.Variable, Any]] = (),
        default: Callable[[keras.Variable], tf.Tensor] = constant_of,
    ) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping = {id(variable): tf.convert_to_tensor(value) for variable, value in values}
        self.assigned: dict[int, keras.Variable] = {}
        self._default = default

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor:
        value = self.state_mapping.get(id(variable))
        return self._default(variable) if value is None else value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        self.assigned[id(update[0])] = update[0]
        super().add_update(update)
