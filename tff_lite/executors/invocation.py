"""What every layer needs to know about the call in progress: its clients, and whether to stop."""

import contextlib
import contextvars
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.executors.values import PerClient, client_label
from tff_lite.local.runners import Signal
from tff_lite.types import FederatedType, StructType, Type
from tff_lite.types.alignment import aligned_empty
from tff_lite.types.structure import iter_elements

_current: contextvars.ContextVar["Invocation"] = contextvars.ContextVar("invocation")


def new_signal(value: Any, dtype: Any) -> Signal:
    signal = aligned_empty(np.shape(value), dtype).view(Signal)
    signal[...] = value
    return signal


class Invocation:
    """One call of a computation. Its cohort is that of the argument's per-client values.

    Attributes:
        running: Graphs read it on each turn of a loop, so clearing it stops them.
    """

    def __init__(
        self, parameter: Type | None = None, leaves: Sequence[Any] = (), default_count: int | None = None
    ) -> None:
        self.running = new_signal(True, np.bool_)
        self._columns = [leaf for leaf in leaves if isinstance(leaf, PerClient)]
        counts = {len(column.values) for column in self._columns}
        if len(counts) > 1:
            assert parameter is not None
            pairs = zip(_paths(parameter, ""), leaves, strict=True)
            found = {
                f"`{path}` has {len(leaf.values)}": None
                for path, leaf in pairs
                if isinstance(leaf, PerClient)
            }
            raise ValueError(
                f"Every argument at CLIENTS needs one value for each client, but {' and '.join(found)}."
            )
        self._count = counts.pop() if counts else default_count

    @property
    def count(self) -> int:
        if self._count is None:
            raise ValueError(
                "No argument is at CLIENTS, so the number of clients is unknown. Set it with "
                "tff.backends.native.set_local_execution_context(default_num_clients=...)."
            )
        return self._count

    @cached_property
    def own_ids(self) -> Sequence[str | None]:
        known = (column.ids for column in self._columns if column.ids and any(column.ids))
        return next(known, [None] * self.count)

    @cached_property
    def ids(self) -> list[str]:
        """Each client's own id, or else its position."""
        return [str(position) if own is None else own for position, own in enumerate(self.own_ids)]

    @cached_property
    def state_keys(self) -> list[str]:
        """The ids, which must be real and distinct: a position is another client in the next round."""
        if None in self.own_ids:
            raise ValueError(
                f"This computation keeps state for each client, but client {list(self.own_ids).index(None)} "
                "has no id. "
                "Pass the clients as {id: data}, or take them from a ClientData as data[id]."
            )
        if repeated := [key for key, times in Counter(self.ids).items() if times > 1]:
            raise ValueError(
                f"Client {repeated[0]!r} is in this round twice, so its new state would be ambiguous. Sample "
                "without replacement."
            )
        return self.ids

    def check_running(self) -> None:
        if not self.running:
            raise CancelledError

    @contextlib.contextmanager
    def active(self) -> Iterator["Invocation"]:
        """Makes this the current invocation. An error or Ctrl-C stops whatever it still has running."""
        token = _current.set(self)
        try:
            yield self
        except BaseException:
            self.running[...] = False
            raise
        finally:
            _current.reset(token)


def current_invocation() -> Invocation | None:
    return _current.get(None)


def _paths(found: Type, path: str) -> list[str]:
    if not isinstance(found, StructType):
        return [path.removeprefix(".")] * (len(found.leaf_types) if isinstance(found, FederatedType) else 1)
    fields = enumerate(iter_elements(found))
    return [
        leaf
        for index, (name, field) in fields
        for leaf in _paths(field, f"{path}.{name}" if name else f"{path}[{index}]")
    ]


def blame(error: Exception, client_id: str | None, position: int) -> Exception:
    """Returns an error of the same standard kind, whose message and `client` name the client."""
    if isinstance(error, CancelledError) or hasattr(error, "client"):
        return error
    complaint = f"Client {client_label(client_id, position)} failed: "
    if isinstance(error, tf.errors.OpError):
        blamed = type(error)(None, None, complaint + error.message)
    else:
        kinds = (ValueError, TypeError, LookupError, OSError, ArithmeticError, MemoryError, AssertionError)
        blamed = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)(
            f"{complaint}{type(error).__name__}: {error}"
        )
    blamed.client = position if client_id is None else client_id
    blamed.__cause__ = error
    return blamed


def _essence(message: str) -> str:
    """Drops what TensorFlow adds to an op's error: the stack of the trace, and names of our own functions."""
    stack = r"Graph execution error:\s*|Detected at node .*\n(\s+File .*\n)*\s*"
    return re.sub(
        rf"{stack}|\{{\{{function_node \S+ |\s*\[\[.*\]\]|\s*\[Op:.*|\s*=== Source Location[\s\S]*",
        "",
        message,
    )


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise type(error)(None, None, _essence(error.message)) from None
