"""What the runtime asks of a client's data, besides `tf.data.Dataset`s and plain lists."""

import abc
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf


class RowForm(enum.Enum):
    BATCHES = enum.auto()  # An element is several rows.
    SINGLES = enum.auto()  # An element is one row, without the leading axis.
    ENCODED = enum.auto()  # An element is one row of serialized tensors, whose shapes may differ.


class Rows(NamedTuple):
    """A sequence held as arrays, which a graph slices without an iterator.

    Attributes:
        columns: One array for each tensor of an element, in the order in which the element's spec
            lists them, with that spec's dtypes (`object` holding bytes for strings). Axis 0 is rows.
        sizes: How many rows each element takes, in turn; all ones unless `form` is `BATCHES`.
        order: The row numbers to read, `sum(sizes)` of them, or None for 0, 1, 2 and so on.
    """

    columns: Sequence[np.ndarray]
    sizes: Sequence[int]
    order: np.ndarray | None = None
    form: RowForm = RowForm.BATCHES


class SequenceSource(abc.ABC):
    """One client's data, described now and read later, on the worker that needs it."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def element_spec(self) -> Any:
        """A structure of `tf.TensorSpec`s. Clients that share the one object are checked once."""

    @property
    def client_id(self) -> str | None:
        """Names the client in errors, random streams and client state."""
        return None

    @property
    def cost(self) -> int | None:
        """How many examples a pass reads, if that is known without reading them."""
        return None

    def snapshot(self) -> Self:
        """Fixes the order of examples. The caller's thread calls it once for each use as an argument."""
        return self

    @abc.abstractmethod
    def open(self) -> Rows | tf.data.Dataset:
        """Reads the data, from any thread. A snapshot gives the same result every time."""
