"""Records what a stack is asked to do, how long it takes, and what crosses between server and clients."""

import dataclasses
import itertools
import json
import os
import pathlib
from typing import Any

from tff_lite.executors import events
from tff_lite.executors.protocol import Executor, ExecutorValue
from tff_lite.executors.values import resolve
from tff_lite.ir import Leaves
from tff_lite.types import structure
from tff_lite.types.containers import from_container


class TracingExecutor(Executor):
    """Wraps another executor.

    Attributes:
        trace: A tuple for each request: its name, its inputs, and the number of the new value.
        events: The calls, server steps, passes and shards, each with its time and details.
    """

    def __init__(self, target: Executor) -> None:
        self._target = target
        self._numbers = itertools.count(1)
        self.trace: list[tuple[Any, ...]] = []
        self.events: list[events.Event] = []

    def _log(self, value: ExecutorValue, *request: Any) -> ExecutorValue:
        self.trace.append((*request, number := next(self._numbers)))
        return _Numbered(value.type_signature, value.leaves, value.invocation, number, value)

    def create_value(self, value: Any, type_signature: Any = None) -> ExecutorValue:
        created = self._target.create_value(value, type_signature)
        return self._log(created, "create_value", created.type_signature)

    def create_struct(self, elements: Any) -> ExecutorValue:
        struct = from_container(elements)
        created = self._target.create_struct(structure.map_structure(_inner, struct))
        return self._log(
            created, "create_struct", structure.map_structure(lambda value: value.identifier, struct)
        )

    def create_selection(self, source: ExecutorValue, index: int) -> ExecutorValue:
        return self._log(
            self._target.create_selection(_inner(source), index), "create_selection", source.identifier, index
        )

    def create_call(self, function: ExecutorValue, argument: ExecutorValue | None = None) -> ExecutorValue:
        token = events.listener.set(self.events)
        try:
            with events.timed("call", signature=str(function.type_signature)):
                result = self._target.create_call(_inner(function), argument and _inner(argument))
                for leaf in result.leaves:
                    resolve(leaf)
        finally:
            events.listener.reset(token)
        return self._log(result, "create_call", function.identifier, argument and argument.identifier)

    def call(self, function: Any, leaves: Leaves) -> Leaves:
        return self._target.call(function, leaves)

    def summary(self) -> dict[str, float]:
        """Totals of the calls, their seconds, and the bytes sent each way."""
        calls = [event for event in self.events if event.name == "call"]
        ways = ("bytes_to_clients", "bytes_to_server")
        sent = {way: sum(event.details.get(way, 0) for event in self.events) for way in ways}
        return {"calls": len(calls), "seconds": sum(call.seconds for call in calls), **sent}

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that chrome://tracing and Perfetto open."""
        spans = [
            {
                "name": event.name,
                "ph": "X",
                "ts": event.start * 1e6,
                "dur": event.seconds * 1e6,
                "pid": 0,
                "tid": event.thread,
                "args": event.details,
            }
            for event in self.events
        ]
        pathlib.Path(path).write_text(json.dumps({"traceEvents": spans}), encoding="utf-8")


@dataclasses.dataclass(frozen=True, eq=False)
class _Numbered(ExecutorValue):
    inner: Any = None


def _inner(value: Any) -> ExecutorValue:
    return value.inner
