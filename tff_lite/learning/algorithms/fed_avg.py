"""Federated averaging (McMahan et al. 2017), with any server optimizer (Reddi et al. 2021)."""

from typing import Any

from tff_lite.learning.algorithms.assembly import assemble
from tff_lite.learning.models import as_model
from tff_lite.learning.templates import LearningProcess, build_model_delta_client_work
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
    seed: int | None = None,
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
        seed: For random layers; by default it follows `keras.utils.set_random_seed`.
    """
    model = as_model(model_fn)
    work = build_model_delta_client_work(
        model, client_optimizer_fn, client_weighting, metrics_aggregator, seed=seed
    )
    return assemble(model, work, server_optimizer_fn, model_distributor, model_aggregator, weighted=True)


def build_unweighted_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    *,
    seed: int | None = None,
) -> LearningProcess:
    """`build_weighted_fed_avg` for unweighted aggregators, such as the private and Byzantine-robust ones."""
    model = as_model(model_fn)
    work = build_model_delta_client_work(
        model, client_optimizer_fn, ClientWeighting.UNIFORM, metrics_aggregator, seed=seed
    )
    return assemble(model, work, server_optimizer_fn, model_distributor, model_aggregator, weighted=False)
