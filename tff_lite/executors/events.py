"""How the layers of a stack tell a tracing executor above them what they did."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Event:
    """Something that took `seconds` from `start`, which is a `time.perf_counter()` reading."""

    name: str
    start: float
    seconds: float
    thread: int
    details: dict[str, Any]


listener: contextvars.ContextVar[list[Event] | None] = contextvars.ContextVar("listener", default=None)


@contextlib.contextmanager
def timed(name: str, **details: Any) -> Iterator[dict[str, Any]]:
    """Records an event if anyone is listening. The body may add to its details."""
    start = time.perf_counter()
    yield details
    if (heard := listener.get()) is not None:
        heard.append(Event(name, start, time.perf_counter() - start, threading.get_ident(), details))
