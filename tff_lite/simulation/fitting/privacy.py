"""What `fit` needs to know of a private run: the noise, the sampling, and what has been spent."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

from tff_lite.aggregators import AggregationFactory, DifferentiallyPrivateFactory
from tff_lite.aggregators.checks import checked_number
from tff_lite.learning import algorithms
from tff_lite.simulation.datasets.client_data import ClientData


@dataclasses.dataclass(frozen=True)
class Privacy:
    """Differential privacy for `fit`: for each client, or with the algorithm "dp_sgd" for each record.

    Attributes:
        epsilon: The budget. `fit` stops before passing it, and sets the noise to last every round
            unless `noise_multiplier` or a private aggregator has set it.
        delta: By default 1e-5, or the power of ten under a tenth of 1 / (clients or records) if that is less.
        clip: The bound on the L2 norm of a client's update, or of a record's gradient. By default 1.
        noise_multiplier: The noise's deviation over `clip`.
        public_validation: States that the validation data needs no protection, so that its metrics
            may be released and may choose the best round.
        release_metrics: Also reports the training and validation metrics, which have no noise.
        seed: Makes the noise and the sampling repeat, for experiments. Such a run is not private.
    """

    epsilon: float | None = None
    delta: float | None = None
    clip: float | None = None
    noise_multiplier: float | None = None
    public_validation: bool = False
    release_metrics: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, most in (
            ("epsilon", math.inf),
            ("delta", 0.5),
            ("clip", math.inf),
            ("noise_multiplier", math.inf),
        ):
            if getattr(self, name) is not None:
                checked_number(getattr(self, name), name, high=most)

    def check_run(self, data: ClientData, *, validates: bool, keeps_best: bool) -> None:
        """Refuses whatever would reveal the data without noise."""
        if data.uses_exact_statistics:
            raise ValueError(
                "The data was scaled and encoded with its own exact statistics, which no privacy budget "
                "covers. State public ones with `preprocessing`."
            )
        if keeps_best and not self.public_validation:
            raise ValueError(
                "`patience` would choose a round by looking at the validation data without noise. "
                "Leave it out, or state that this data is public with `public_validation`."
            )
        if validates and not (self.public_validation or self.release_metrics):
            raise ValueError(
                "Validation metrics have no noise. Leave out `validation_data`, state that it is public with "
                "`public_validation`, or accept the leak with `release_metrics`."
            )

    def delta_for(self, units: int) -> float:
        return self.delta or float(f"1e-{max(5, math.ceil(math.log10(10 * max(units, 1))))}")

    def noise(self, calibrate: Callable[[float], float]) -> float:
        if self.noise_multiplier is None and self.epsilon is None:
            raise ValueError("A private run needs an `epsilon`, or else a `noise_multiplier`.")
        return self.noise_multiplier or calibrate(self.epsilon or 0.0)


@dataclasses.dataclass(frozen=True)
class Accountant:
    """The guarantee of one run. `epsilon(state, rounds)` is the cost of a state after so many releases."""

    privacy: Privacy
    unit: Literal["client", "record"]
    delta: float
    noise_multiplier: float
    sampling: Literal["uniform", "poisson", "cyclic"]
    epsilon: Callable[[Any, int], float]

    def columns(self, state: Any, rounds: int) -> dict[str, Any]:
        return {"epsilon": self.epsilon(state, rounds), "delta": self.delta, "privacy_unit": self.unit}

    def __str__(self) -> str:
        budget = f"epsilon at most {self.privacy.epsilon:g}, " if self.privacy.epsilon else ""
        seeded = " The noise is seeded, so this run is not private." * (self.privacy.seed is not None)
        noise = f"noise multiplier {self.noise_multiplier:.3g}"
        return f"Privacy for each {self.unit}: {budget}delta {self.delta:g}, {noise}.{seeded}"


def protect_clients(
    privacy: Privacy,
    aggregator: AggregationFactory | None,
    cohort: float | None,
    population: int,
    rounds: int,
) -> tuple[Accountant, AggregationFactory, float]:
    """Also returns the aggregator with its noise set, and the size of cohort that it expects."""
    if aggregator is None:
        aggregator = DifferentiallyPrivateFactory.gaussian_fixed(
            0.0, population if cohort is None else cohort, privacy.clip or 1.0, seed=privacy.seed
        )
    elif privacy.clip is not None:
        raise ValueError("`aggregator` has its own clip. Leave out `clip`, or else the aggregator.")
    if (accounting := aggregator.privacy) is None:
        raise ValueError(
            "`aggregator` gives no privacy guarantee. Leave it out, or use tff.learning.dp_aggregator."
        )
    if cohort not in (None, accounting.clients_per_round):
        raise ValueError(
            f"`clients_per_round` is {cohort}, but the aggregator expects {accounting.clients_per_round}."
        )
    delta, noise = privacy.delta_for(population), accounting.noise_multiplier
    if privacy.noise_multiplier or not noise:
        run: dict[str, Any] = {"rounds": rounds, "population": population, "delta": delta}
        noise = privacy.noise(lambda epsilon: accounting.calibrated(epsilon, **run).noise_multiplier)
        aggregator = aggregator.with_noise_multiplier(noise)
    spending = dataclasses.replace(accounting, noise_multiplier=noise)

    def epsilon(_: Any, releases: int) -> float:
        return spending.epsilon(rounds=releases, population=population, delta=delta)

    accountant = Accountant(privacy, "client", delta, noise, accounting.sampling, epsilon)
    return accountant, aggregator, accounting.clients_per_round


def protect_records(
    privacy: Privacy, data: ClientData, options: dict[str, Any], rounds: int
) -> tuple[Accountant, dict[str, Any]]:
    """Also returns DP-SGD's `options`, with the noise set as if every site took part in every round."""
    sizes = [data.num_examples(client) for client in data]
    delta, steps = privacy.delta_for(sum(sizes)), {name: options[name] for name in ("batch_size", "epochs")}
    noise = options.get("noise_multiplier") or privacy.noise(
        lambda epsilon: algorithms.dp_sgd_noise_multiplier(
            epsilon, delta=delta, rounds=rounds, num_records=[size for size in sizes if size], **steps
        )
    )

    def epsilon(state: Any, _: int) -> float:
        return max(algorithms.dp_sgd_epsilons(state, delta=delta).values(), default=0.0)

    settled = {"clip": privacy.clip or 1.0, "noise_seed": privacy.seed, **options, "noise_multiplier": noise}
    return Accountant(privacy, "record", delta, noise, "uniform", epsilon), settled
