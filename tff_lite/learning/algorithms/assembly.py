"""The defaults that every algorithm shares: plain broadcast, a mean, and SGD at rate 1 on the server."""

from typing import Any

from tff_lite.aggregators import MeanFactory, UnweightedMeanFactory
from tff_lite.aggregators.factory import checked_factory
from tff_lite.learning.models import Model
from tff_lite.learning.optimizers import as_optimizer, build_sgdm
from tff_lite.learning.templates import (
    ClientWorkProcess,
    LearningProcess,
    build_apply_optimizer_finalizer,
    build_broadcast_process,
    compose_learning_process,
)
from tff_lite.types import infer_type


def assemble(
    model: Model,
    client_work: ClientWorkProcess,
    server_optimizer: Any,
    distributor: Any,
    aggregator: Any,
    *,
    weighted: bool,
) -> LearningProcess:
    weights = model.initial_weights
    weights_type = infer_type(weights)
    factory = checked_factory(
        aggregator or (MeanFactory() if weighted else UnweightedMeanFactory()), "model_aggregator"
    )
    if factory.is_weighted != weighted:
        kinds = ("unweighted", "weighted")
        raise TypeError(
            f"`model_aggregator` is {kinds[factory.is_weighted]}, but this algorithm is {kinds[weighted]}. "
            f"Use its build_{kinds[factory.is_weighted]}_... twin."
        )
    update_type, weight_type = client_work.next.type_signature.result.result.member
    aggregation = factory.create(update_type, weight_type) if weighted else factory.create(update_type)
    aggregation.is_private = factory.is_private  # A user's own wrapper does not know to say so.
    optimizer = as_optimizer(server_optimizer or build_sgdm(1.0), model.weight_paths.trainable)
    return compose_learning_process(
        lambda: weights,
        distributor or build_broadcast_process(weights_type),
        client_work,
        aggregation,
        build_apply_optimizer_finalizer(optimizer, weights_type),
    )
