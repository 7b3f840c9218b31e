"""Federated averaging (McMahan et al. 2017), with any server optimizer (Reddi et al. 2021)."""

from collections.abc import Callable
from typing import Any, Unpack

from tff_lite.learning.algorithms.assembly import assemble, mean_or
from tff_lite.learning.optimizers import LEARNING_RATE_KEY, as_optimizer, schedule_learning_rate
from tff_lite.learning.templates import LearningProcess, LocalTraining, TrainingOptions
from tff_lite.learning.templates.client_work import ClientWeighting


def build_weighted_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """Clients train locally, and the server's optimizer takes their weighted mean update as a gradient.

    Args:
        model_fn: A model from `tff.learning.models`, or a function that returns one.
        client_optimizer_fn: A tff_lite or Keras optimizer. Its state starts afresh each round.
        server_optimizer_fn: Likewise; by default SGD at rate 1, which adopts the clients' mean model.
        client_weighting: How much each client counts.
        model_distributor: A `DistributionProcess`; by default a plain broadcast.
        model_aggregator: A weighted aggregation factory; by default a mean.
        metrics_aggregator: By default, metrics equal their value on the pooled data.
        **options: `seed`, `update_hook` and `local_layers`; see `templates.TrainingOptions`.
    """
    training = LocalTraining(model_fn, client_optimizer_fn, **options)
    mean = mean_or(model_aggregator, weighted=True)
    return assemble(
        training, server_optimizer_fn, model_distributor, mean, metrics_aggregator, client_weighting
    )


def build_unweighted_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """`build_weighted_fed_avg` for unweighted aggregators, such as the private and Byzantine-robust ones."""
    training = LocalTraining(model_fn, client_optimizer_fn, **options)
    mean = mean_or(model_aggregator, weighted=False)
    return assemble(training, server_optimizer_fn, model_distributor, mean, metrics_aggregator)


def build_weighted_fed_avg_with_optimizer_schedule(
    model_fn: Any,
    client_learning_rate_fn: Callable[[Any], Any],
    client_optimizer_fn: Callable[[float], Any],
    server_optimizer_fn: Any = None,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """FedAvg whose clients use `client_optimizer_fn(client_learning_rate_fn(round))`, from round 0.

    Any algorithm takes a schedule through `tff.learning.optimizers.schedule_learning_rate`.
    """
    optimizer = as_optimizer(client_optimizer_fn(0.5))
    if optimizer.get_hparams(optimizer.initialize(())).get(LEARNING_RATE_KEY) != 0.5:
        raise ValueError(
            "`client_optimizer_fn` must use its argument, unchanged, as the learning rate. "
            "Do any scaling in `client_learning_rate_fn`."
        )
    training = LocalTraining(model_fn, schedule_learning_rate(optimizer, client_learning_rate_fn), **options)
    mean = mean_or(model_aggregator, weighted=True)
    return assemble(training, server_optimizer_fn, model_distributor, mean, metrics_aggregator)
