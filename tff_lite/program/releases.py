"""Release managers that keep, log, choose or pass on a program's results."""

import abc
import datetime
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from absl import logging

from tff_lite.aggregators.checks import checked_integer
from tff_lite.program.nests import Path, leaves_by_path
from tff_lite.types.containers import build_container, container_of, fields_of


class NotFilterableError(TypeError):
    pass


class ReleaseManager(abc.ABC):
    """Takes results out of a program."""

    @abc.abstractmethod
    async def release(self, value: Any, key: Any) -> None:
        """`value` is any nest of arrays and numbers. `key` is usually the round."""


class MemoryReleaseManager(ReleaseManager):
    def __init__(self) -> None:
        self._values: OrderedDict[Any, Any] = OrderedDict()

    async def release(self, value: Any, key: Any) -> None:
        self._values[key] = value

    def values(self) -> OrderedDict[Any, Any]:
        return self._values.copy()

    def remove_all(self) -> None:
        self._values.clear()


class LoggingReleaseManager(ReleaseManager):
    """Logs each value through absl, at the level INFO."""

    async def release(self, value: Any, key: Any) -> None:
        logging.info("Releasing %s: %s", key, value)


class GroupingReleaseManager(ReleaseManager):
    """Releases each value to several managers, in turn."""

    def __init__(self, release_managers: Sequence[ReleaseManager]) -> None:
        self._managers = [_checked(manager) for manager in release_managers]

    async def release(self, value: Any, key: Any) -> None:
        for manager in self._managers:
            await manager.release(value, key)


class FilteringReleaseManager(ReleaseManager):
    """Releases the leaves for which `filter_fn(path)` holds. A path is a tuple of names and positions."""

    def __init__(self, release_manager: ReleaseManager, filter_fn: Callable[[Path], bool]) -> None:
        self._inner, self._is_kept = _checked(release_manager), filter_fn

    async def release(self, value: Any, key: Any) -> None:
        if self._keeps_any(value, ()):
            await self._inner.release(self._filtered(value, ()), key)

    def _keeps_any(self, value: Any, path: Path) -> bool:
        return any(self._is_kept(leaf_path) for leaf_path, _ in leaves_by_path(value, path))

    def _filtered(self, value: Any, path: Path) -> Any:
        if (fields := fields_of(value)) is None:
            return value
        paths = [(*path, position if name is None else name) for position, (name, _) in enumerate(fields)]
        kept = [
            (name, self._filtered(item, inner))
            for (name, item), inner in zip(fields, paths, strict=True)
            if self._keeps_any(item, inner)
        ]
        container = container_of(value)
        if len(kept) < len(fields) and container not in (None, list, tuple, dict, OrderedDict):
            raise NotFilterableError(f"A {type(value).__name__} cannot lose fields. Release a dict instead.")
        return build_container(container, kept)


class PeriodicReleaseManager(ReleaseManager):
    """Passes on every nth value, or for a `timedelta` a value whenever that much time has gone by."""

    def __init__(self, release_manager: ReleaseManager, periodicity: int | datetime.timedelta) -> None:
        if not isinstance(periodicity, datetime.timedelta):
            checked_integer(periodicity, "periodicity", 1)
        elif periodicity <= datetime.timedelta():
            raise ValueError(f"`periodicity` must be positive, but got {periodicity}.")
        self._inner, self._period = _checked(release_manager), periodicity
        self._count, self._last = 0, datetime.datetime.now(datetime.UTC)

    async def release(self, value: Any, key: Any) -> None:
        self._count += 1
        now = datetime.datetime.now(datetime.UTC)
        elapsed: Any = now - self._last if isinstance(self._period, datetime.timedelta) else self._count
        if elapsed >= self._period:
            self._count, self._last = 0, now
            await self._inner.release(value, key)


class DelayedReleaseManager(ReleaseManager):
    """Passes on every value from the `delay`th."""

    def __init__(self, release_manager: ReleaseManager, delay: int) -> None:
        self._inner, self._remaining = _checked(release_manager), checked_integer(delay, "delay", 1)

    async def release(self, value: Any, key: Any) -> None:
        self._remaining -= 1
        if self._remaining <= 0:
            await self._inner.release(value, key)


def _checked(manager: Any) -> ReleaseManager:
    if not hasattr(manager, "release"):
        raise TypeError(f"Expected a tff.program.ReleaseManager, but got {manager!r}.")
    return manager
