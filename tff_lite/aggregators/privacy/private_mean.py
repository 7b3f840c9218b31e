"""The differentially private mean: clip, sum with noise, divide by the expected number of clients."""

import dataclasses
from collections import OrderedDict
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer, checked_number
from tff_lite.aggregators.factory import (
    Outputs,
    Steps,
    StepwiseFactory,
    UnweightedAggregationFactory,
    mapped,
    run,
)
from tff_lite.aggregators.privacy.accounting import PrivacyAccounting
from tff_lite.aggregators.privacy.distributed import DistributedSum
from tff_lite.aggregators.privacy.mechanisms import GaussianSum, NoisySum, TreeSum
from tff_lite.aggregators.quantile import LARGEST_BOUND, SMALLEST_BOUND, QuantileRule, count_below
from tff_lite.aggregators.randomness import Keys, standard_normal
from tff_lite.aggregators.tensors import global_norm, leaves, map_leaves, scaled, specs_of
from tff_lite.frontend import Value, federated_broadcast, federated_value
from tff_lite.types import SERVER, TensorType, Type, map_tensor_types, unflatten_as


@dataclasses.dataclass(frozen=True)
class DifferentiallyPrivateFactory(StepwiseFactory, UnweightedAggregationFactory):
    """A mean that hides whether any one client took part. Build it with one of the class methods.

    Each value is clipped in L2 norm (zeroed, if not finite), and the noisy sum is divided by
    `clients_per_round`, whatever the number that came. Noise is drawn from the system's entropy,
    unless `seed` is given: a seeded run repeats, and is not private against anyone who can guess the seed.
    """

    _sum: NoisySum  # Its noise multiplier is the whole cost of a round, the clip's update included.
    _clients_per_round: float
    _clip: float | QuantileRule
    _count_stddev: float | None = None

    @classmethod
    def gaussian_fixed(
        cls, noise_multiplier: float, clients_per_round: float, clip: float, *, seed: int | None = None
    ) -> Self:
        """Gaussian noise of deviation `noise_multiplier * clip` on the sum."""
        return cls(GaussianSum(noise_multiplier, seed), clients_per_round, clip)

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        *,
        seed: int | None = None,
    ) -> Self:
        """The clip follows a quantile of the norms, from a noisy count (Andrew et al. 2021).

        The count's deviation defaults to `clients_per_round / 20`. The sum gets a little more noise than
        `noise_multiplier`, so that both together cost what `gaussian_fixed` does.
        """
        rule = QuantileRule(initial_l2_norm_clip, target_unclipped_quantile, learning_rate)
        return cls(GaussianSum(noise_multiplier, seed), clients_per_round, rule, clipped_count_stddev)

    @classmethod
    def tree_aggregation(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        l2_norm_clip: float,
        record_specs: Any = None,
        noise_seed: int | None = None,
        use_efficient: bool = True,
    ) -> Self:
        """DP-FTRL, which needs no random sampling: later rounds cancel most of the earlier noise.

        The state holds that noise, so checkpoints must stay secret. `record_specs` is there for programs
        written for TFF: the shapes come from `create`.
        """
        return cls(TreeSum(noise_multiplier, noise_seed, use_efficient), clients_per_round, l2_norm_clip)

    @classmethod
    def distributed_skellam(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        clip: float | None = None,
        bits: int = 20,
        rotation_type: str = "hd",
        *,
        seed: int | None = None,
    ) -> Self:
        """Integer noise inside a simulated secure sum of `bits` bits. Without `clip`, the clip adapts."""
        noisy_sum = DistributedSum(noise_multiplier, seed, clients_per_round, bits, rotation_type)
        return cls(noisy_sum, clients_per_round, QuantileRule(0.1, 0.5, 0.2) if clip is None else clip)

    def __post_init__(self) -> None:
        if not isinstance(self._sum, NoisySum):
            raise TypeError(
                "Build a DifferentiallyPrivateFactory with gaussian_fixed, gaussian_adaptive, "
                "tree_aggregation or distributed_skellam. Queries of tensorflow_privacy are not supported."
            )
        if self._sum.seed is not None:
            checked_integer(self._sum.seed, "seed", 0)
        if not isinstance(self._clip, QuantileRule):
            checked_number(self._clip, "clip", SMALLEST_BOUND, LARGEST_BOUND)
        self._noise_shares()

    @property
    def privacy(self) -> PrivacyAccounting:
        noisy_sum = self._sum
        return PrivacyAccounting(
            noisy_sum.noise_multiplier, self._clients_per_round, noisy_sum.sampling, noisy_sum.discrete
        )

    def with_noise_multiplier(self, noise_multiplier: float) -> Self:
        return dataclasses.replace(
            self, _sum=dataclasses.replace(self._sum, noise_multiplier=noise_multiplier)
        )

    def _noise_shares(self) -> tuple[float, float]:
        """The noise multiplier of the sum, and the deviation of the count of unclipped clients."""
        total = float(self.privacy.noise_multiplier)
        if self._count_stddev is not None:
            count = checked_number(self._count_stddev, "clipped_count_stddev", low_allowed=True)
        else:
            count = self._clients_per_round / 20 if total else 0.0
        if not total or not isinstance(self._clip, QuantileRule):
            return total, count
        if total >= 2 * count:
            raise ValueError(
                f"An adaptive clip needs `noise_multiplier` ({total:g}) below twice the deviation of its "
                f"count ({count:g}, by default `clients_per_round` / 20). Use more clients or a fixed clip "
                "(DifferentiallyPrivateFactory.gaussian_fixed), or raise `clipped_count_stddev`."
            )
        return (total**-2 - (2 * count) ** -2) ** -0.5, count

    def _check_value_type(self, value_type: Type) -> None:
        self._require_floats(value_type)

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        multiplier, count_stddev = self._noise_shares()
        work = tf.float64 if any(spec.dtype == tf.float64 for spec in specs_of(value_type)) else tf.float32
        unit_type = map_tensor_types(lambda leaf: TensorType(work, leaf.shape), value_type)
        noisy_sum = dataclasses.replace(self._sum, noise_multiplier=multiplier).create(unit_type)
        rule = self._clip if isinstance(self._clip, QuantileRule) else None
        count_keys = Keys(self._sum.seed, "count noise")

        def to_unit_ball(value: Any, clip: tf.Tensor) -> tuple[Any, tf.Tensor]:
            norm = global_norm(value)
            factor = tf.where(tf.math.is_finite(norm), 1 / tf.maximum(norm, clip), 0.0)
            return scaled(map_leaves(lambda leaf: tf.cast(leaf, work), value), factor), norm

        def average(total: Any, clip: tf.Tensor) -> tuple[Any, Any]:
            means = leaves(scaled(total, tf.cast(clip, work) / float(self._clients_per_round)))
            result = unflatten_as(
                value_type, map(tf.cast, means, (spec.dtype for spec in specs_of(value_type)))
            )
            return result, OrderedDict(clip=clip, stddev=multiplier * clip)

        def adapt(clip: tf.Tensor, counts: Any, key: tf.Tensor) -> tf.Tensor:
            # Votes are plus or minus a half, so the exact number of clients is not used on its own.
            below, total = (tf.cast(count, tf.float64) for count in counts)
            votes = below - total / 2 + count_stddev * standard_normal([], key)
            fraction = tf.clip_by_value(votes / self._clients_per_round + 0.5, 0, 1)
            return rule.updated(clip, tf.cast(fraction, tf.float32))  # type: ignore[union-attr]

        def initialize() -> Any:
            first = self._clip.initial_estimate if isinstance(self._clip, QuantileRule) else self._clip
            clip = federated_value(np.float32(first), SERVER)
            return OrderedDict(clip=clip, count_key=count_keys.initialize(), agg_state=noisy_sum.initialize())

        def step(state: Value, value: Value) -> Outputs:
            clip, count_state = state["clip"], state["count_key"]
            unit, norm = mapped(to_unit_ball, value, federated_broadcast(clip))
            sum_state, total, of_sum = run(noisy_sum, state["agg_state"], unit)
            result, metrics = mapped(average, total, clip)
            if rule:
                count_state, key = count_keys.next(count_state)
                clip = mapped(adapt, clip, count_below(norm, clip, self.is_secure), key)
            new_state = OrderedDict(clip=clip, count_key=count_state, agg_state=sum_state)
            return new_state, result, OrderedDict(dp_query_metrics=metrics, dp=of_sum)

        return initialize, step
