"""Runs the full batches of several clients as one step of fixed shape, which XLA can compile.

A pass is split at a loop over the clients' data. Its head gives each client's first state, `Lockstep`
takes them all through their leading full batches, and its tail finishes each client in the usual way.
"""

import collections
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging
from tensorflow.python.framework import op_def_registry

from tff_lite.compiler import fusion
from tff_lite.compiler.staging import ClientPass
from tff_lite.compiler.steps import CallGraph, ReduceSequence, Var, live_steps
from tff_lite.executors.invocation import Invocation, current_invocation
from tff_lite.local import packing
from tff_lite.local.graph_defs import all_nodes
from tff_lite.local.graph_sequences import GraphSequence, Tensors, leaf_spec
from tff_lite.local.runners import run_on_device
from tff_lite.local.sources import RowForm, Rows

_MOST_BATCH_SIZES = 4  # Each costs a compilation, so further sizes run uncompiled.
_STACK_BYTES = 256 * 2**20
_CONTROL_FLOW = {"StatefulPartitionedCall", "While", "If", "Case"}


@dataclass(frozen=True, eq=False)
class _Resumed(ReduceSequence):
    """The rest of a loop, which is not split again."""


@dataclass(frozen=True)
class Split:
    """`resumed` are the tail's columns for what is left of `sequence`, and for the state so far."""

    head: ClientPass
    loop: ReduceSequence
    tail: ClientPass
    resumed: list[Var]

    @property
    def sequence(self) -> Var:
        return self.loop.inputs[0]


def split_at_loop(client_pass: ClientPass) -> Split | None:
    """Splits at the first loop over the clients' own data whose other inputs all have fixed shapes."""
    for index, loop in enumerate(client_pass.steps):
        if type(loop) is not ReduceSequence or loop.inputs[0] not in client_pass.columns:
            continue
        head = live_steps(client_pass.steps[:index], loop.reads)
        resumed = [Var(var.type, at_clients=True) for var in (loop.inputs[0], *loop.outputs)]
        rest = _Resumed(resumed, loop.outputs, True, loop.body)
        defined = [var for step in head for var in step.outputs]
        tail = ClientPass(
            [rest if step is loop else step for step in client_pass.steps if step not in head],
            client_pass.aggregates,
            tuple(var for var in client_pass.kept if var not in defined),
        )
        needed = {*loop.reads, *tail.columns, *client_pass.kept}
        kept = tuple(var for var in defined if var in needed)
        if all(packing.is_regular(var.type) for var in (*kept, *loop.reads[1:], *loop.outputs)):
            return Split(ClientPass(head, [], kept), loop, tail, resumed)
    return None


class Lockstep:
    """One loop. Stacks are padded to a power of two, so there are few shapes to compile."""

    def __init__(self, loop: ReduceSequence, xla: bool, stack_clients: int) -> None:
        self._loop = loop
        self._inputs = [*loop.inputs[1:], *loop.body.fed]
        self._functions: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.Lock()
        ops = set(_ops(loop))
        effects = {op for op in ops if getattr(op_def_registry.get(op), "is_stateful", False)} - _CONTROL_FLOW
        # XLA skips assertions and draws other numbers from a seed. Stacked clients would share variables.
        self._xla = xla and not effects and not any("Random" in op for op in ops)
        state_bytes = packing.regular_bytes(var.type for var in loop.outputs)
        fitting = max(1, _STACK_BYTES // max(1, state_bytes))
        self.most_clients = min(stack_clients, fitting) if effects <= {"Assert"} else 1
        self.is_useful = self._xla or self.most_clients > 1

    def takes(self, columns: Sequence[Any], clients: Sequence[Any]) -> bool:
        """Whether these clients are batched arrays, and have a size of batch that recurs."""
        if any(isinstance(column[0], tf.data.Dataset) for column in columns if isinstance(column, tuple)):
            return False
        is_worthwhile = clients[0].form is RowForm.BATCHES and (self._xla or len(clients) > 1)
        return is_worthwhile and sum(_leading_batches(clients)[1]) > 1

    def advance(self, shared: dict[Var, Any], own: dict[Var, Any], device: str | None) -> list[Any]:
        """Returns the clients' remaining rows, and then the stacked leaves of their states."""
        clients = own[self._loop.inputs[0]]
        size, counts = _leading_batches(clients)
        lanes = min(self.most_clients, 2 ** math.ceil(math.log2(len(clients))))
        client_in = np.minimum(np.arange(lanes), len(clients) - 1)
        width = len(self._loop.outputs)

        def value(var: Var, is_stacked: bool) -> Any:
            if var.at_clients:
                return tf.gather(packing.TensorLayout().pack(own[var])[0], client_in)
            one = tf.convert_to_tensor(shared.get(var, var.constant), leaf_spec(var.type).dtype)
            return tf.repeat(one[None], lanes, 0) if is_stacked else one

        inputs = [value(var, index < width) for index, var in enumerate(self._inputs)]
        *columns, order, element_starts, client_starts = packing.RowsLayout(RowForm.BATCHES).pack(clients)
        turns = np.arange(max(counts))[:, None]
        active = (turns < np.array(counts)[client_in]) & (np.arange(lanes) < len(clients))
        # A lane that has ended reads the longest client's batch, and its result is dropped.
        starts = element_starts[client_starts[np.where(active, client_in, np.argmax(counts))] + turns]
        rows = order[starts[..., None] + np.arange(size)]
        state, done = inputs[:width], [0] * len(clients)
        if function := self._function(lanes, size, columns, inputs):
            running = (current_invocation() or Invocation()).running
            try:
                state = run_on_device(function, device, [running, active, rows, *columns, *inputs])
                done = counts
            except tf.errors.OpError as error:  # If a client is at fault, the tail will name it.
                logging.info("A stack of clients failed, and will run one by one: %s", error)
        if lanes > len(clients):
            state = [tf.gather(leaf, client_in[: len(clients)]) for leaf in state]
        return [tuple(map(_without_first, clients, done)), *state]

    def _function(self, lanes: int, size: int, columns: Tensors, inputs: Tensors) -> Any:
        key = (size, *(column.shape[1:] for column in columns)), lanes
        with self._lock:
            if key not in self._functions:
                if len({key[0], *(shape for shape, _ in self._functions)}) > _MOST_BATCH_SIZES:
                    return None
                self._functions[key] = self._trace(lanes, size, columns, inputs)
            return self._functions[key]

    def _trace(self, lanes: int, size: int, columns: Tensors, inputs: Tensors) -> Any:
        element = self._loop.inputs[0].type.element.leaf_types  # type: ignore[attr-defined]
        tables = [
            tf.TensorSpec([None, *column.shape[1:]], leaf_spec(leaf).dtype)
            for column, leaf in zip(columns, element, strict=True)
        ]
        batch = [tf.TensorSpec([lanes, size, *spec.shape[1:]], spec.dtype) for spec in tables]
        input_specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
        step = self._best_step([tf.TensorSpec([lanes], tf.bool), *input_specs, *batch])
        if step is None:
            return None
        width = len(self._loop.outputs)

        def loop(running: Any, active: Any, rows: Any, *tensors: Any) -> Tensors:
            data, start = tensors[: len(tables)], list(tensors[len(tables) :])

            def read(turn: tf.Tensor) -> Tensors:
                with tf.device("CPU:0"):
                    return [active[turn], *(tf.gather(column, rows[turn]) for column in data)]

            return GraphSequence((tf.constant(0), tf.shape(rows)[0]), read).fold(
                lambda state, turn: step(turn[0], *state, *start[width:], *turn[1:]),
                start[:width],
                [spec.shape for spec in input_specs[:width]],
                running,
            )

        schedule = tf.TensorSpec([None, lanes], tf.bool), tf.TensorSpec([None, lanes, size], tf.int32)
        specs = tf.TensorSpec([], tf.bool), *schedule, *tables, *input_specs
        return tf.function(loop, autograph=False).get_concrete_function(*specs)

    def _best_step(self, specs: list[Any]) -> Any:
        """Only trying tells whether TensorFlow can vectorise or compile a graph."""
        for jit in [True] * self._xla + [False] * (specs[0].shape[0] > 1):
            step = tf.function(self._step, autograph=False, jit_compile=jit)
            try:
                if jit:
                    step.experimental_get_compiler_ir(*specs)(stage="hlo")
                return step.get_concrete_function(*specs)
            except Exception as error:
                logging.info("A step cannot be %s: %s", "compiled" if jit else "stacked", error)
        return None

    def _step(self, active: tf.Tensor, *tensors: tf.Tensor) -> Tensors:
        inputs, batch = list(tensors[: len(self._inputs)]), list(tensors[len(self._inputs) :])
        body, width = self._loop.body, len(self._loop.outputs)
        state, captured = inputs[:width], dict(zip(body.fed, inputs[width:], strict=True))
        varying = [var for var in captured if var.at_clients]

        def one_client(lane: list[Tensors]) -> Tensors:
            scope = fusion.Scope(captured).inner(varying, lane[1])
            return scope.call_on_tensors(body, lane[0])

        stacked = [state + batch, [captured[var] for var in varying]]
        if active.shape[0] == 1:
            return [leaf[None] for leaf in one_client(tf.nest.map_structure(lambda leaf: leaf[0], stacked))]
        return [
            tf.where(tf.reshape(active, [-1] + [1] * (old.shape.rank - 1)), tf.reshape(new, old.shape), old)
            for new, old in zip(tf.vectorized_map(one_client, stacked, warn=False), state, strict=True)
        ]


def _leading_batches(clients: Sequence[Rows]) -> tuple[int, list[int]]:
    """The size of batch that covers most rows, and how many of that size each client starts with."""
    runs = [
        next(((size, len(list(run))) for size, run in itertools.groupby(rows.sizes)), (0, 0))
        for rows in clients
    ]
    batches = collections.Counter[int]()
    for size, count in runs:
        batches[size] += count
    best = max(batches, key=lambda size: size * (batches[size] - 1))
    return best, [count * (size == best) for size, count in runs]


def _without_first(rows: Rows, count: int) -> Rows:
    order = np.arange(sum(rows.sizes)) if rows.order is None else rows.order
    return rows._replace(sizes=rows.sizes[count:], order=order[sum(rows.sizes[:count]) :])


def _ops(loop: Any) -> Iterator[str]:
    for step in loop.body.steps:
        if isinstance(step, CallGraph):
            yield from (node.op for node in all_nodes(step.graph.function.graph.as_graph_def()))
        else:
            yield from _ops(step)
