"""FedSGD (McMahan et al. 2017): one step of gradient descent on the cohort's data each round."""

from typing import Any, Unpack

import tensorflow as tf

from tff_lite.learning.algorithms.assembly import assemble, mean_or
from tff_lite.learning.optimizers import Optimizer, build_sgdm
from tff_lite.learning.templates import (
    LearningProcess,
    LocalTraining,
    Outcome,
    Progress,
    TrainingOptions,
    Visit,
)
from tff_lite.learning.templates.local_training import Tensors, add_gradients, divided


class _StandStill(Optimizer):
    def initialize(self, specs: Any) -> Any:
        return ()

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        return state, weights


class FullGradient(LocalTraining):
    def start(self, visit: Visit) -> tuple[Progress, Any]:
        return super().start(visit)[0]._replace(carry=self.zeros()), ()

    def descend(self, progress: Progress, gradients: Tensors, size: tf.Tensor, context: Any) -> Progress:
        return progress._replace(carry=add_gradients(progress.carry, gradients, size))

    def finish(self, visit: Visit, end: Progress) -> Outcome:
        return Outcome(divided(end.carry, end.num_examples))


def build_fed_sgd(
    model_fn: Any,
    server_optimizer_fn: Any = None,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """Each client sends the gradient of all its data at the server's weights.

    The server's optimizer is SGD at rate 0.1 by default. Clients count by their examples, or equally if
    `model_aggregator` is unweighted. The other arguments are `build_weighted_fed_avg`'s.
    """
    training = FullGradient(model_fn, _StandStill(), **options)
    training.refuse_trainable_local_layers("FedSGD's clients take no steps")
    server = build_sgdm(0.1) if server_optimizer_fn is None else server_optimizer_fn
    return assemble(training, server, model_distributor, mean_or(model_aggregator), metrics_aggregator)
