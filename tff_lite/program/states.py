"""Saving a program's state, and loading it after a crash."""

import abc
import re
import warnings
from pathlib import Path
from typing import Any

from tff_lite.aggregators.checks import checked_integer
from tff_lite.program.checkpoint_files import DamagedCheckpointError, read_checkpoint, write_checkpoint
from tff_lite.program.files import PathLike


class ProgramStateExistsError(FileExistsError):
    pass


class ProgramStateNotFoundError(FileNotFoundError):
    pass


class ProgramStateManager(abc.ABC):
    """Stores numbered versions of a state. A `structure` is any state with the same containers."""

    @abc.abstractmethod
    async def get_versions(self) -> list[int] | None:
        """The saved versions in rising order, or None if there are none."""

    @abc.abstractmethod
    async def load(self, version: int, structure: Any) -> Any: ...

    @abc.abstractmethod
    async def save(self, program_state: Any, version: int) -> None: ...

    async def load_latest(self, structure: Any) -> tuple[Any, int]:
        """The newest state and its version, or `(None, 0)`."""
        versions = await self.get_versions()
        return (await self.load(max(versions), structure), max(versions)) if versions else (None, 0)


class FileProgramStateManager(ProgramStateManager):
    """Keeps each version in one file, `root_dir/<prefix><version>`, which appears only once it is whole.

    A state is a nest of arrays, numbers, strings and tables of client states. Nothing is pickled.

    Args:
        keep_total: How many versions to keep; 0 for all.
        keep_first: Whether the oldest version is one of them.
        keep_every_k: If above 1, versions that are multiples of it are kept as well.
    """

    def __init__(
        self,
        root_dir: PathLike,
        prefix: str = "program_state_",
        keep_total: int = 5,
        keep_first: bool = True,
        keep_every_k: int = 1,
    ) -> None:
        if not root_dir:
            raise ValueError("`root_dir` must name a folder, but is empty.")
        self._root, self._prefix, self._keep_first = Path(root_dir), prefix, keep_first
        self._keep_total = checked_integer(keep_total, "keep_total", 0)
        self._keep_every_k = checked_integer(keep_every_k, "keep_every_k", 1)
        self._root.mkdir(parents=True, exist_ok=True)

    async def get_versions(self) -> list[int] | None:
        pattern = re.compile(re.escape(self._prefix) + "(0|[1-9][0-9]*)")
        matches = (pattern.fullmatch(path.name) for path in self._root.iterdir())
        return sorted(int(match[1]) for match in matches if match) or None

    async def load(self, version: int, structure: Any) -> Any:
        if not self._path(version).exists():
            raise ProgramStateNotFoundError(f"There is no version {version} in {self._root}.")
        return read_checkpoint(self._path(version), structure)

    async def load_latest(self, structure: Any) -> tuple[Any, int]:
        """The newest state that is whole. Damaged ones after it are renamed `*.damaged`, with a warning."""
        damaged: dict[Path, Exception] = {}
        for version in reversed(await self.get_versions() or []):
            try:
                state = await self.load(version, structure)
            except DamagedCheckpointError as error:
                damaged[self._path(version)] = error
                continue
            for path, complaint in damaged.items():
                warnings.warn(f"{complaint} Falling back to {self._path(version).name}.", stacklevel=1)
                path.replace(f"{path}.damaged")
            return state, version
        if damaged:
            raise DamagedCheckpointError(
                f"{next(iter(damaged.values()))} No earlier one is whole. Start again in another folder."
            )
        return None, 0

    async def save(self, program_state: Any, version: int) -> None:
        if self._path(checked_integer(version, "version", 0)).exists():
            raise ProgramStateExistsError(f"Version {version} is already saved in {self._root}.")
        write_checkpoint(self._path(version), program_state)
        versions = await self.get_versions() or []
        surplus = max(0, len(versions) - self._keep_total) if self._keep_total else 0
        for old in versions[self._keep_first : -1][:surplus]:
            if self._keep_every_k == 1 or old % self._keep_every_k:
                self._path(old).unlink()

    async def remove_all(self) -> None:
        for version in await self.get_versions() or []:
            self._path(version).unlink()

    def _path(self, version: int) -> Path:
        return self._root / f"{self._prefix}{version}"
