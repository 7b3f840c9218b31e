"""Distributed differential privacy: Skellam noise inside a modular secure sum (Agarwal et al. 2021)."""

import dataclasses
import math

import tensorflow as tf

from tff_lite.aggregators.basic import concat_factory
from tff_lite.aggregators.checks import checked_integer
from tff_lite.aggregators.discretization import DiscretizationFactory, rounded_squared_norm_bound
from tff_lite.aggregators.factory import Outputs, Steps, StepwiseFactory, mapped, run
from tff_lite.aggregators.privacy.mechanisms import NoisySum
from tff_lite.aggregators.randomness import Keys
from tff_lite.aggregators.rotation import DiscreteFourierTransformFactory, HadamardTransformFactory
from tff_lite.aggregators.secure import SecureModularSumFactory, wrapped
from tff_lite.aggregators.tensors import size_of
from tff_lite.frontend import Value
from tff_lite.types import Type

_ROTATIONS = {"hd": HadamardTransformFactory, "dft": DiscreteFourierTransformFactory}
_DEVIATIONS_IN_RANGE = 6  # A coordinate then wraps around about twice in a billion.
_LARGEST_SCALE = 1e6

# At whole orders, the Rényi divergence of Skellam noise with variance v is at most 1 + 2.5 / v times
# the Gaussian's. This much more variance makes up for that, so the Gaussian's accountant applies.
_EXTRA_VARIANCE = 2.5


@dataclasses.dataclass(frozen=True)
class _SkellamModularSum(StepwiseFactory):
    """Sums integer vectors and noise modulo 2**bits.

    In the protocol each of n clients adds a share of variance 1/n of the whole. Skellam variables add
    up to a Skellam variable, so one draw of the total has exactly the same distribution.
    """

    variance: float
    bits: int
    seed: int | None

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        modulus, keys = 2**self.bits, Keys(self.seed, "skellam noise")
        secure_sum = SecureModularSumFactory(modulus).create(value_type)

        def add_noise(total: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            rate = tf.constant(self.variance / 2, tf.float64)
            gain, loss = tf.unstack(tf.random.stateless_poisson([2, *total.shape], key, rate, tf.int64))
            return tf.cast(
                wrapped(tf.cast(total, tf.int64) + gain - loss, -modulus // 2, modulus), total.dtype
            )

        def step(state: Value, value: Value) -> Outputs:
            state, key = keys.next(state)
            _, total, measurements = run(secure_sum, secure_sum.initialize(), value)
            return state, mapped(add_noise, total, key), measurements

        return keys.initialize, step


@dataclasses.dataclass(frozen=True)
class DistributedSum(NoisySum):
    """Rotates, scales as far as `bits` allow, rounds, and sums with noise under a modulus."""

    clients_per_round: float
    bits: int
    rotation_type: str

    discrete = True

    def __post_init__(self) -> None:
        checked_integer(self.bits, "bits", 1, 24)
        if self.rotation_type not in _ROTATIONS:
            raise ValueError(f"`rotation_type` must be 'hd' or 'dft', but got {self.rotation_type!r}.")

    @property
    def is_secure(self) -> bool:
        return True

    def _scale(self, size: int) -> float:
        """The largest scale at which the values, their rounding errors and the noise all fit the range."""
        clients = self.clients_per_round + 3 * math.sqrt(self.clients_per_round)  # Cohorts vary.
        room = (2 ** (self.bits - 1) / _DEVIATIONS_IN_RANGE) ** 2 - clients / 4 - _EXTRA_VARIANCE
        room -= self.noise_multiplier**2 * rounded_squared_norm_bound(0, size)
        scale = math.sqrt(max(room, 0) / (clients**2 / size + self.noise_multiplier**2)) - 0.5
        if scale < 1:
            raise ValueError(
                f"A secure sum of {self.bits} bits would overflow with {self.clients_per_round:g} clients, "
                f"{size} entries and this much noise. Raise `bits`."
            )
        return float(math.floor(min(scale, _LARGEST_SCALE)))  # Exact in float32.

    def _steps(self, value_type: Type, *_: Type) -> Steps:
        rotation = _ROTATIONS[self.rotation_type]
        size = rotation.padded_size(size_of(value_type))
        scale = self._scale(size)
        variance = self.noise_multiplier**2 * rounded_squared_norm_bound(scale, size)
        noisy_sum = _SkellamModularSum(variance and variance + _EXTRA_VARIANCE, self.bits, self.seed)
        discretized = DiscretizationFactory(noisy_sum, scale, True, prior_norm_bound=1.0, seed=self.seed)
        process = concat_factory(rotation(discretized)).create(value_type)
        return process.initialize, lambda state, value: run(process, state, value)
