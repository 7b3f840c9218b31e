"""Groups steps, by what they depend on, into as few passes over the clients as there can be."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tff_lite.compiler.steps import (
    Aggregate,
    Collective,
    Local,
    ReduceSequence,
    Routine,
    Step,
    Var,
    undefined,
)
from tff_lite.local.packing import is_regular


@dataclass(frozen=True, eq=False)
class ClientPass:
    """One visit to each client: its local steps, then every aggregate's accumulate side by side.

    Attributes:
        kept: The clients' values that something later needs. Memory is flat in the cohort if there are none.
    """

    steps: Sequence[Step]
    aggregates: Sequence[Aggregate]
    kept: tuple[Var, ...]
    runners: dict[Any, Any] = field(default_factory=dict, repr=False)  # An executor's cache.

    @cached_property
    def _reads(self) -> list[Var]:
        masks = [step.mask for step in self.aggregates if step.mask is not None]
        captures = [var for step in self.aggregates for var in (*step.inputs, *step.accumulate.captures)]
        return undefined(self.steps, masks + captures)

    @cached_property
    def shared(self) -> list[Var]:
        """What the server sends to every client."""
        return [var for var in self._reads if not var.at_clients]

    @cached_property
    def fed(self) -> list[Var]:
        """What a worker needs besides its clients, to fold them and to merge."""
        return [var for var in dict.fromkeys([*self.shared, *self.merge.captures]) if var.is_fed]

    @cached_property
    def columns(self) -> list[Var]:
        """What each client already has."""
        return [var for var in self._reads if var.at_clients]

    @cached_property
    def folded_once(self) -> set[Var]:
        """The sequences that are read to the end, and only once, so that reading ahead changes nothing."""
        reads = Counter(var for step in (*self.steps, *self.aggregates) for var in step.reads)
        folded = (step.inputs[0] for step in self.steps if isinstance(step, ReduceSequence))
        return {var for var in folded if reads[var] == 1}

    @cached_property
    def kept_values_stack(self) -> bool:
        return all(is_regular(var.type) for var in self.kept)

    @cached_property
    def zero(self) -> list[Var]:
        return [var for step in self.aggregates for var in step.zero.results]

    @cached_property
    def outputs(self) -> list[Var]:
        return [var for step in self.aggregates for var in step.outputs]

    @cached_property
    def merge(self) -> Routine:
        """Takes the leaves of one partial result, then those of another."""
        merges = [step.merge for step in self.aggregates]
        left = [var for merge in merges for var in merge.parameters[: len(merge.results)]]
        right = [var for merge in merges for var in merge.parameters[len(merge.results) :]]
        steps = [step for merge in merges for step in merge.steps]
        return Routine(left + right, steps, [var for merge in merges for var in merge.results])


# A routine is work at the server; a bare step only looks up or gathers clients' values.
Stage = Routine | ClientPass | Step


def stage(program: Routine) -> list[Stage]:
    levels = _levels(program.steps)
    phases: dict[tuple[int, int], list[Step]] = defaultdict(list)
    for step in program.steps:
        phases[levels[step], _phase(step)].append(step)
    needed, stages = set(program.results), list[Stage]()
    for (_, phase), steps in sorted(phases.items(), reverse=True):
        exported = [var for step in steps if isinstance(step, Local) for var in step.outputs if var in needed]
        if phase == _SERVER:
            stages.append(Routine([], steps, exported))
        elif phase == _PASS:
            aggregates = [step for step in steps if isinstance(step, Aggregate)]
            stages.append(
                ClientPass([step for step in steps if isinstance(step, Local)], aggregates, tuple(exported))
            )
        else:
            stages += reversed(steps)
        needed.update(var for step in steps for var in step.reads)
    return stages[::-1]


_SERVER, _LOOKUP, _PASS, _GATHER = range(4)


def _phase(step: Step) -> int:
    if isinstance(step, Local):
        return _PASS if step.at_clients else _SERVER
    if isinstance(step, Collective):
        return _PASS if isinstance(step, Aggregate) else _GATHER
    return _LOOKUP


def _levels(steps: Sequence[Step]) -> dict[Step, int]:
    """Numbers each step by how many rounds of aggregation come before it."""
    producer = {var: step for step in steps for var in step.outputs}
    sources = {step: [producer[var] for var in step.reads if var in producer] for step in steps}
    earliest: dict[Step, int] = {}
    for step in steps:
        earliest[step] = max(
            (earliest[source] + isinstance(source, Collective) for source in sources[step]), default=0
        )

    # Aggregates happen as soon as they can, and other steps may wait until they are needed.
    last_pass = max((earliest[step] for step in steps if _phase(step) == _PASS), default=0)
    end = max(earliest.values(), default=0) + 1
    latest: dict[Step, int] = {}
    for step in reversed(steps):
        if isinstance(step, Collective):
            latest[step] = earliest[step]
        else:
            latest[step] = min(latest.get(step, end), last_pass if _phase(step) == _PASS else end)
        for source in sources[step]:
            latest[source] = min(latest.get(source, end), latest[step])

    # A client step that waited while its inputs did not would make them kept values, for nothing.
    levels: dict[Step, int] = {}
    for step in steps:
        at_clients = [source for source in sources[step] if isinstance(source, Local) and source.at_clients]
        levels[step] = latest[step]
        if at_clients and not isinstance(step, Collective):
            levels[step] = max(levels[source] + isinstance(source, Collective) for source in sources[step])
    return levels
