"""Aggregators with settings that suit model updates, for a builder's `model_aggregator`."""

import math
from collections.abc import Callable
from typing import Any

from tff_lite import aggregators
from tff_lite.aggregators import AggregationFactory

Decorator = Callable[[AggregationFactory], AggregationFactory]

# Where adaptive zeroing starts. Under privacy it stays there, as a moving bound would leak the norms.
_PRIVATE_ZEROING_NORM = 21.0


def robust_aggregator(
    *,
    zeroing: bool = True,
    clipping: bool = True,
    weighted: bool = True,
    debug_measurements_fn: Decorator | None = None,
) -> AggregationFactory:
    """A mean that zeroes extreme updates and clips the largest fifth, at bounds that adapt.

    It guards against faults. Against attackers, use `tff.aggregators.MedianFactory` or its kin.
    """
    return _guarded(_mean(weighted, debug_measurements_fn), zeroing, clipping)


def compression_aggregator(
    *,
    zeroing: bool = True,
    clipping: bool = True,
    weighted: bool = True,
    debug_measurements_fn: Decorator | None = None,
    **quantization: Any,
) -> AggregationFactory:
    """`robust_aggregator` that uploads tensors of more than 20,000 entries at 8 bits, without bias.

    `quantization_bits`, `threshold` and `seed` go to `EncodedSumFactory.quantize_above_threshold`.
    """
    values = aggregators.EncodedSumFactory.quantize_above_threshold(**quantization)
    return _guarded(_mean(weighted, debug_measurements_fn, values), zeroing, clipping)


def secure_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """`robust_aggregator` with every sum a secure one. It simulates the arithmetic, not the cryptography."""
    bound = aggregators.PrivateQuantileEstimationProcess.no_noise(
        50.0, 0.95, 1.0, 2.0, secure_estimation=True
    )
    divisor = aggregators.SecureSumFactory(2**20 - 1 if weighted else 1, 0)
    mean = _mean(weighted, None, aggregators.SecureSumFactory(bound), divisor)
    return _guarded(mean, zeroing, clipping)


def dp_aggregator(
    noise_multiplier: float, clients_per_round: float, zeroing: bool = True, *, seed: int | None = None
) -> AggregationFactory:
    """An unweighted mean with differential privacy for each client, and a clip that adapts privately.

    `zeroing` drops updates with an entry beyond 21. Noise comes from the system's entropy; `seed` makes
    it repeat, for experiments. `.privacy` gives the epsilon, and the sampling that it assumes.
    """
    mean = aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
        noise_multiplier, clients_per_round, seed=seed
    )
    return _guarded(mean, zeroing, clipping=False)


def ddp_secure_aggregator(
    noise_multiplier: float,
    expected_clients_per_round: float,
    bits: int = 20,
    zeroing: bool = True,
    rotation_type: str = "hd",
    *,
    seed: int | None = None,
) -> AggregationFactory:
    """`dp_aggregator` with integer noise inside a simulated secure sum of `bits` bits."""
    mean = aggregators.DifferentiallyPrivateFactory.distributed_skellam(
        noise_multiplier, expected_clients_per_round, bits=bits, rotation_type=rotation_type, seed=seed
    )
    return _guarded(mean, zeroing, clipping=False)


def _mean(weighted: bool, decorate: Decorator | None, *sums: Any) -> AggregationFactory:
    mean = (aggregators.MeanFactory if weighted else aggregators.UnweightedMeanFactory)(*sums)
    return decorate(mean) if decorate else mean


def _guarded(inner: AggregationFactory, zeroing: bool, clipping: bool) -> AggregationFactory:
    quantile, secure = aggregators.PrivateQuantileEstimationProcess.no_noise, inner.is_secure
    counter = aggregators.SecureSumFactory(1, 0) if secure else None
    if clipping:
        inner = aggregators.clipping_factory(
            quantile(1.0, 0.8, 0.2, secure_estimation=secure), inner, counter
        )
    if not zeroing:
        return inner
    bound = (
        _PRIVATE_ZEROING_NORM if inner.is_private else quantile(10.0, 0.98, math.log(10), 2.0, 1.0, secure)
    )
    return aggregators.zeroing_factory(bound, inner, zeroed_count_sum_factory=counter)
