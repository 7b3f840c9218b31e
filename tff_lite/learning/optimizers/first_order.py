"""The built-in optimizers, each a rule for one weight."""

import dataclasses
import math
import numbers
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_lite.learning.optimizers.interface import Optimizer, check_weights_gradients_match, subtract
from tff_lite.types import structure

Tensors = tuple[tf.Tensor, ...]

_FRACTIONS = ("momentum", "beta_1", "beta_2", "decay")


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule(Optimizer):
    """Applies `update(hparams, weight, gradient, *slots) -> (weight, *slots)` to every weight.

    `slots` maps each slot's name to its first value. If `counts_steps`, the rule may read
    `hparams.step`, which is 1 in the first step.
    """

    update: Callable[..., Tensors] = dataclasses.field(repr=False)
    hparams: dict[str, Any]
    slots: dict[str, float]
    counts_steps: bool = False
    takes_sparse: bool = False

    def __post_init__(self) -> None:
        for name, value in (self.hparams | self.slots).items():
            if tf.is_tensor(value):
                continue
            if not isinstance(value, numbers.Real):
                raise TypeError(
                    f"`{name}` must be a number, not {value!r}. Schedules go in `schedule_learning_rate`."
                )
            if not (math.isfinite(value) and 0 <= float(value) <= (1 if name in _FRACTIONS else math.inf)):
                allowed = "between 0 and 1" if name in _FRACTIONS else "finite and not negative"
                raise ValueError(f"`{name}` must be {allowed}, but got {value}.")

    def initialize(self, specs: Any) -> OrderedDict[str, Any]:
        state = OrderedDict((name, tf.cast(value, tf.float32)) for name, value in self.hparams.items())
        if self.counts_steps:
            state["step"] = tf.constant(0)
        for name, start in self.slots.items():
            filled = [tf.fill(s.shape, tf.cast(start, s.dtype)) for s in structure.flatten(specs)]
            state[name] = structure.pack_sequence_as(specs, filled)
        return state

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[OrderedDict[str, Any], Any]:
        check_weights_gradients_match(weights, gradients)
        scalars = self.get_hparams(state)
        if self.counts_steps:
            scalars["step"] = state["step"] + 1
        columns = (weights, gradients, *(state[name] for name in self.slots))
        rows = [self._step(scalars, *row) for row in zip(*map(structure.flatten, columns), strict=True)]
        new_state = OrderedDict(scalars)
        for i, name in enumerate(self.slots, start=1):
            new_state[name] = structure.pack_sequence_as(state[name], [row[i] for row in rows])
        return new_state, structure.pack_sequence_as(weights, [row[0] for row in rows])

    def _step(self, scalars: dict[str, Any], weight: Any, gradient: Any, *slots: Any) -> Tensors:
        if gradient is None:
            return (weight, *slots)
        weight = tf.convert_to_tensor(weight)
        if not (self.takes_sparse and isinstance(gradient, tf.IndexedSlices)):
            gradient = tf.convert_to_tensor(gradient, weight.dtype)
        hparams = types.SimpleNamespace(**{name: tf.cast(x, weight.dtype) for name, x in scalars.items()})
        return self.update(hparams, weight, gradient, *slots)

    def get_hparams(self, state: Any) -> OrderedDict[str, Any]:
        return OrderedDict((name, state[name]) for name in self.hparams)


def build_sgdm(
    learning_rate: float = 0.01, momentum: float | None = None, *, weight_decay: float | None = None
) -> Optimizer:
    """Gradient descent: `m = momentum * m + g`, then `w -= learning_rate * m`.

    `weight_decay * w` is added to the gradient first, as in PyTorch. Without momentum and
    weight decay, a sparse gradient costs only the rows that it touches.
    """
    options = {"momentum": momentum, "weight_decay": weight_decay}
    options = {name: value for name, value in options.items() if tf.is_tensor(value) or value}

    def update(h: Any, weight: tf.Tensor, gradient: Any, *velocity: tf.Tensor) -> Tensors:
        if "weight_decay" in options:
            gradient += weight * h.weight_decay
        if not velocity:
            return (subtract(weight, h.learning_rate, gradient),)
        direction = velocity[0] * h.momentum + gradient
        return subtract(weight, h.learning_rate, direction), direction

    slots = {"accumulator": 0.0} if "momentum" in options else {}
    return _Rule(update, {"learning_rate": learning_rate, **options}, slots, takes_sparse=not options)


def build_adam(
    learning_rate: float, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-7
) -> Optimizer:
    """Adam (Kingma and Ba, 2015). As in Keras, epsilon meets the uncorrected second moment."""
    return _adam_like(
        _average, 0.0, learning_rate=learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon
    )


def build_adamw(
    learning_rate: float,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    weight_decay: float = 0.004,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""
    hparams = {"learning_rate": learning_rate, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    return _adam_like(_average, 0.0, **hparams, weight_decay=weight_decay)


def build_yogi(
    learning_rate: float,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-3,
    initial_preconditioner_value: float = 1e-6,
) -> Optimizer:
    """Yogi (Zaheer et al., 2018): Adam whose second moment changes additively."""

    def approach(moment: tf.Tensor, square: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        return moment + tf.sign(square - moment) * square * (1 - beta)

    hparams = {"learning_rate": learning_rate, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    return _adam_like(approach, initial_preconditioner_value, **hparams)


def build_adagrad(
    learning_rate: float, initial_preconditioner_value: float = 0.1, epsilon: float = 1e-7
) -> Optimizer:
    """Adagrad (Duchi et al., 2011): `v += g**2`, then `w -= learning_rate * g / sqrt(v + epsilon)`."""

    def update(h: Any, weight: tf.Tensor, gradient: tf.Tensor, squares: tf.Tensor) -> Tensors:
        squares += tf.square(gradient)
        return subtract(weight, h.learning_rate, gradient / tf.sqrt(squares + h.epsilon)), squares

    hparams = {"learning_rate": learning_rate, "epsilon": epsilon}
    return _Rule(update, hparams, {"preconditioner": initial_preconditioner_value})


def build_rmsprop(learning_rate: float, decay: float = 0.9, epsilon: float = 1e-7) -> Optimizer:
    """RMSprop: `v` averages `g**2`, then `w -= learning_rate * g / (sqrt(v) + epsilon)`."""

    def update(h: Any, weight: tf.Tensor, gradient: tf.Tensor, squares: tf.Tensor) -> Tensors:
        squares = _average(squares, tf.square(gradient), h.decay)
        return subtract(weight, h.learning_rate, gradient / (tf.sqrt(squares) + h.epsilon)), squares

    hparams = {"learning_rate": learning_rate, "decay": decay, "epsilon": epsilon}
    return _Rule(update, hparams, {"preconditioner": 0.0})


def _average(mean: tf.Tensor, value: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
    return mean + (value - mean) * (1 - beta)


def _adam_like(second_moment: Callable[..., tf.Tensor], start: float, **hparams: float) -> Optimizer:
    def update(
        h: Any, weight: tf.Tensor, gradient: tf.Tensor, mean: tf.Tensor, squares: tf.Tensor
    ) -> Tensors:
        mean = _average(mean, gradient, h.beta_1)
        squares = second_moment(squares, tf.square(gradient), h.beta_2)
        if "weight_decay" in hparams:
            weight *= 1 - h.learning_rate * h.weight_decay
        rate = h.learning_rate * tf.sqrt(1 - h.beta_2**h.step) / (1 - h.beta_1**h.step)
        return subtract(weight, rate, mean / (tf.sqrt(squares) + h.epsilon)), mean, squares

    return _Rule(update, hparams, {"accumulator": 0.0, "preconditioner": start}, counts_steps=True)
