"""Two ways to run a traced function on flat lists of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from tff_lite.local import tuning
from tff_lite.local.graph_defs import BoundGraph
from tff_lite.local.sequences import to_host

Runner = Callable[[Sequence[Any]], list[Any]]

# Just enough of TensorFlow's graph optimizer to inline calls. Its other passes gain nothing here, undo
# oneDNN's kernels, or change what happens to a NaN.
_OPTIMIZERS = ("function", "common_subgraph_elimination", "dependency")
_HANDLES = (tf.variant, tf.resource)


def make_runner(function: Any, device: str | None, op_threads: int) -> Runner:
    """Prefers a session on the host, unless datasets or tables cross the function's boundary."""
    crossing = (*function.graph.inputs, *function.graph.outputs)
    has_results = bool(function.graph.outputs)  # A session refuses to fetch nothing.
    is_host = device is None or device.startswith("CPU")
    if is_host and has_results and not any(tensor.dtype in _HANDLES for tensor in crossing):
        return SessionRunner(function, op_threads)
    return functools.partial(_run_eagerly, function, device)


class SessionRunner:
    """A session is the only way to choose the threads inside an op without changing the user's."""

    def __init__(self, function: Any, op_threads: int) -> None:
        tf.constant(0)  # The first device sizes any pool that is shared, so let it be the user's.
        bound = BoundGraph.of(function)
        tuning.tune(bound.graph_def)
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(bound.graph_def, name="")
        config = config_pb2.ConfigProto(
            intra_op_parallelism_threads=op_threads, inter_op_parallelism_threads=-1, device_count={"GPU": 0}
        )
        config.experimental.executor_type = tuning.EXECUTOR
        rewriter = config.graph_options.rewrite_options
        rewriter.optimizers.extend(_OPTIMIZERS)
        rewriter.meta_optimizer_iterations = rewriter.ONE
        self._options = config_pb2.CallableOptions(
            feed=[*bound.parameter, *bound.captures],
            fetch=bound.result,
            target=[op.name for op in function.graph.control_outputs],
        )
        self._captured = [to_host(tensor) for tensor in bound.captures.values()]
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        # Session.run spends more time in Python than a small client's whole round takes.
        self._call = self._session._make_callable_from_options(self._options)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return [
            value if type(value) is np.ndarray else to_host(value)
            for value in self._call(*arguments, *self._captured)
        ]


def run_on_device(function: Any, device: str | None, arguments: Sequence[Any]) -> list[Any]:
    """Takes arrays or tensors, and leaves the results on the device."""
    with tf.device("CPU:0"):
        tensors = list(map(_shared_tensor, arguments, function.graph.inputs))
    with tf.device(device or "CPU:0"):
        # A plain call spends longer checking its arguments than a small client takes.
        return list(function._call_flat(tensors, function.captured_inputs))


def _run_eagerly(function: Any, device: str | None, arguments: Sequence[Any]) -> list[Any]:
    results = run_on_device(function, device, arguments)
    return [tensor if tensor.dtype == tf.variant else to_host(tensor) for tensor in results]


def _shared_tensor(value: Any, placeholder: tf.Tensor) -> tf.Tensor:
    if isinstance(value, Signal):
        return tf.experimental.dlpack.from_dlpack(value.__dlpack__())
    return tf.convert_to_tensor(value, placeholder.dtype)


class Signal(np.ndarray):
    """An array whose memory a running graph shares, so that each side sees what the other writes."""
