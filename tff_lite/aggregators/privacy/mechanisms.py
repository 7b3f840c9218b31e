"""Noisy sums of values whose L2 norm is at most 1. `noise_multiplier` is the noise's deviation."""

import dataclasses
from collections import OrderedDict
from typing import Any, ClassVar, Literal

import tensorflow as tf

from tff_lite.aggregators.factory import Outputs, Steps, StepwiseFactory, mapped, nothing
from tff_lite.aggregators.randomness import Keys, standard_normal, subkey
from tff_lite.aggregators.tensors import from_vector, size_of, to_vector
from tff_lite.frontend import Value, federated_eval, federated_sum, tf_computation
from tff_lite.types import SERVER, Type


@dataclasses.dataclass(frozen=True)
class NoisySum(StepwiseFactory):
    noise_multiplier: float
    seed: int | None

    sampling: ClassVar[Literal["poisson", "cyclic"]] = "poisson"
    discrete: ClassVar[bool] = False


def _plus(total: Any, noise: tf.Tensor, value_type: Type) -> Any:
    return from_vector(tf.cast(to_vector(total), tf.float64) + noise, value_type)


class GaussianSum(NoisySum):
    """Adds independent noise each round (McMahan et al. 2018)."""

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        keys = Keys(self.seed, "gaussian noise")

        def add_noise(total: Any, key: tf.Tensor) -> Any:
            return _plus(
                total, self.noise_multiplier * standard_normal([size_of(value_type)], key), value_type
            )

        def step(state: Value, value: Value) -> Outputs:
            state, key = keys.next(state)
            return state, mapped(add_noise, federated_sum(value), key), nothing()

        return keys.initialize, step


@dataclasses.dataclass(frozen=True)
class TreeSum(NoisySum):
    """Adds noise such that the running total of results has that of a binary tree (Kairouz et al. 2021).

    After t rounds the total holds one node's noise for each set bit of t. The state keeps those nodes,
    largest first, so that a later round can take them out again when it completes their parent. If
    `efficient`, a parent is averaged with its children, which lowers its variance (Honaker 2015).
    """

    efficient: bool

    sampling = "cyclic"

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        keys, size = Keys(self.seed, "tree noise"), size_of(value_type)

        def add_noise(total: Any, tree: Any, key: tf.Tensor) -> tuple[Any, Any]:
            rounds, nodes = tree["rounds"] + 1, tree["nodes"]

            def join(width: tf.Tensor, kept: tf.Tensor, node: tf.Tensor, key: tf.Tensor) -> tuple[Any, ...]:
                parent = standard_normal([size], key)
                if self.efficient:
                    own_share = 1 / (2 - 1 / tf.cast(width, tf.float64))
                    parent = own_share * parent + (1 - own_share) * (nodes[kept - 1] + node)
                return 2 * width, kept - 1, parent, subkey(key, "parent")

            leaf = (
                tf.constant(2, tf.int64),
                tf.shape(nodes)[0],
                standard_normal([size], key),
                subkey(key, "parent"),
            )
            _, kept, node, _ = tf.while_loop(lambda width, *_: rounds % width == 0, join, leaf)
            noise = self.noise_multiplier * (node - tf.reduce_sum(nodes[kept:], 0))
            grown = OrderedDict(rounds=rounds, nodes=tf.concat([nodes[:kept], [node]], 0))
            return _plus(total, noise, value_type), grown

        @tf_computation
        def sapling() -> Any:
            nodes = tf.raw_ops.PlaceholderWithDefault(
                input=tf.zeros([0, size], tf.float64), shape=[None, size]
            )
            return OrderedDict(rounds=tf.constant(0, tf.int64), nodes=nodes)

        def step(state: Value, value: Value) -> Outputs:
            keys_state, key = keys.next(state[0])
            result, tree = mapped(add_noise, federated_sum(value), state[1], key)
            return (keys_state, tree), result, nothing()

        return lambda: (keys.initialize(), federated_eval(sapling, SERVER)), step
