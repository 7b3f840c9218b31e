"""The folder of one run: its settings, checkpoints, privacy ledger and metrics."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tff_lite import program
from tff_lite.program.files import PathLike, write_text
from tff_lite.program.waiting import wait_for
from tff_lite.simulation.fitting.rows import Row
from tff_lite.simulation.fitting.settings import describe, first_difference

_VERSION = 1
_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 10
_SHARE_OF_TIME_FOR_CHECKPOINTS = 0.02


class RunFolder:
    """Nothing is written until `open`, and nothing is changed unless the run there is this one.

    Attributes:
        stored: The settings of the run to resume, if there is one.
    """

    def __init__(self, path: PathLike, resume: bool) -> None:
        self.path, self._resume = Path(path).expanduser(), resume
        self.stored = self._stored_settings()
        self._saved_round, self._next_save = -1, 0.0

    def _stored_settings(self) -> dict[str, Any] | None:
        if not self.path.exists() or all(entry.name.startswith(".") for entry in self.path.iterdir()):
            return None
        if not (self.path / "run.json").exists():
            raise FileExistsError(f"{self.path} holds other files. Choose a new or empty folder.")
        if not self._resume:
            raise FileExistsError(
                f"{self.path} already holds a run. Choose another folder, or continue it with `resume`."
            )
        return self._read("run.json", "settings")

    @contextlib.contextmanager
    def open(self, settings: dict[str, Any]) -> Iterator[None]:
        import filelock

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"Another run is writing to {self.path} right now.") from None
        with lock:
            if (stored := self._stored_settings()) is None:
                self._write("run.json", settings=describe(settings))
            elif difference := first_difference(stored, describe(settings)):
                name, old, new = difference
                raise ValueError(
                    f"Cannot resume {self.path}: `{name}` was {old!r:.200}, and is now {new!r:.200}. "
                    "Restore it, or start a new run in another folder."
                )
            self._checkpoints = program.FileProgramStateManager(
                self.path / "checkpoints", "round_", keep_total=3
            )
            for leftover in self.path.rglob(".partial.*"):
                leftover.unlink()
            yield

    def load(self, structure: Any, round_num: int | None = None) -> Any:
        """That round's checkpoint, or else the newest that is whole, or None."""
        if round_num is not None:
            return wait_for(self._checkpoints.load(round_num, structure))
        checkpoint, version = wait_for(self._checkpoints.load_latest(structure))
        if checkpoint is None and (self.path / "metrics.csv").exists():
            raise FileExistsError(
                f"{self.path} has results but no checkpoint to resume. Choose another folder."
            )
        self._saved_round = -1 if checkpoint is None else version
        return checkpoint

    @property
    def is_checkpoint_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, checkpoint: Any, round_num: int) -> None:
        if round_num > self._saved_round:
            start, self._saved_round = time.monotonic(), round_num
            wait_for(self._checkpoints.save(checkpoint, round_num))
            pause = (time.monotonic() - start) / _SHARE_OF_TIME_FOR_CHECKPOINTS
            self._next_save = start + max(pause, _LEAST_SECONDS_BETWEEN_CHECKPOINTS)

    def rounds_spent(self) -> int:
        """The private rounds ever released from here, which a lost checkpoint does not give back."""
        return self._read("privacy.json", "rounds") if (self.path / "privacy.json").exists() else 0

    def record_spend(self, rounds: int, row: Row) -> None:
        self._write("privacy.json", rounds=rounds, epsilon=row["epsilon"], delta=row["delta"])

    @contextlib.contextmanager
    def metrics_writer(self, earlier: list[Row]) -> Iterator[Callable[[Row], None]]:
        """Writes the metrics files afresh from a checkpoint's rows, so that none is lost or doubled."""
        (self.path / "metrics.csv").unlink(missing_ok=True)
        for events in self.path.glob("tensorboard/events.out.tfevents.*"):
            events.unlink()
        table = program.CSVFileReleaseManager(self.path / "metrics.csv", key_fieldname="round")
        board = program.TensorBoardReleaseManager(self.path / "tensorboard")

        def write(row: Row) -> None:
            table.write(row, row["round"])
            board.write(row, row["round"])

        with contextlib.closing(board):
            for row in earlier:
                write(row)
            yield write

    def _write(self, name: str, **fields: Any) -> None:
        write_text(self.path / name, json.dumps({"version": _VERSION, **fields}, indent=1) + "\n")

    def _read(self, name: str, field: str) -> Any:
        try:
            content = json.loads((self.path / name).read_bytes())
            version, value = content["version"], content.get(field)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{self.path / name} is damaged ({error}), so the run cannot be resumed."
            ) from None
        if version != _VERSION or value is None:
            raise ValueError(f"{self.path / name} has format {version}; this tff_lite reads {_VERSION}.")
        return value
