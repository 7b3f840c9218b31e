"""A run in progress: rounds, validation, the best round, checkpoints and releases, in a safe order."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tff_lite.aggregators.checks import checked_integer
from tff_lite.learning import algorithms
from tff_lite.learning.algorithms.by_client import badness
from tff_lite.simulation.datasets.client_data import ClientData
from tff_lite.simulation.fitting.folders import RunFolder
from tff_lite.simulation.fitting.recipe import Recipe
from tff_lite.simulation.fitting.rows import Row, as_row
from tff_lite.simulation.training_loop import each_round


class Checkpoint(NamedTuple):
    """All that a run needs to go on. Cohorts and shuffles follow from the seed and the round.

    Attributes:
        rounds_spent: What privacy is charged for: `round`, and any that were released and then lost.
        log: The rows so far, as lines of JSON.
        best_state: None without early stopping.
        best_score: The monitored metric, with its sign turned so that lower is better.
    """

    state: Any
    best_state: Any
    round: int = 0
    rounds_spent: int = 0
    log: bytes = b""
    best_round: int = 0
    best_score: float = math.inf
    is_stalled: bool = False

    @property
    def rows(self) -> list[Row]:
        return list(map(json.loads, self.log.splitlines()))

    @property
    def kept(self) -> tuple[int, Any]:
        """The round and the state to leave the user with."""
        return (self.best_round, self.best_state) if self.best_round else (self.round, self.state)


@dataclasses.dataclass(frozen=True)
class Validation:
    """When to validate, and when to stop for want of improvement. The fields are `fit`'s arguments."""

    data: ClientData | None
    validation_freq: int
    patience: int | None
    monitor: str
    monitor_mode: str

    def check(self, recipe: Recipe) -> None:
        checked_integer(self.validation_freq, "validation_freq", 1)
        if self.monitor_mode not in ("auto", "min", "max"):
            raise ValueError(f"`monitor_mode` must be 'auto', 'min' or 'max', but is {self.monitor_mode!r}.")
        if self.patience is not None:
            checked_integer(self.patience, "patience", 1)
            if self.data is None:
                raise ValueError("`patience` needs `validation_data` to tell the best round.")
            if self.monitor not in (known := [f"val_{name}" for name in recipe.metric_names]):
                raise ValueError(f"`monitor` must be one of {known}, but is {self.monitor!r}.")
            if not self.sign(recipe):
                raise ValueError(
                    f"Say with `monitor_mode` whether the best {self.monitor} is the 'min' or the 'max'."
                )

    def sign(self, recipe: Recipe) -> int:
        """1 if a lower `monitor` is better, -1 if a higher one is, and 0 if nothing says."""
        return {"min": 1, "max": -1}.get(self.monitor_mode) or badness(
            recipe.model, self.monitor.removeprefix("val_")
        )

    def judged(self, latest: Checkpoint, row: Row, sign: int) -> Checkpoint:
        if self.patience is None or self.monitor not in row:
            return latest
        score = sign * row[self.monitor]
        if score < latest.best_score:
            return latest._replace(best_state=latest.state, best_round=latest.round, best_score=score)
        return latest._replace(is_stalled=latest.round - latest.best_round >= self.patience)


class Run:
    """Starts afresh, or from the folder's newest checkpoint.

    Attributes:
        latest: Where it has got to.
        stopped_by: As in `History`.
    """

    def __init__(self, recipe: Recipe, validation: Validation, folder: RunFolder | None) -> None:
        self._recipe, self._validation, self._folder = recipe, validation, folder
        state = recipe.process.initialize()
        self.latest = Checkpoint(state, None if validation.patience is None else state)
        self.stopped_by = "rounds"
        if folder is not None:
            self.latest = folder.load(self.latest) or self.latest
            self._charge_lost_rounds(folder)
            self.save(self.latest)

    def _charge_lost_rounds(self, folder: RunFolder) -> None:
        accountant, spent = self._recipe.accountant, folder.rounds_spent()
        if accountant is not None and spent > self.latest.rounds_spent:
            if accountant.sampling != "poisson":
                raise ValueError(
                    f"{folder.path} has released {spent} private rounds, but only round {self.latest.round} "
                    "can be resumed. The cost of running the others again cannot be accounted for."
                )
            self.latest = self.latest._replace(rounds_spent=spent)

    def rounds(self, last: int, checkpoint_every: int | None) -> Iterator[Row]:
        """Yields each round's row, once it is safe to release."""
        recipe, validation, folder = self._recipe, self._validation, self._folder
        accountant, sign = recipe.accountant, validation.sign(recipe)
        evaluation = validation.data and algorithms.build_evaluation_by_client(recipe.model)
        noised_only = accountant is not None and not accountant.privacy.release_metrics

        def validate(state: Any, round_num: int) -> Any:
            is_due = round_num % validation.validation_freq == 0 or round_num == last
            return evaluation(state, validation.data).pooled if evaluation and is_due else None

        remaining = () if self.latest.is_stalled else range(self.latest.round + 1, last + 1)
        for round_num, state, metrics in each_round(self.latest.state, remaining, recipe.train, validate):
            row, spent = as_row(metrics, noised_only=noised_only), self.latest.rounds_spent + 1
            if accountant is not None:
                row |= accountant.columns(state, spent)
                if row["epsilon"] > (accountant.privacy.epsilon or math.inf):
                    self.stopped_by = "privacy"  # This round is dropped unseen, so it costs nothing.
                    return
            log = self.latest.log + json.dumps(row).encode() + b"\n"
            reached = self.latest._replace(state=state, round=round_num, rounds_spent=spent, log=log)
            reached = validation.judged(reached, row, sign)
            if accountant:
                self.save(reached)  # Until its cost is on disk, not even the weights may leave.
            self.latest = reached
            if folder and (
                round_num % checkpoint_every == 0 if checkpoint_every else folder.is_checkpoint_due
            ):
                self.save(reached)
            yield row
            if self.latest.is_stalled:
                break
        if self.latest.is_stalled:
            self.stopped_by = "patience"

    def save(self, checkpoint: Checkpoint) -> None:
        """The ledger follows the checkpoint, so that a crash between the two costs no privacy."""
        if self._folder is None:
            return
        self._folder.save(checkpoint, checkpoint.round)
        accountant, spent = self._recipe.accountant, checkpoint.rounds_spent
        if accountant and spent > self._folder.rounds_spent():
            self._folder.record_spend(spent, accountant.columns(checkpoint.state, spent))
