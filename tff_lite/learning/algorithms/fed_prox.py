"""FedProx (Li et al. 2020, "Federated Optimization in Heterogeneous Networks")."""

from typing import Any, Unpack

import tensorflow as tf

from tff_lite.aggregators.checks import checked_number
from tff_lite.learning.algorithms.assembly import assemble, mean_or
from tff_lite.learning.templates import LearningProcess, LocalTraining, Progress, TrainingOptions, Visit
from tff_lite.learning.templates.client_work import ClientWeighting
from tff_lite.learning.templates.local_training import Tensors


class ProximalTraining(LocalTraining):
    def __init__(self, model_fn: Any, strength: float, optimizer_fn: Any, **options: Any) -> None:
        super().__init__(model_fn, optimizer_fn, **options)
        self._strength = checked_number(strength, "proximal_strength", low_allowed=True)

    def start(self, visit: Visit) -> tuple[Progress, Tensors]:
        anchor = tuple(weight * -self._strength for weight in visit.weights.trainable)
        return super().start(visit)[0], anchor

    def descend(self, progress: Progress, gradients: Tensors, size: tf.Tensor, anchor: Tensors) -> Progress:
        pulled = list(gradients)
        for i in self.split.trainable:
            if gradients[i] is not None:
                own = progress.weights.trainable[i] * self._strength
                pulled[i] = tf.add_n([tf.convert_to_tensor(gradients[i]), own, anchor[i]])
        return super().descend(progress, tuple(pulled), size, ())


def build_weighted_fed_prox(
    model_fn: Any,
    proximal_strength: float,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """FedAvg with `proximal_strength / 2 * |w - w_server|^2` added to each client's loss.

    The term pulls towards the server's weights, as in the paper; TFF 0.87's pushes away. It is not part
    of the reported loss, and spares local layers. The other arguments are `build_weighted_fed_avg`'s.
    """
    training = ProximalTraining(model_fn, proximal_strength, client_optimizer_fn, **options)
    mean = mean_or(model_aggregator, weighted=True)
    return assemble(
        training, server_optimizer_fn, model_distributor, mean, metrics_aggregator, client_weighting
    )


def build_unweighted_fed_prox(
    model_fn: Any,
    proximal_strength: float,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """`build_weighted_fed_prox` for unweighted aggregators."""
    training = ProximalTraining(model_fn, proximal_strength, client_optimizer_fn, **options)
    mean = mean_or(model_aggregator, weighted=False)
    return assemble(training, server_optimizer_fn, model_distributor, mean, metrics_aggregator)
