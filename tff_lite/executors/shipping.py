"""Pickles a pass and its inputs for a cluster's workers, sending what is large and lasting only once."""

import contextlib
import dataclasses
import io
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import tensorflow as tf

from tff_lite.compiler.staging import ClientPass
from tff_lite.compiler.steps import Routine, Var
from tff_lite.executors import cluster_worker
from tff_lite.executors.invocation import blame
from tff_lite.executors.shards import Folded, Shard
from tff_lite.executors.values import from_result, to_variant
from tff_lite.ir import Leaves
from tff_lite.local.sequences import Listed, iterate
from tff_lite.local.sources import SequenceSource
from tff_lite.local.tracing import TensorFlowGraph
from tff_lite.types import SequenceType
from tff_lite.types.schema import new_message
from tff_lite.types.serialization import read_type, write_type


class Courier:
    """Knows which objects one Dask client's workers hold. They drop each once the driver has."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._dropped: list[str] = []
        self._lock = threading.RLock()

    def send(self, client: Any, lasting: Any) -> str:
        """Returns the name by which workers `fetch` the object."""
        with self._lock:
            while self._dropped:
                with contextlib.suppress(OSError):  # A worker that has died holds nothing.
                    client.unregister_worker_plugin(self._dropped.pop())
            if id(lasting) not in self._names:
                name = f"{client.id}/{uuid.uuid4().hex}"
                parcel = cluster_worker.Parcel(self.dumps(client, lasting), cluster_worker.setup())
                try:
                    client.register_plugin(parcel, name)
                except OSError:  # A worker died as it was being told. By now the scheduler knows.
                    client.register_plugin(parcel, name)
                self._names[id(lasting)] = name
                weakref.finalize(lasting, self._forget, id(lasting))
            return self._names[id(lasting)]

    def _forget(self, key: int) -> None:
        self._dropped.append(self._names.pop(key))  # The garbage collector must not wait on a network.

    def dumps(self, client: Any, value: Any) -> bytes:
        file = io.BytesIO()
        _Pickler(file, value, lambda lasting: self.send(client, lasting)).dump(value)
        return file.getvalue()

    def write_shard(self, client: Any, client_pass: ClientPass, shard: Shard) -> bytes:
        def portable_column(column: Any, var: Var) -> Any:
            if not isinstance(var.type, SequenceType):
                return column
            leaves = []
            for index, leaf in enumerate(column):
                try:
                    leaves.append(_portable(leaf, var))
                except Exception as error:
                    raise blame(error, shard.ids[index], shard.start + index) from error
            return leaves

        columns = list(map(portable_column, shard.columns, client_pass.columns))
        try:
            return self.dumps(client, dataclasses.replace(shard, columns=columns))
        except (TypeError, ValueError, pickle.PicklingError, tf.errors.OpError) as error:
            raise TypeError(
                f"The clients' data cannot be sent to a cluster: {error}. A function that loads clients "
                "must open its own files, connections and datasets; or use ClientData's `cache()`."
            ) from error

    def write_broadcast(self, client: Any, client_pass: ClientPass, leaves: Leaves) -> Leaves:
        """Takes the leaves of `fed` and `zero`. Constants came with the pass, and Dask moves arrays best."""

        def write(leaf: Any, var: Var) -> Any:
            if var.constant is not None:
                return None
            return leaf if isinstance(leaf, np.ndarray) else self.dumps(client, _portable(leaf, var))

        return list(map(write, leaves, [*client_pass.fed, *client_pass.zero]))


def read_broadcast(client_pass: ClientPass, broadcast: Leaves) -> tuple[Leaves, Leaves]:
    leaves = [
        var.constant if leaf is None else pickle.loads(leaf) if isinstance(leaf, bytes) else leaf
        for leaf, var in zip(broadcast, [*client_pass.fed, *client_pass.zero], strict=True)
    ]
    return leaves[: len(client_pass.fed)], leaves[len(client_pass.fed) :]


def portable_result(client_pass: ClientPass, folded: Folded) -> Folded:
    kept = [
        [[_portable(leaf, var) for leaf in run] if isinstance(run, list) else run for run in runs]
        for runs, var in zip(folded.kept, client_pass.kept, strict=True)
    ]
    return Folded(list(map(_portable, folded.partial, client_pass.outputs)), kept, folded.uploaded)


@dataclasses.dataclass(frozen=True)
class _ReadDataset(SequenceSource):
    """A dataset's elements, as its graph would replay one shuffle for ever. It opens as a dataset again."""

    elements: Listed
    has_length: bool  # Decides which kernels fold it, and so the last bits of the result.

    @property
    def element_spec(self) -> Any:
        return self.elements.element

    def open(self) -> tf.data.Dataset:
        found = SequenceType(self.elements.element)
        dataset = from_result(to_variant(self.elements, found), found)
        return dataset if self.has_length else dataset.filter(_always)


@tf.autograph.experimental.do_not_convert
def _always(*_: Any) -> bool:
    return True


def _portable(leaf: Any, var: Var) -> Any:
    if not isinstance(leaf, tf.data.Dataset):
        return leaf
    length = int(leaf.cardinality())
    if length == tf.data.INFINITE_CARDINALITY:
        raise ValueError("An endless dataset cannot be sent to a cluster. Cut it short with take().")
    assert isinstance(var.type, SequenceType)
    return _ReadDataset(Listed(var.type.element, list(iterate(leaf, var.type.element))), length >= 0)


class _Pickler(cloudpickle.Pickler):
    """Sends apart a source's `origin`, which clients share, and its `reader`, which origins share."""

    def __init__(self, file: io.BytesIO, root: Any, send: Callable[[Any], str]) -> None:
        super().__init__(file)
        self._root, self._send = root, send
        self._lasting = {id(getattr(root, "reader", None))}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._lasting and value is not self._root:
            return cluster_worker.fetch, (self._send(value),)
        match value:
            case SequenceSource():
                self._lasting.add(id(getattr(value, "origin", None)))
            case tf.data.Dataset():
                raise TypeError("it holds a tf.data.Dataset")
            case Routine() | ClientPass():  # Without their caches of runners.
                fields = dataclasses.fields(value)
                return type(value), tuple(getattr(value, f.name) for f in fields if f.name != "runners")
            case TensorFlowGraph():
                proto = new_message("Computation")
                write_type(value.type_signature, proto.type)
                try:
                    value.write(proto.tensorflow)
                except TypeError as error:
                    raise TypeError(f"{value.name} cannot run on a cluster's workers. {error}") from None
                return _read_graph, (proto.SerializeToString(),)
        return super().reducer_override(value)


def _read_graph(serialized: bytes) -> TensorFlowGraph:
    proto = type(new_message("Computation")).FromString(serialized)
    return TensorFlowGraph.read(proto.tensorflow, read_type(proto.type))  # type: ignore[arg-type]
