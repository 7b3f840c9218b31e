"""`tf.data`'s basic steps, each with two meanings: on row numbers, and on a stream."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tff_lite.simulation.datasets.readers import with_autograph


@dataclasses.dataclass(frozen=True)
class Batch:
    size: int
    drop_remainder: bool


@dataclasses.dataclass(frozen=True)
class Shuffle:
    buffer_size: int | None
    seed: int | None


@dataclasses.dataclass(frozen=True)
class Repeat:
    count: int | None


@dataclasses.dataclass(frozen=True)
class Take:
    count: int


@dataclasses.dataclass(frozen=True)
class Preprocess:
    fn: Callable[[tf.data.Dataset], tf.data.Dataset] = dataclasses.field(repr=False)


Step = Batch | Shuffle | Repeat | Take | Preprocess


class Draw(NamedTuple):
    """Decides every shuffle of one pass over one client."""

    default_seed: int
    label: str

    def random_bytes(self, step: Shuffle, position: int, length: int) -> bytes:
        seed = self.default_seed if step.seed is None else step.seed
        return hashlib.shake_128(f"{seed}/{position}/{self.label}".encode()).digest(length)


def is_endless(steps: Sequence[Step]) -> bool:
    bounds = [step for step in steps if isinstance(step, Take | Preprocess) or step == Repeat(None)]
    return bool(bounds) and isinstance(bounds[-1], Repeat)


def count_indexable(steps: Sequence[Step]) -> int:
    """How many of the first `steps` `arrange` can do."""
    count = 0
    for position, step in enumerate(steps):
        earlier = steps[:position]
        if (
            isinstance(step, Preprocess)
            or (isinstance(step, Batch) and any(isinstance(other, Batch) for other in earlier))
            or (isinstance(step, Shuffle) and is_endless(earlier))
        ):
            break
        if not is_endless(steps[: position + 1]):
            count = position + 1
    return count


def arrange(
    steps: Sequence[Step], rows: int, draw: Draw, needed: int | None = None
) -> tuple[np.ndarray, list[int]]:
    """The row numbers to read, and how many each element takes. Only `needed` elements will be used."""
    if not steps:
        return np.arange(rows), [1] * rows
    earlier = steps[:-1]
    match step := steps[-1]:
        case Batch(size, drop_remainder):
            order, _ = arrange(earlier, rows, draw, needed and needed * size)
            full, rest = divmod(len(order), size)
            if rest and not drop_remainder:
                return order, [size] * full + [rest]
            return order[: full * size], [size] * full
        case Take(count):
            order, sizes = arrange(earlier, rows, draw, count)
            return order[: sum(sizes[:count])], sizes[:count]
        case Repeat(count):
            orders: list[np.ndarray] = []
            sizes = []
            while len(orders) != count and (needed is None or len(sizes) < needed):
                epoch = Draw(draw.default_seed, f"{draw.label}/{len(orders)}")
                order, more = arrange(earlier, rows, epoch, needed)
                if not more:
                    break
                orders.append(order)
                sizes += more
            return np.concatenate(orders) if orders else np.arange(0), sizes
        case Shuffle():
            order, sizes = arrange(earlier, rows, draw)
            # Sorting hashed keys takes a fifth of the time that seeding a NumPy generator does.
            shuffled = np.frombuffer(draw.random_bytes(step, len(earlier), 8 * len(sizes)), "<u8").argsort()
            if len(sizes) == len(order):
                return order[shuffled], sizes
            batches = np.split(order, np.cumsum(sizes[:-1], dtype=int))
            return np.concatenate([batches[i] for i in shuffled]), [sizes[i] for i in shuffled]
    raise AssertionError(f"{step} needs a stream.")


def stream(step: Step, dataset: tf.data.Dataset, seed: tf.Tensor) -> tf.data.Dataset:
    match step:
        case Batch(size, drop_remainder):
            return dataset.batch(size, drop_remainder)
        case Take(count):
            return dataset.take(count)
        case Repeat(count):
            return dataset.repeat(count)
        case Shuffle(buffer_size):
            return dataset.shuffle(buffer_size or tf.data.UNKNOWN_CARDINALITY, seed)
        case Preprocess(fn):
            result = with_autograph(fn, dataset)
            if not isinstance(result, tf.data.Dataset):
                raise TypeError(f"`preprocess_fn` must return a tf.data.Dataset, but returned {result!r}.")
            return result
