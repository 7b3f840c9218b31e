"""The defaults that every algorithm shares: plain broadcast, a mean, and SGD at rate 1 on the server."""

from typing import Any

from tff_lite.aggregators import MeanFactory, UnweightedMeanFactory
from tff_lite.aggregators.factory import AggregationFactory, checked_factory
from tff_lite.learning.optimizers import as_optimizer, build_sgdm
from tff_lite.learning.templates import (
    LearningProcess,
    LocalTraining,
    build_apply_optimizer_finalizer,
    build_broadcast_process,
    build_client_work,
    compose_learning_process,
)
from tff_lite.learning.templates.client_work import ClientWeighting


def mean_or(aggregator: Any, *, weighted: bool | None = None) -> AggregationFactory:
    """Returns the user's aggregator or a mean. An algorithm that takes either kind leaves out `weighted`."""
    if aggregator is None:
        return UnweightedMeanFactory() if weighted is False else MeanFactory()
    factory = checked_factory(aggregator, "model_aggregator")
    if weighted is not None and factory.is_weighted != weighted:
        kinds = ("unweighted", "weighted")
        raise TypeError(
            f"`model_aggregator` is {kinds[factory.is_weighted]}, but this algorithm is {kinds[weighted]}. "
            f"Use its build_{kinds[factory.is_weighted]}_... twin."
        )
    return factory


def assemble(
    training: LocalTraining,
    server_optimizer: Any,
    distributor: Any,
    factory: AggregationFactory,
    metrics_aggregator: Any,
    weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
) -> LearningProcess:
    """Makes a learning process around `training`. Under an unweighted `factory`, clients count equally."""
    model, split = training.model, training.split
    weighting = weighting if factory.is_weighted else ClientWeighting.UNIFORM
    work = build_client_work(training, weighting, metrics_aggregator)
    update_type, weight_type = work.next.type_signature.result.result.member
    aggregator = (
        factory.create(update_type, weight_type) if factory.is_weighted else factory.create(update_type)
    )
    # The process of a user's own wrapper does not know to say so.
    aggregator.is_private, aggregator.is_secure = factory.is_private, factory.is_secure
    optimizer = as_optimizer(
        build_sgdm(1.0) if server_optimizer is None else server_optimizer,
        split.sent(model.weight_paths.trainable),
    )
    return compose_learning_process(
        lambda: model.initial_weights,
        distributor or build_broadcast_process(split.type),
        work,
        aggregator,
        build_apply_optimizer_finalizer(optimizer, split.type, positions=split.trainable),
    )
