"""Learning rates that follow the round number."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tff_lite.learning.optimizers.interface import LEARNING_RATE_KEY, Optimizer

Schedule = Callable[[tf.Tensor], Any]


@dataclasses.dataclass(frozen=True)
class Scheduled(Optimizer):
    """Takes its n-th step, counted from 0, at the rate `schedule(n)`."""

    inner: Optimizer
    schedule: Schedule

    def initialize(self, specs: Any) -> OrderedDict[str, Any]:
        return self._at(tf.constant(0), self.inner.initialize(specs))

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[OrderedDict[str, Any], Any]:
        inner_state, weights = self.inner.next(state["optimizer"], weights, gradients)
        return self._at(state["round_num"] + 1, inner_state), weights

    def get_hparams(self, state: Any) -> OrderedDict[str, Any]:
        return self.inner.get_hparams(state["optimizer"])

    def set_hparams(self, state: Any, hparams: Mapping[str, Any]) -> OrderedDict[str, Any]:
        """A learning rate set here lasts for one step, after which the schedule resumes."""
        inner_state = self.inner.set_hparams(state["optimizer"], hparams)
        return OrderedDict(round_num=state["round_num"], optimizer=inner_state)

    def _at(self, step: tf.Tensor, inner_state: Any) -> OrderedDict[str, Any]:
        rate = {LEARNING_RATE_KEY: self.schedule(step)}
        return OrderedDict(round_num=step, optimizer=self.inner.set_hparams(inner_state, rate))


def split_schedule(optimizer: Optimizer) -> tuple[Optimizer, Schedule | None]:
    """Separates an optimizer from its schedule, if it has one.

    A client's optimizer starts afresh each round, so its own step count cannot drive a schedule.
    Algorithms set the rate to `schedule(round)` instead.
    """
    return (optimizer.inner, optimizer.schedule) if isinstance(optimizer, Scheduled) else (optimizer, None)
