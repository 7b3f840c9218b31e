"""Who takes part in each round."""

import dataclasses
import functools
from typing import Literal

import numpy as np

from tff_lite.aggregators.checks import checked_integer, checked_number


@dataclasses.dataclass(frozen=True)
class Cohorts:
    """Draws a round's clients from the seed and the round alone, or with no seed from the system's entropy.

    Attributes:
        sampling: "uniform" draws exactly `size` clients; the others are as in `PrivacyAccounting`.
        dropout_rate: The chance that a client who was drawn never reports.
    """

    population: int
    size: float
    sampling: Literal["uniform", "poisson", "cyclic"]
    dropout_rate: float
    seed: int | None

    def __post_init__(self) -> None:
        (checked_number if self.sampling == "poisson" else checked_integer)(self.size, "clients_per_round", 0)
        if not 0 < self.size <= self.population:
            raise ValueError(
                f"`clients_per_round` is {self.size}, but must be from 1 to the {self.population} clients."
            )
        if checked_number(self.dropout_rate, "dropout_rate", high=1, low_allowed=True) == 1:
            raise ValueError("`dropout_rate` must be below 1, or no client ever reports.")

    def draw(self, round_num: int) -> tuple[list[int], int]:
        """The positions of the clients who report, and the number who dropped out."""
        rng = np.random.default_rng(None if self.seed is None else [self.seed, round_num])
        if self.sampling == "cyclic":
            drawn = self._turns[(round_num - 1) % len(self._turns)]
        else:
            # A binomial count of distinct clients is each joining independently, without a draw for each.
            is_poisson = self.sampling == "poisson"
            count = rng.binomial(self.population, self.size / self.population) if is_poisson else self.size
            drawn = rng.choice(self.population, int(count), replace=False)
        reporting = np.sort(drawn)[rng.random(len(drawn)) >= self.dropout_rate]
        return reporting.tolist(), len(drawn) - len(reporting)

    @functools.cached_property
    def _turns(self) -> np.ndarray:
        order = np.random.default_rng([self.seed or 0, 0]).permutation(self.population)
        return order[: self.population - self.population % int(self.size)].reshape(-1, int(self.size))
