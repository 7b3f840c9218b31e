"""Writes steps into the TensorFlow graph that is being traced."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any

import tensorflow as tf

from tff_lite.compiler import steps
from tff_lite.compiler.staging import ClientPass
from tff_lite.compiler.steps import Routine, Var
from tff_lite.local.graph_sequences import GraphSequence, Tensors, from_tensor, leaf_spec, to_tensor
from tff_lite.local.packing import regular_bytes
from tff_lite.types import TensorType

_LARGE_PARTIAL_BYTES = 2**18  # Past this, a branch costs less than a pass over memory.


class Scope:
    """The tensors and `GraphSequence`s that variables stand for. Loops stop once `running` is false."""

    def __init__(self, values: MutableMapping[Var, Any], running: Any = True) -> None:
        self._values, self.running = values, running

    def inner(self, variables: Iterable[Var] = (), values: Iterable[Any] = ()) -> "Scope":
        return Scope(ChainMap(dict(zip(variables, values, strict=True)), self._values), self.running)

    def read(self, variables: Iterable[Var]) -> list[Any]:
        return [
            self._values[var] if var in self._values else tf.constant(var.constant, leaf_spec(var.type).dtype)
            for var in variables
        ]

    def call(self, routine: Routine, arguments: Iterable[Any]) -> list[Any]:
        scope = self.inner(routine.parameters, arguments)
        scope.emit(routine.steps)
        return scope.read(routine.results)

    def call_on_tensors(self, routine: Routine, tensors: Tensors) -> Tensors:
        return list(map(to_tensor, self.call(routine, _from_tensors(tensors, routine.parameters))))

    def emit(self, local_steps: Iterable[steps.Step]) -> None:
        for step in local_steps:
            self._values.update(zip(step.outputs, self._outputs(step), strict=True))

    def _outputs(self, step: steps.Step) -> list[Any]:
        match step, self.read(step.inputs):
            case steps.CallGraph(graph=graph), inputs:
                return _from_tensors(graph(list(map(to_tensor, inputs))), step.outputs)
            case steps.MapSequence(body=body), [sequence]:
                return [sequence.map(lambda element: self.call(body, element))]
            case steps.ReduceSequence(body=body), [sequence, *start]:
                state = sequence.fold(
                    lambda state, element: self.call_on_tensors(body, state + element),
                    list(map(to_tensor, start)),
                    _shapes(step.outputs),
                    self.running,
                )
                return _from_tensors(state, step.outputs)
        raise TypeError("A computation that involves placements cannot run inside TensorFlow code.")


def _from_tensors(tensors: Tensors, variables: Sequence[Var]) -> list[Any]:
    return [from_tensor(tensor, var.type) for tensor, var in zip(tensors, variables, strict=True)]


def _shapes(variables: Iterable[Var]) -> list[tf.TensorShape]:
    return [leaf_spec(var.type).shape for var in variables]


def fold_clients(
    client_pass: ClientPass,
    scope: Scope,
    partial: Tensors,
    is_zero: tf.Tensor,
    count: tf.Tensor,
    client_at: Callable[[tf.Tensor], list[Any]],
    metered: bool,
) -> Tensors:
    """Adds `count` clients to a partial result, which may be known to be zero. `client_at` gives `columns`.

    Returns:
        The new partial result, the kept values, and the bytes uploaded (0 unless `metered`). Kept
        values are stacked if `kept_values_stack`; otherwise `count` must be 1.
    """
    kept, width = client_pass.kept, len(partial)

    def visit(index: tf.Tensor, partial: Tensors) -> tuple[Tensors, Tensors, tf.Tensor]:
        client = scope.inner(client_pass.columns, client_at(index))
        client.emit(client_pass.steps)
        uploaded = _uploaded_bytes(client_pass, client) if metered else None
        return (
            accumulate_client(client_pass.aggregates, client, partial, is_zero & tf.equal(index, 0)),
            list(map(to_tensor, client.read(kept))),
            uploaded,
        )

    nothing = tf.constant(0, tf.int64)
    if not client_pass.kept_values_stack:
        partial, values, uploaded = visit(tf.constant(0), partial)
        return [*partial, *values, uploaded if metered else nothing]

    def step(state: Tensors, element: Tensors) -> Tensors:
        partial, values, uploaded = visit(element[0], state[:width])
        lists = [
            tf.raw_ops.TensorListPushBack(input_handle=so_far, tensor=value)
            for so_far, value in zip(state[width:-1], values, strict=True)
        ]
        return [*partial, *lists, state[-1] + uploaded if metered else state[-1]]

    specs = [leaf_spec(var.type) for var in kept]
    layouts = [
        {"element_shape": tf.constant(spec.shape.as_list(), tf.int32), "element_dtype": spec.dtype}
        for spec in specs
    ]
    lists = [tf.raw_ops.EmptyTensorList(max_num_elements=-1, **layout) for layout in layouts]
    shapes = _shapes(client_pass.outputs) + [tf.TensorShape([])] * (len(kept) + 1)
    clients = GraphSequence((tf.constant(0), count), lambda index: [index])
    state = clients.fold(step, [*partial, *lists, nothing], shapes, scope.running)
    stacked = [
        tf.raw_ops.TensorListStack(input_handle=values, **layout)
        for values, layout in zip(state[width:-1], layouts, strict=True)
    ]
    return [*state[:width], *stacked, state[-1]]


def accumulate_client(
    aggregates: Sequence[steps.Aggregate], client: Scope, partial: Tensors, is_zero: tf.Tensor | None = None
) -> Tensors:
    remaining = iter(partial)
    states = {step: list(itertools.islice(remaining, len(step.outputs))) for step in aggregates}

    def accumulated(step: steps.Aggregate) -> Tensors:
        add = functools.partial(client.call_on_tensors, step.accumulate, states[step])
        is_large = regular_bytes(var.type for var in step.outputs) >= _LARGE_PARTIAL_BYTES
        if is_zero is None or not (is_large and step.accumulates_by_merging):
            return add()
        return tf.compat.v1.cond(
            is_zero, lambda: [*map(to_tensor, client.read(step.inputs))], add, strict=True
        )

    for mask in dict.fromkeys(step.mask for step in aggregates):
        group = [step for step in aggregates if step.mask is mask]

        def added(group: list[steps.Aggregate] = group) -> list[Tensors]:
            return list(map(accumulated, group))

        def unchanged(group: list[steps.Aggregate] = group) -> list[Tensors]:
            return [states[step] for step in group]

        updated = (
            added()
            if mask is None
            else tf.compat.v1.cond(client.read([mask])[0], added, unchanged, strict=True)
        )
        states.update(zip(group, updated, strict=True))
    return [tensor for step in aggregates for tensor in states[step]]


def _uploaded_bytes(client_pass: ClientPass, client: Scope) -> tf.Tensor:
    total = tf.constant(0, tf.int64)
    for step in client_pass.aggregates:
        sent = 1 if step.mask is None else tf.cast(client.read([step.mask])[0], tf.int64)
        for tensor in client.read(var for var in step.inputs if isinstance(var.type, TensorType)):
            if tensor.dtype == tf.string:
                total += sent * tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
            else:
                total += sent * tf.size(tensor, tf.int64) * tensor.dtype.size
    return total
