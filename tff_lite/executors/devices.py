"""Chooses devices, and runs clients on one whose memory is not the host's."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.compiler.staging import ClientPass
from tff_lite.compiler.steps import Var
from tff_lite.executors.chunks import chunks
from tff_lite.executors.eager import EagerExecutor
from tff_lite.executors.lockstep import Lockstep, Split, split_at_loop
from tff_lite.executors.shards import Folded, Shard
from tff_lite.ir import Leaves
from tff_lite.local.graph_sequences import GraphSequence
from tff_lite.local.runners import Runner, run_on_device
from tff_lite.local.sequences import to_host

_CLIENTS_IN_A_GPU_STACK = 32


def device_name(device: Any, argument: str) -> str:
    """Such as "GPU:0", for a name or a `tf.config.LogicalDevice` that this process has."""
    known = [found.name.removeprefix("/device:") for found in tf.config.list_logical_devices()]
    name = str(getattr(device, "name", device)).rpartition("/")[2].removeprefix("device:").upper()
    if name not in known:
        raise ValueError(f"`{argument}` names {device!r}, but TensorFlow's devices here are {known}.")
    return name


def default_devices() -> list[str]:
    """Every GPU, or else the CPU."""
    return [gpu.name.removeprefix("/device:") for gpu in tf.config.list_logical_devices("GPU")] or ["CPU:0"]


def has_gpu(devices: Sequence[str]) -> bool:
    return not all(device.startswith("CPU") for device in devices)


def client_executors(
    devices: Sequence[str], xla: bool | None = None, stack_clients: int | None = None
) -> list[EagerExecutor]:
    """One for each device. `xla` and `stack_clients` default to on for GPUs, and off for CPUs."""
    xla = has_gpu(devices) if xla is None else xla
    stack_clients = stack_clients or (_CLIENTS_IN_A_GPU_STACK if has_gpu(devices) else 1)
    if has_gpu(devices) or xla or stack_clients > 1:
        return [DeviceExecutor(device, xla, stack_clients) for device in devices]
    return list(map(EagerExecutor, devices))


class DeviceExecutor(EagerExecutor):
    """Its results stay on the device until `to_host`, and clients' loops run in `Lockstep` where they can."""

    def __init__(self, device: str, xla: bool, stack_clients: int) -> None:
        super().__init__(device)
        self._xla, self._stack_clients = xla, stack_clients

    @property
    def features(self) -> str:
        features = ["XLA"] * self._xla + [f"stacks of {self._stack_clients}"] * (self._stack_clients > 1)
        return f" ({', '.join(features)})" if features else ""

    def to_device(self, leaves: Leaves) -> Leaves:
        with tf.device(self.device):
            return [
                tf.identity(leaf) if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject else leaf
                for leaf in leaves
            ]

    def to_host(self, leaves: Leaves) -> Leaves:
        return [to_host(leaf) if isinstance(leaf, tf.Tensor) else leaf for leaf in leaves]

    def fold_shard(self, client_pass: ClientPass, shared: Leaves, zero: Leaves, shard: Shard) -> Folded:
        folded = self._fold(client_pass, dict(zip(client_pass.fed, shared, strict=True)), zero, shard)
        kept = [
            [self.to_host(run) if isinstance(run, list) else to_host(run) for run in runs]
            for runs in folded.kept
        ]
        return folded._replace(kept=kept)

    def _fold_plainly(
        self, client_pass: ClientPass, shared: dict[Var, Any], partial: Leaves, shard: Shard
    ) -> Folded:
        return self._fold_onto(client_pass, [shared[var] for var in client_pass.fed], partial, shard)

    def _fold(self, client_pass: ClientPass, shared: dict[Var, Any], zero: Leaves, shard: Shard) -> Folded:
        key = Lockstep, self._xla, self._stack_clients
        if key not in client_pass.runners:
            split = split_at_loop(client_pass)
            found = split and Lockstep(split.loop, self._xla, self._stack_clients)
            client_pass.runners.setdefault(key, (split, found) if found and found.is_useful else None)
        if client_pass.runners[key] is None:
            return self._fold_plainly(client_pass, shared, zero, shard)
        split, lockstep = client_pass.runners[key]
        folded = Folded(zero, [[] for _ in client_pass.kept], 0)
        for offset, count, columns in chunks(client_pass, shard):
            for first in range(0, count, lockstep.most_clients):
                stop = min(first + lockstep.most_clients, count)
                group = dataclasses.replace(
                    shard,
                    start=shard.start + offset + first,
                    ids=shard.ids[offset + first : offset + stop],
                    columns=[column[first:stop] for column in columns],
                )
                if lockstep.takes(group.columns, group.columns[client_pass.columns.index(split.sequence)]):
                    with tf.device(self.device):
                        done = self._fold_group(client_pass, split, lockstep, shared, folded.partial, group)
                else:
                    done = self._fold_plainly(client_pass, shared, folded.partial, group)
                folded = folded.followed_by(done, done.partial)
        return folded

    def _fold_group(
        self,
        client_pass: ClientPass,
        split: Split,
        lockstep: Lockstep,
        shared: dict[Var, Any],
        partial: Leaves,
        group: Shard,
    ) -> Folded:
        own = dict(zip(client_pass.columns, group.columns, strict=True))

        def group_for(part: ClientPass) -> Shard:
            return dataclasses.replace(group, columns=[own[var] for var in part.columns])

        head = self._fold_plainly(split.head, shared, [], group_for(split.head))
        own.update(zip(split.head.kept, (tf.concat(runs, 0) for runs in head.kept), strict=True))
        own.update(zip(split.resumed, lockstep.advance(shared, own, self.device), strict=True))
        tail = self._fold(split.tail, shared, partial, group_for(split.tail))
        kept = dict(zip((*split.head.kept, *split.tail.kept), head.kept + tail.kept, strict=True))
        return tail._replace(kept=[kept[var] for var in client_pass.kept])

    def _make_runner(self, function: Any, op_threads: int) -> Runner:
        return functools.partial(run_on_device, function, self.device)

    def _reading(self, read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def on_cpu(index: Any) -> list[Any]:
            with tf.device("CPU:0"):
                return [
                    dataclasses.replace(leaf, read=self._reading(leaf.read))
                    if isinstance(leaf, GraphSequence) and leaf.read is not list
                    else leaf
                    for leaf in read(index)
                ]

        return on_cpu
