"""The bottom of the stack: runs fused graphs on one device, on the calling thread."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite import ir
from tff_lite.compiler import fusion
from tff_lite.compiler.normal_form import normalize
from tff_lite.compiler.staging import ClientPass
from tff_lite.compiler.steps import Routine, Var
from tff_lite.executors.chunks import chunks
from tff_lite.executors.invocation import Invocation, blame, current_invocation, new_signal, plain_errors
from tff_lite.executors.protocol import Executor
from tff_lite.executors.shards import CORES, Folded, Shard
from tff_lite.executors.values import from_result
from tff_lite.ir import Leaves
from tff_lite.local import packing
from tff_lite.local.graph_sequences import Tensors, leaf_spec, to_tensor
from tff_lite.local.packing import Layout
from tff_lite.local.runners import Runner, make_runner
from tff_lite.local.sequences import open_sequence
from tff_lite.types.alignment import aligned

_tracing_lock = threading.RLock()


class EagerExecutor(Executor):
    """`device` is a TensorFlow device name, or None for the host with a thread pool of our own."""

    def __init__(self, device: str | None = None) -> None:
        self.device = device

    @property
    def features(self) -> str:
        """What a description of the device should add to its name."""
        return ""

    def to_device(self, leaves: Leaves) -> Leaves:
        """Copies what many calls will read. `to_host` brings their results back."""
        return [aligned(leaf) if isinstance(leaf, np.ndarray) and leaf.ndim else leaf for leaf in leaves]

    def to_host(self, leaves: Leaves) -> Leaves:
        return leaves

    def _make_runner(self, function: Any, op_threads: int) -> Runner:
        return make_runner(function, self.device, op_threads)

    def _reading(self, read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Lets a subclass place the ops that read clients' data."""
        return read

    def call(self, function: Any, leaves: Leaves, op_threads: int = CORES) -> Leaves:
        routine = _routine_of(function) if isinstance(function, ir.Node) else function
        inputs = _Inputs([*routine.parameters, *routine.fed], leaves)

        def emit(scope: fusion.Scope, tensors: Iterator[tf.Tensor]) -> Tensors:
            return list(map(to_tensor, scope.call(routine, scope.read(routine.parameters))))

        invocation = current_invocation() or Invocation()
        runner = self._runner(routine.runners, (), op_threads, inputs, list, emit)
        with plain_errors():
            results = runner([invocation.running, *inputs.packed])
        invocation.check_running()
        return [from_result(result, var.type) for result, var in zip(results, routine.results, strict=True)]

    def merge(self, client_pass: ClientPass, shared: Leaves, left: Folded, right: Folded) -> Folded:
        if not client_pass.aggregates:
            return left.followed_by(right, [])
        values = dict(zip(client_pass.fed, shared, strict=True))
        captured = [values[var] for var in client_pass.merge.fed]
        return left.followed_by(
            right, self.call(client_pass.merge, left.partial + right.partial + captured, 1)
        )

    def fold_shard(self, client_pass: ClientPass, shared: Leaves, zero: Leaves, shard: Shard) -> Folded:
        return self._fold_onto(client_pass, shared, zero, shard, is_zero=True)

    def _fold_onto(
        self, client_pass: ClientPass, shared: Leaves, partial: Leaves, shard: Shard, is_zero: bool = False
    ) -> Folded:
        invocation = current_invocation() or Invocation()
        folded = Folded(partial, [[] for _ in client_pass.kept], 0)
        for first, count, columns in chunks(client_pass, shard):
            invocation.check_running()
            reached = new_signal([0], np.int32)
            controls = [
                invocation.running,
                reached,
                np.array(is_zero and not first),
                np.array(count, np.int32),
            ]
            try:
                chunk = self._fold_chunk(client_pass, shared + folded.partial, shard, columns, controls)
            except Exception as error:
                index = first + int(reached[0])
                raise blame(error, shard.ids[index], shard.start + index) from error
            folded = folded.followed_by(chunk, chunk.partial)
        invocation.check_running()
        return folded

    def _fold_chunk(
        self, client_pass: ClientPass, leaves: Leaves, shard: Shard, columns: list[Any], controls: list[Any]
    ) -> Folded:
        inputs = _Inputs([*client_pass.fed, *client_pass.outputs], leaves)
        layouts = [
            packing.layout_of(column[0] if isinstance(column, list | tuple) else column) for column in columns
        ]
        packed = [
            tensor for layout, column in zip(layouts, columns, strict=True) for tensor in layout.pack(column)
        ]

        def specs() -> list[tf.TensorSpec]:
            pairs = zip(layouts, client_pass.columns, strict=True)
            return [
                *(tf.TensorSpec(array.shape, array.dtype) for array in controls[1:]),
                *(spec for layout, var in pairs for spec in layout.specs(var.type)),
            ]

        def emit(scope: fusion.Scope, tensors: Iterator[tf.Tensor]) -> Tensors:
            reached, is_zero, count = itertools.islice(tensors, 3)
            readers = [
                _reader(layout, var, tensors)
                for layout, var in zip(layouts, client_pass.columns, strict=True)
            ]

            def client_at(index: tf.Tensor) -> list[Any]:
                # Writing in place tells `_fold_onto` which client was running if the graph fails.
                noted = tf.raw_ops.InplaceUpdate(x=reached, i=[0], v=tf.reshape(index, [1]))
                return [read(tf.reshape(noted, [])) for read in readers]

            partial = list(map(to_tensor, scope.read(client_pass.outputs)))
            return fusion.fold_clients(
                client_pass, scope, partial, is_zero, count, self._reading(client_at), shard.metered
            )

        runner = self._runner(
            client_pass.runners, (shard.metered, *layouts), shard.op_threads, inputs, specs, emit
        )
        with plain_errors():
            *results, uploaded = runner([controls[0], *inputs.packed, *controls[1:], *packed])
        variables = [*client_pass.outputs, *client_pass.kept]
        results = [from_result(result, var.type) for result, var in zip(results, variables, strict=True)]
        width, are_stacked = len(client_pass.outputs), client_pass.kept_values_stack
        return Folded(
            results[:width], [[value if are_stacked else [value]] for value in results[width:]], int(uploaded)
        )

    def _runner(
        self,
        cache: dict[Any, Any],
        key: Hashable,
        op_threads: int,
        inputs: "_Inputs",
        more_specs: Callable[[], list[tf.TensorSpec]],
        emit: Callable[[fusion.Scope, Iterator[tf.Tensor]], Tensors],
    ) -> Runner:
        """Returns a runner of (running, *inputs, *more), tracing `emit` once for each layout of the data."""
        function_key = (type(self), key, inputs.layouts)
        runner_key = (function_key, self.device, op_threads)

        def fused(running: tf.Tensor, *tensors: tf.Tensor) -> Tensors:
            remaining = iter(tensors)
            return emit(fusion.Scope(inputs.unpack(remaining), running), remaining)

        if runner_key not in cache:
            with _tracing_lock:
                if function_key not in cache:
                    specs = [tf.TensorSpec([], tf.bool), *inputs.specs(), *more_specs()]
                    cache[function_key] = tf.function(fused, autograph=False).get_concrete_function(*specs)
                if runner_key not in cache:
                    cache[runner_key] = self._make_runner(cache[function_key], op_threads)
        return cache[runner_key]


class _Inputs:
    """Values that are not per-client, as a graph takes them: tensors as they are, sequences packed."""

    def __init__(self, variables: Sequence[Var], leaves: Leaves) -> None:
        self._variables = variables
        self.packed: Tensors = []
        layouts: list[Layout | None] = []
        for leaf in leaves:
            if isinstance(leaf, (np.ndarray, tf.Tensor)):
                layouts.append(None)
                self.packed.append(leaf)
            else:
                opened = open_sequence(leaf)
                layouts.append(layout := packing.layout_of(opened))
                self.packed += layout.pack([opened])
        self.layouts = tuple(layouts)

    def specs(self) -> list[tf.TensorSpec]:
        pairs = zip(self.layouts, self._variables, strict=True)
        return [
            spec
            for layout, var in pairs
            for spec in (layout.specs(var.type) if layout else [leaf_spec(var.type)])
        ]

    def unpack(self, tensors: Iterator[tf.Tensor]) -> dict[Var, Any]:
        pairs = zip(self.layouts, self._variables, strict=True)
        return {
            var: _reader(layout, var, tensors)(tf.constant(0)) if layout else next(tensors)
            for layout, var in pairs
        }


def _reader(layout: Layout, var: Var, tensors: Iterator[tf.Tensor]) -> packing.Reader:
    return layout.reader(list(itertools.islice(tensors, len(layout.specs(var.type)))), var.type)


@functools.lru_cache(maxsize=256)
def _routine_of(function: ir.Node) -> Routine:
    return normalize(function)
