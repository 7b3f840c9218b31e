"""FedNova (Wang et al. 2020, "Tackling the Objective Inconsistency Problem")."""

from collections import OrderedDict
from typing import Any, Unpack

import tensorflow as tf

from tff_lite.aggregators.checks import checked_number
from tff_lite.aggregators.tensors import scaled
from tff_lite.frontend import Value, federated_mean, federated_zip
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
from tff_lite.learning.templates.local_training import Server, Tensors, divided


class NormalizedTraining(LocalTraining):
    """A pace weight, whose gradient is always 1, measures the paper's `|a|` for any optimizer."""

    def __init__(
        self, model_fn: Any, optimizer_fn: Any, effective_steps: float | None, **options: Any
    ) -> None:
        super().__init__(model_fn, optimizer_fn, **options)
        self._pacer = split_schedule(as_optimizer(optimizer_fn, ["pace"]))[0]
        self._fixed = None if effective_steps is None else checked_number(effective_steps, "effective_steps")

    def first_shared(self) -> Any:
        return OrderedDict(effective_steps=self._fixed or 0.0)

    def start(self, visit: Visit) -> tuple[Progress, Any]:
        state = self._pacer.set_hparams(self._pacer.initialize((tf.TensorSpec([1]),)), visit.hparams)
        return super().start(visit)[0]._replace(carry=(state, (tf.zeros([1]),))), ()

    def descend(self, progress: Progress, gradients: Tensors, size: tf.Tensor, context: Any) -> Progress:
        state, pace = progress.carry
        paced = progress._replace(carry=self._pacer.next(state, pace, (tf.ones([1]),)))
        return super().descend(paced, gradients, size, context)

    def finish(self, visit: Visit, end: Progress) -> Outcome:
        rate = tf.cast(visit.hparams.get(LEARNING_RATE_KEY, 1.0), tf.float32)
        steps = tf.math.divide_no_nan(-tf.squeeze(end.carry[1][0]), rate)
        return Outcome(divided(super().finish(visit, end).update, steps), notes=steps)

    def observe(self, shared: Value, steps: Value, weight: Value) -> Value:
        if self._fixed:
            return shared
        return federated_zip(OrderedDict(effective_steps=federated_mean(steps, weight)))

    def receive(self, server: Server, update: Tensors, extras: Any) -> tuple[Any, Tensors]:
        return server.shared, scaled(update, server.shared["effective_steps"])


def build_fed_nova(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    effective_steps: float | None = None,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """FedAvg in which clients that take more steps do not pull harder.

    Each update is divided by its client's steps, with momentum allowed for, and the aggregate is
    multiplied by `effective_steps`: by default, the clients' weighted mean. Clients count by their
    examples, or equally if `model_aggregator` is unweighted.
    """
    mean = mean_or(model_aggregator)
    if effective_steps is None and (mean.is_private or mean.is_secure):
        raise ValueError(
            "The clients' numbers of steps would reach the model without the protection of "
            "`model_aggregator`. Pass `effective_steps`, such as a typical client's number of batches."
        )
    training = NormalizedTraining(model_fn, client_optimizer_fn, effective_steps, **options)
    return assemble(training, server_optimizer_fn, model_distributor, mean, metrics_aggregator)
