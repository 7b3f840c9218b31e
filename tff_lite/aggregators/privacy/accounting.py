"""What a private aggregator spends, by the Rényi accountant of the `dp-accounting` library."""

import dataclasses
import functools
import math
from typing import Any, Literal, Self

import numpy as np
from absl import logging

from tff_lite.aggregators.checks import checked_integer, checked_number

_INTEGER_ORDERS = (*range(2, 64), 128, 256, 512, 1024)


@dataclasses.dataclass(frozen=True)
class PrivacyAccounting:
    """The (epsilon, delta) of a run in which the protected unit is one client with all its data.

    The figures hold only if cohorts are drawn as `sampling` says:

    - "poisson": each round, every client joins independently and secretly with probability
      `clients_per_round / population`.
    - "cyclic" (tree aggregation): the clients are dealt into `population // clients_per_round`
      disjoint cohorts, which take turns in a fixed order. It need not be secret.

    `discrete` noise is accounted at whole Rényi orders only, as its bound is proved for those.
    """

    noise_multiplier: float
    clients_per_round: float
    sampling: Literal["poisson", "cyclic"] = "poisson"
    discrete: bool = False

    def __post_init__(self) -> None:
        checked_number(self.noise_multiplier, "noise_multiplier", low_allowed=True)
        checked_number(self.clients_per_round, "clients_per_round")

    def epsilon(self, *, rounds: int, population: int, delta: float) -> float:
        """The epsilon spent after `rounds` rounds; infinite if there is no noise."""
        import dp_accounting

        checked_number(delta, "delta", high=1)
        checked_integer(population, "population", math.ceil(self.clients_per_round))
        if checked_integer(rounds, "rounds", 0) == 0:
            return 0.0
        if self.noise_multiplier == 0:
            return math.inf
        if self.sampling == "poisson":
            rate, releases = self.clients_per_round / population, rounds
        else:
            rate, releases = 1.0, _tree_squared_sensitivity(rounds, int(population // self.clients_per_round))
        orders, divergences = _divergences(self.noise_multiplier, rate, self.discrete)
        return float(dp_accounting.rdp.compute_epsilon(orders, releases * divergences, delta)[0])

    def calibrated(self, epsilon: float, *, rounds: int, population: int, delta: float) -> Self:
        """Returns a copy with the least noise, to 0.1%, that keeps `rounds` rounds within `epsilon`."""
        checked_number(epsilon, "epsilon")
        checked_integer(rounds, "rounds", 1)

        def is_enough(noise: float) -> bool:
            trial = dataclasses.replace(self, noise_multiplier=noise)
            return trial.epsilon(rounds=rounds, population=population, delta=delta) <= epsilon

        too_little, enough = 1e-3, 1e4
        if not is_enough(enough):
            raise ValueError(
                f"No noise multiplier up to {enough:g} keeps {rounds} rounds within epsilon {epsilon} "
                f"at delta {delta}. Allow a larger epsilon or delta, or train for fewer rounds."
            )
        while enough > 1.001 * too_little:
            middle = math.sqrt(too_little * enough)
            too_little, enough = (too_little, middle) if is_enough(middle) else (middle, enough)
        return dataclasses.replace(self, noise_multiplier=enough)


def noise_multiplier_for(
    epsilon: float, *, delta: float, rounds: int, clients_per_round: float, population: int
) -> float:
    """The least noise multiplier with which `dp_aggregator` stays within (epsilon, delta)."""
    accounting = PrivacyAccounting(0.0, clients_per_round)
    return accounting.calibrated(epsilon, rounds=rounds, population=population, delta=delta).noise_multiplier


@functools.lru_cache(maxsize=4096)  # Divergences add up, so a run needs them once and not each round.
def _divergences(noise_multiplier: float, rate: float, discrete: bool) -> tuple[np.ndarray, Any]:
    import dp_accounting

    accountant = dp_accounting.rdp.RdpAccountant(_INTEGER_ORDERS if discrete else None)
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise_multiplier))

    def matters(record: Any) -> bool:  # It warns of each order that it leaves out, which is safe to do.
        return "failed to converge" not in str(record.msg)

    logging.get_absl_logger().addFilter(matters)
    try:
        accountant.compose(event)
    finally:
        logging.get_absl_logger().removeFilter(matters)
    return accountant.orders, accountant.rdp


def _tree_squared_sensitivity(rounds: int, period: int) -> int:
    """Bounds the sum, over the tree's nodes, of the squared number of one client's turns under each."""
    turns = math.ceil(rounds / period)
    total = 0
    for level in range(rounds.bit_length()):
        most = min(turns, math.ceil(2**level / period))
        total += turns // most * most**2 + (turns % most) ** 2
    return total
