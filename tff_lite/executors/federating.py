"""Gives placements their meaning: runs a compiled plan pass by pass, or one operator at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tff_lite import ir
from tff_lite.compiler import Plan, steps
from tff_lite.compiler.staging import ClientPass
from tff_lite.compiler.steps import Routine, Var
from tff_lite.executors import events, gathering, shards
from tff_lite.executors.invocation import Invocation, current_invocation
from tff_lite.executors.protocol import Executor, Workers
from tff_lite.executors.uncompiled import run_operator
from tff_lite.executors.values import PerClient, resolve, size_in_bytes
from tff_lite.ir import Leaves

Reader = Callable[[Sequence[Var]], Leaves]


class FederatingExecutor(Executor):
    """Plans need a `target` that is `Workers`; reduced operators run on any."""

    def __init__(self, target: Executor) -> None:
        self._target = target

    def call(self, function: Any, leaves: Leaves) -> Leaves:
        cohort = current_invocation() or Invocation(None, leaves)
        if isinstance(function, Plan):
            return self._run_plan(function, leaves, cohort)
        if isinstance(function, ir.Intrinsic):
            return run_operator(function, leaves, cohort)
        return self._target.call(function, leaves)

    def _run_plan(self, plan: Plan, leaves: Leaves, cohort: Invocation) -> Leaves:
        values = dict(zip(plan.program.parameters, leaves, strict=True))

        def read(variables: Sequence[Var]) -> Leaves:
            return [resolve(values[var]) if var.constant is None else var.constant for var in variables]

        for stage in plan.stages:
            if isinstance(stage, Routine):
                with events.timed("server"):
                    results = list(map(resolve, self._target.call(stage, read(stage.fed))))
                written = stage.results
            elif isinstance(stage, ClientPass):
                results = self._run_pass(plan, stage, read, cohort)
                written = [*stage.outputs, *stage.kept]
            else:
                results, written = _gather(stage, read, cohort), stage.outputs
            values.update(zip(written, results, strict=True))
        return read(plan.program.results)

    def _run_pass(self, plan: Plan, client_pass: ClientPass, read: Reader, cohort: Invocation) -> Leaves:
        assert isinstance(self._target, Workers)
        zero = read(client_pass.zero)
        if not cohort.count:
            return [*zero, *(PerClient([]) for _ in client_pass.kept)]
        columns = [
            leaf.values if isinstance(leaf, PerClient) else [leaf] * cohort.count
            for leaf in read(client_pass.columns)
        ]
        with events.timed("pass", clients=cohort.count) as details:
            cut = shards.cut(columns, cohort.own_ids, metered=events.listener.get() is not None)
            folded = self._target.fold(plan, client_pass, read(client_pass.fed), zero, cut)
            sent = read([var for var in client_pass.shared if var.constant is None])
            details.update(
                bytes_to_clients=cohort.count * sum(map(size_in_bytes, sent)), bytes_to_server=folded.uploaded
            )
        return [*folded.partial, *map(_joined, folded.kept)]


def _gather(step: steps.Step, read: Reader, cohort: Invocation) -> Leaves:
    if isinstance(step, steps.Load):
        return gathering.load(read(step.inputs), cohort)
    if not isinstance(step, steps.Collective):
        return gathering.client_ids(cohort)
    positions: Sequence[int] = range(cohort.count)
    if step.mask is not None:
        positions = gathering.true_at(read([step.mask])[0], positions)
    if isinstance(step, steps.Store):
        return gathering.store(read([step.table])[0], read(step.inputs), positions, cohort)
    return gathering.stack(read(step.inputs), [var.type for var in step.outputs], positions)


def _joined(runs: list[Any]) -> PerClient:
    """Small values go in one array; copying large ones would double the memory that they take."""
    if all(isinstance(run, np.ndarray) and run[:1].size <= 64 for run in runs):
        return PerClient(np.concatenate(runs))
    return PerClient(
        [
            leaf
            for run in runs
            for leaf in (run if isinstance(run, list) else (run[i, ...] for i in range(len(run))))
        ]
    )
