"""SCAFFOLD (Karimireddy et al. 2020), with the paper's second way to update the control variates."""

from typing import Any, Unpack

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer
from tff_lite.aggregators.tensors import asserted
from tff_lite.learning.algorithms.assembly import assemble, mean_or
from tff_lite.learning.optimizers import LEARNING_RATE_KEY, as_optimizer, split_schedule
from tff_lite.learning.templates import (
    LearningProcess,
    LocalTraining,
    Outcome,
    Progress,
    TrainingOptions,
    Visit,
)
from tff_lite.learning.templates.client_work import ClientWeighting
from tff_lite.learning.templates.local_training import Server, Tensors, add_gradients, divided


class CorrectedTraining(LocalTraining):
    """`shared` is the server's control variate, and `memory` the client's: its last mean gradient."""

    def __init__(
        self, model_fn: Any, optimizer_fn: Any, num_clients: int, cohort_size: float | None, **options: Any
    ) -> None:
        super().__init__(model_fn, optimizer_fn, **options)
        self._num_clients, self._cohort_size = checked_integer(num_clients, "num_clients", 1), cohort_size
        self._sums_gradients = not _is_plain_sgd(optimizer_fn)

    def first_shared(self) -> Tensors:
        return self.zeros()

    def first_memory(self) -> Tensors:
        return self.zeros()

    def start(self, visit: Visit) -> tuple[Progress, Tensors]:
        progress = super().start(visit)[0]._replace(carry=self.zeros() if self._sums_gradients else ())
        return progress, tuple(map(tf.subtract, visit.shared, visit.memory))

    def descend(self, progress: Progress, gradients: Tensors, size: tf.Tensor, drift: Tensors) -> Progress:
        corrected = list(gradients)
        for i, correction in zip(self.split.trainable, drift, strict=True):
            if gradients[i] is not None:
                corrected[i] = tf.convert_to_tensor(gradients[i]) + correction
        if self._sums_gradients:
            progress = progress._replace(carry=add_gradients(progress.carry, self.split.sent(corrected), 1))
        return super().descend(progress, tuple(corrected), size, ())

    def finish(self, visit: Visit, end: Progress) -> Outcome:
        update, steps = super().finish(visit, end).update, tf.cast(end.num_steps, tf.float32)
        if self._sums_gradients:
            mean_step = divided(end.carry, steps)
        else:
            mean_step = divided(update, steps * visit.hparams[LEARNING_RATE_KEY])
        change = tuple(map(tf.subtract, mean_step, visit.shared))
        return Outcome(update, extras=change, memory=tuple(map(tf.add, visit.memory, change)))

    def receive(self, server: Server, update: Tensors, change: Tensors) -> tuple[Any, Tensors]:
        message = f"`num_clients` must be the whole population, but a round had over {self._num_clients}."
        count = asserted(server.used <= self._num_clients, [message], server.used)
        share = (self._cohort_size or tf.cast(count, tf.float64)) / self._num_clients
        return add_gradients(server.shared, change, share), update


def _is_plain_sgd(optimizer_fn: Any) -> bool:
    """Only then does the distance moved give the mean gradient. With momentum 0.9 it is ten times that."""
    optimizer = split_schedule(as_optimizer(optimizer_fn, ["probe"]))[0]
    weight, gradient = tf.constant([2.0**20, 0.0]), tf.constant([0.0, 2.0**20])
    state, weights = optimizer.initialize((tf.TensorSpec([2]),)), (weight,)
    if LEARNING_RATE_KEY not in optimizer.get_hparams(state):
        return False
    state = optimizer.set_hparams(state, {LEARNING_RATE_KEY: 1.0})
    for _ in range(2):
        state, weights = optimizer.next(state, weights, (gradient,))
    return np.array_equal(weights[0], weight - 2 * gradient)


def build_scaffold(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    num_clients: int,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """FedAvg in which each client corrects its gradients for how its data differs from everyone's.

    `num_clients` is the size of the whole population. Clients need ids, count equally, and each keeps one
    model's worth of state. Their control variates go through `model_aggregator` along with the updates.
    """
    mean = mean_or(model_aggregator)
    cohort_size = mean.privacy.clients_per_round if mean.privacy else None
    training = CorrectedTraining(model_fn, client_optimizer_fn, num_clients, cohort_size, **options)
    uniform = ClientWeighting.UNIFORM
    return assemble(training, server_optimizer_fn, model_distributor, mean, metrics_aggregator, uniform)
