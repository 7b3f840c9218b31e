"""Combining the clients' metric states into the metrics of their pooled data."""

from typing import Any

from tff_lite.aggregators.factory import mapped
from tff_lite.frontend import Value, federated_aggregate, federated_computation, tf_computation
from tff_lite.learning.models import Model
from tff_lite.types import without_placements


def merged_metrics(model: Model, states: Value) -> Value:
    """The metric state, at the server, of all the clients' data together."""
    merge = tf_computation(model.merge_metrics)
    return federated_aggregate(
        states, model.initial_metrics(), merge, merge, federated_computation(lambda state: state)
    )


def pooled_metrics(model: Model, states: Value, metrics_aggregator: Any = None) -> Value:
    """Merges, then finalizes; or does what a `metrics_aggregator(finalizers, state type)` builds."""
    if metrics_aggregator is not None:
        return metrics_aggregator(model.metric_finalizers(), without_placements(states.type_signature))(
            states
        )
    return mapped(model.finalize_metrics, merged_metrics(model, states))
