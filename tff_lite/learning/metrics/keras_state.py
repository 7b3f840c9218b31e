"""The state of Keras metrics as tensors, and how the states of two sets of data merge."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tff_lite.learning.metrics.binding import Binding

Merge = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_MERGES: dict[str, Merge] = {
    **dict.fromkeys(["Add", "AddV2", "AddN", "BiasAdd", "Sub"], tf.add),
    "Maximum": tf.maximum,
    "Minimum": tf.minimum,
}


def copy_metrics(metrics: Any) -> Any:
    """Copies the metrics in a structure, so that building or renaming them spares the user's.

    Their configs may not say everything, so attributes are copied. Variables stay shared: we
    only ever use them inside a `Binding`.
    """

    def duplicate(metric: keras.Metric, memo: dict[int, Any]) -> keras.Metric:
        twin = memo[id(metric)] = object.__new__(type(metric))
        memo.update((id(variable), variable) for variable in metric.variables)
        for inner in metric._metrics:
            duplicate(inner, memo)
        vars(twin).update(copy.deepcopy(vars(metric), memo))
        return twin

    return keras.tree.map_structure(
        lambda item: duplicate(item, {}) if isinstance(item, keras.Metric) else item, metrics
    )


@dataclasses.dataclass(frozen=True)
class MetricSlots:
    """The variables that a metric updates, each with its merge and its value after a reset.

    Calling it on a state gives the metric's result.
    """

    metric: keras.Metric
    variables: tuple[keras.Variable, ...]
    merges: tuple[Merge, ...]
    starts: tuple[np.ndarray, ...]

    @property
    def neutral(self) -> tuple[np.ndarray, ...]:
        # A sum may start above zero. That start is added once, at the end, not once for each client.
        pairs = zip(self.merges, self.starts, strict=True)
        return tuple(np.zeros_like(start) if merge is tf.add else start for merge, start in pairs)

    def merge(self, a: Sequence[Any], b: Sequence[Any]) -> tuple[tf.Tensor, ...]:
        return tuple(merge(x, y) for merge, x, y in zip(self.merges, a, b, strict=True))

    @property
    def adds(self) -> bool:
        return all(merge is tf.add for merge in self.merges)

    def __call__(self, state: Sequence[Any]) -> Any:
        return result_of(self.metric, self.variables, self.merge(self.starts, state))


def result_of(metric: keras.Metric, variables: Sequence[keras.Variable], values: Sequence[Any]) -> Any:
    if len(values) != len(variables):
        raise ValueError(f"{metric.name!r} has {len(variables)} variables, but got {len(values)} values.")
    with Binding(zip(variables, values, strict=True)):
        return keras.tree.map_structure(tf.convert_to_tensor, metric.result())


def find_slots(metric: keras.Metric, updates: dict[int, tuple[tf.Tensor, tf.Tensor]]) -> MetricSlots:
    """Reads each variable's merge off a traced update.

    `updates` maps a variable's id to its tensors before and after. Merging equals pooling the
    data if the update is `old + term`, `max(old, term)` or `min(old, term)`, where no term
    depends on the state. Anything else raises a `ValueError`.
    """
    variables = tuple(variable for variable in metric.variables if id(variable) in updates)
    steps = [updates[id(variable)] for variable in variables]
    from_state = descendants([old for old, _ in steps])
    merges = []
    for variable, (old, new) in zip(variables, steps, strict=True):
        merge = _merge_of(old, new, from_state)
        if merge is None:
            raise ValueError(
                f"The metric {metric.name!r} cannot be combined across clients: its variable "
                f"{variable.name!r} is not a running sum, maximum or minimum. Accumulate sums in "
                "`update_state`, and derive the value from them in `result`."
            )
        merges.append(merge)
    with tf.__internal__.eager_context.eager_mode(), Binding() as reset:
        metric.reset_state()
        starts = tuple(np.asarray(reset.get_current_value(variable)) for variable in variables)
    return MetricSlots(metric, variables, tuple(merges), starts)


def descendants(sources: Sequence[tf.Tensor]) -> set[tf.Operation]:
    found, pending = set(), [source.op for source in sources]
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending.extend(reader for output in op.outputs for reader in output.consumers())
    return found


def _merge_of(old: tf.Tensor, new: tf.Tensor, from_state: Collection[tf.Operation]) -> Merge | None:
    merges = set()
    while new is not old:
        op = getattr(new, "op", None)
        carried = [i for i, operand in enumerate(op.inputs) if operand.op in from_state] if op else []
        if op is None or len(carried) != 1 or (op.type == "Sub" and carried != [0]):
            return None
        if op.type not in ("Identity", "Cast"):
            merges.add(_MERGES.get(op.type))
        new = op.inputs[carried[0]]
    return None if len(merges) > 1 else next(iter(merges), tf.add)
