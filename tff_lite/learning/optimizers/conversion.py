"""Turning whatever users pass as an optimizer into an `Optimizer`."""

from collections.abc import Sequence
from typing import Any

import keras

from tff_lite.learning.optimizers.interface import Optimizer
from tff_lite.learning.optimizers.keras_optimizer import from_keras_optimizer
from tff_lite.learning.optimizers.schedules import Schedule, Scheduled, split_schedule


def as_optimizer(optimizer_or_fn: Any, weight_paths: Sequence[str] | None = None) -> Optimizer:
    """Accepts an `Optimizer`, a Keras optimizer, or a function of no arguments that returns one.

    `weight_paths` names the weights to be optimized, in order. Only Keras optimizers that treat
    weights by name need it: Muon, and those with `exclude_from_weight_decay`.
    """
    optimizer = optimizer_or_fn() if callable(optimizer_or_fn) else optimizer_or_fn
    if isinstance(optimizer, Optimizer):
        return optimizer
    if isinstance(optimizer, keras.Optimizer):
        return from_keras_optimizer(optimizer, weight_paths)
    raise TypeError(
        "Expected an optimizer such as tff.learning.optimizers.build_sgdm(0.1) or Keras 3's "
        f"keras.optimizers.SGD(0.1), but got {optimizer!r}."
    )


def schedule_learning_rate(optimizer: Any, schedule_fn: Schedule) -> Optimizer:
    """Makes the learning rate `schedule_fn(round)`, with rounds counted from 0.

    `schedule_fn` takes an int32 tensor, so it must use TensorFlow ops; a Keras
    `LearningRateSchedule` will do. Outside a learning process, each step counts as a round.
    """
    if not callable(schedule_fn):
        raise TypeError(f"`schedule_fn` must be a function of the round number, but got {schedule_fn!r}.")
    return Scheduled(split_schedule(as_optimizer(optimizer))[0], schedule_fn)
