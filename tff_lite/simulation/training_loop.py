"""The loop over rounds, which `fit` shares, and TFF's way to run it."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tff_lite.aggregators.checks import checked_integer
from tff_lite.program import GroupingReleaseManager, ProgramStateManager, ReleaseManager
from tff_lite.program.waiting import wait_for
from tff_lite.types.containers import fields_of

ROUND_NUMBER_KEY = "round_number"
ROUND_TIME_KEY = "round_time_in_seconds"
TRAINING_TIME_KEY = "training_time_in_seconds"
EVALUATION_TIME_KEY = "evaluation_time_in_seconds"
EVALUATION_METRICS_PREFIX = "evaluation/"

_LEHMER_MULTIPLIER, _LEHMER_MODULUS = 16807, 2**31 - 1

Metrics = OrderedDict[str, Any]


def each_round(
    state: Any,
    round_numbers: Iterable[int],
    train: Callable[[Any, int], Any],
    evaluate: Callable[[Any, int], Any],
) -> Iterator[tuple[int, Any, Metrics]]:
    """Yields each round's number, state and metrics. `evaluate` returns None for a round that it skips."""
    for round_num in round_numbers:
        start = time.perf_counter()
        state, measured = train(state, round_num)
        metrics = _by_name(measured)
        metrics[TRAINING_TIME_KEY], metrics[ROUND_NUMBER_KEY] = time.perf_counter() - start, round_num
        metrics.update(_evaluation(evaluate, state, round_num))
        metrics[ROUND_TIME_KEY] = time.perf_counter() - start
        yield round_num, state, metrics


def _evaluation(evaluate: Callable[[Any, int], Any], state: Any, round_num: int) -> Metrics:
    start = time.perf_counter()
    if (measured := evaluate(state, round_num)) is None:
        return OrderedDict()
    metrics = _by_name(measured) | {EVALUATION_TIME_KEY: time.perf_counter() - start}
    return OrderedDict((EVALUATION_METRICS_PREFIX + name, value) for name, value in metrics.items())


def _by_name(metrics: Any) -> Metrics:
    fields = fields_of(metrics)
    if fields is None or any(name is None for name, _ in fields):
        return OrderedDict(metrics=metrics)
    return OrderedDict((str(name), value) for name, value in fields)


def run_training_process(
    training_process: Any,
    training_selection_fn: Callable[[int], Any],
    total_rounds: int,
    evaluation_fn: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    evaluation_selection_fn: Callable[[int], Any] | None = None,
    rounds_per_evaluation: int = 1,
    program_state_manager: ProgramStateManager | None = None,
    rounds_per_saving_program_state: int = 1,
    metrics_managers: Iterable[ReleaseManager] | None = None,
) -> Any:
    """Runs rounds 1 to `total_rounds`, or resumes after the newest saved one, and returns the last state.

    Args:
        training_process: Has `initialize()`, and `next(state, data)`, which returns a state and metrics.
        training_selection_fn: Gives the data for a round number.
        evaluation_fn: Gives metrics for a state and `evaluation_selection_fn(round)`, also at round 0.
        program_state_manager: Saves the state at round 0, periodically and at the last round.
        metrics_managers: Each gets every round's metrics, before that round is saved.
    """
    checked_integer(total_rounds, "total_rounds", 0)
    checked_integer(rounds_per_evaluation, "rounds_per_evaluation", 1)
    checked_integer(rounds_per_saving_program_state, "rounds_per_saving_program_state", 1)
    if (evaluation_fn is None) != (evaluation_selection_fn is None):
        raise ValueError("Give both `evaluation_fn` and `evaluation_selection_fn`, or neither.")
    managers = list(metrics_managers or ())
    everyone = GroupingReleaseManager(managers)

    def train(state: Any, round_num: int) -> Any:
        output = training_process.next(state, training_selection_fn(round_num))
        return [value for _, value in fields_of(output) or ()]

    def evaluate(state: Any, round_num: int) -> Any:
        if evaluation_fn is None or evaluation_selection_fn is None or round_num % rounds_per_evaluation:
            return None
        return evaluation_fn(state, evaluation_selection_fn(round_num))

    def record(round_num: int, state: Any, metrics: Metrics) -> None:
        if metrics and managers:
            wait_for(everyone.release(metrics, round_num))
        is_due = round_num % rounds_per_saving_program_state == 0 or round_num == total_rounds
        if program_state_manager is not None and is_due:
            wait_for(program_state_manager.save(state, round_num))

    state = training_process.initialize()
    saved, done = wait_for(program_state_manager.load_latest(state)) if program_state_manager else (None, 0)
    if saved is None:
        record(0, state, _evaluation(evaluate, state, 0))
    else:
        state = saved
    rounds = each_round(state, range(done + 1, total_rounds + 1), train, evaluate)
    for round_num, state, metrics in rounds:
        record(round_num, state, metrics)
    return state


def build_uniform_sampling_fn(
    sample_range: Sequence[Any], replace: bool = False, random_seed: int | None = None
) -> Callable[[int, int], list[Any]]:
    """Returns `sample(round_num, size)`. With a seed, it draws what TFF does, from the round alone."""
    population = list(sample_range)
    start = (
        None if random_seed is None else np.random.RandomState(random_seed).randint(1, _LEHMER_MODULUS - 1)
    )

    def sample(round_num: int, size: int) -> list[Any]:
        if size > len(population) and not replace:
            raise ValueError(f"`size` is {size}, but there are only {len(population)} clients to draw from.")
        seed = start and pow(_LEHMER_MULTIPLIER, int(round_num), _LEHMER_MODULUS) * start % _LEHMER_MODULUS
        return [population[i] for i in np.random.RandomState(seed).choice(len(population), size, replace)]

    return sample
