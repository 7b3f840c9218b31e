"""Federated k-means: mini-batch k-means (Sculley 2010) whose batch is a cohort's data."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.basic import checked_sum
from tff_lite.aggregators.checks import checked_integer
from tff_lite.aggregators.factory import mapped, nothing
from tff_lite.frontend import (
    Value,
    federated_among,
    federated_computation,
    federated_map,
    federated_sum,
    federated_value,
    federated_zip,
    sequence_reduce,
    tf_computation,
)
from tff_lite.learning.templates import (
    ClientResult,
    ClientWorkProcess,
    FinalizerProcess,
    LearningProcess,
    build_broadcast_process,
    compose_learning_process,
)
from tff_lite.learning.templates.finalizers import all_finite
from tff_lite.templates import MeasuredProcessOutput
from tff_lite.types import SERVER, SequenceType, TensorType, at_clients, at_server, to_type


def build_fed_kmeans(
    num_clusters: int,
    data_shape: Sequence[int],
    random_seed: Any = None,
    distributor: Any = None,
    sum_aggregator: Any = None,
    *,
    batched: bool = False,
) -> LearningProcess:
    """Each round moves every centroid to the mean of all the points that were ever assigned to it.

    The model's weights are the centroids. They start as standard normal draws that count as one point
    each; give better ones with `set_model_weights`. An empty client, or one with a point that is not
    finite, is left out.

    Args:
        num_clusters: The number of centroids.
        data_shape: The shape of one point, which is float32.
        random_seed: An integer or a pair of them, for the first centroids.
        distributor: A `DistributionProcess`; by default a plain broadcast.
        sum_aggregator: An unweighted factory that adds up the clusters' sums and counts.
        batched: Whether clients give batches of points, which is much faster, in place of single ones.
    """
    shape = [checked_integer(num_clusters, "num_clusters", 1), *data_shape]
    centroids_type, counts_type = TensorType(np.float32, shape), TensorType(np.float32, shape[:1])
    seed = random.getrandbits(31) if random_seed is None else random_seed
    factory = checked_sum(sum_aggregator, "sum_aggregator")
    # A private aggregator gives the mean over the expected cohort.
    scale = factory.privacy.clients_per_round if factory.privacy else 1.0
    aggregator = factory.create(to_type((centroids_type, counts_type)))
    aggregator.is_private = factory.is_private
    return compose_learning_process(
        tf_computation(lambda: tf.random.stateless_normal(shape, (seed, 0) if np.isscalar(seed) else seed)),
        distributor or build_broadcast_process(centroids_type),
        _assigning(centroids_type, TensorType(np.float32, [None] * batched + shape[1:])),
        aggregator,
        _averaging(centroids_type, counts_type, scale),
    )


def _assigning(centroids_type: Any, element_type: TensorType) -> ClientWorkProcess:
    clusters = centroids_type.shape[0]

    @tf_computation
    def assign(totals: Any, element: tf.Tensor, centroids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        centres = tf.reshape(centroids, [clusters, -1])
        points = tf.reshape(element, [-1, centres.shape[1]])
        # Far from the origin, float32 would lose the distances in the squares.
        wide_points, wide_centres = tf.cast(points, tf.float64), tf.cast(centres, tf.float64)
        scores = tf.reduce_sum(wide_centres**2, 1) - 2 * tf.matmul(
            wide_points, wide_centres, transpose_b=True
        )
        members = tf.one_hot(tf.argmin(scores, 1), clusters)
        sums = tf.reshape(tf.matmul(members, points, transpose_a=True), centroids.shape)
        return totals[0] + sums, totals[1] + tf.reduce_sum(members, 0)

    @tf_computation
    def report(sums: tf.Tensor, counts: tf.Tensor) -> tuple[ClientResult, tf.Tensor]:
        weight = tf.where(all_finite(sums), tf.reduce_sum(counts), 0.0)
        return ClientResult((sums, counts), weight), weight > 0

    @federated_computation
    def visit(centroids: Value, points: Value) -> Value:
        zeros = np.zeros(centroids_type.shape, np.float32), np.zeros(clusters, np.float32)
        step = federated_computation(lambda totals, element: assign(totals, element, centroids))
        return report(*sequence_reduce(points, zeros, step))

    @federated_computation(at_server(()), at_clients(centroids_type), at_clients(SequenceType(element_type)))
    def next_fn(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        result, is_usable = federated_map(visit, (weights, client_data))
        total = federated_among(is_usable, federated_sum, result.update_weight)
        return MeasuredProcessOutput(state, result, federated_zip(OrderedDict(num_examples=total)))

    return ClientWorkProcess(federated_computation(nothing), next_fn)


def _averaging(centroids_type: Any, counts_type: TensorType, scale: float) -> FinalizerProcess:
    def average(counts: tf.Tensor, centroids: tf.Tensor, update: Any) -> tuple[tf.Tensor, tf.Tensor]:
        column = [-1] + [1] * (centroids.shape.rank - 1)
        sums, added = update[0] * scale, tf.maximum(update[1] * scale, 0.0)  # Noise can make it negative.
        shift = (sums - tf.reshape(added, column) * centroids) / tf.reshape(counts + added, column)
        return counts + added, centroids + shift

    @federated_computation(
        at_server(counts_type), at_server(centroids_type), at_server((centroids_type, counts_type))
    )
    def next_fn(state: Value, weights: Value, update: Value) -> MeasuredProcessOutput:
        counts, centroids = mapped(average, state, weights, update)
        return MeasuredProcessOutput(counts, centroids, nothing())

    ones = np.ones(centroids_type.shape[0], np.float32)
    return FinalizerProcess(federated_computation(lambda: federated_value(ones, SERVER)), next_fn)
