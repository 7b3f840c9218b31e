"""The normal form: a flat list of steps over variables that each hold one leaf."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tff_lite.ir import Intrinsic
from tff_lite.types import Type

_LARGEST_EMBEDDED_CONSTANT = 256


@dataclass(frozen=True, eq=False)
class Var:
    """A tensor, sequence or table. Unless it is `at_clients`, there is one, which anyone may read."""

    type: Type
    at_clients: bool = False
    constant: Any = None

    @property
    def is_fed(self) -> bool:
        """Small constants become part of a graph; large ones would make it slow to build."""
        return self.constant is None or self.constant.size > _LARGEST_EMBEDDED_CONSTANT


def new_vars(found: Type, at_clients: bool = False) -> list[Var]:
    return [Var(leaf, at_clients) for leaf in found.leaf_types]


@dataclass(frozen=True, eq=False)
class Step:
    inputs: Sequence[Var]
    outputs: Sequence[Var]

    @cached_property
    def reads(self) -> list[Var]:
        """The inputs, and whatever else the step uses from around it."""
        reads = list(self.inputs)
        for part in vars(self).values():
            reads += part.captures if isinstance(part, Routine) else [part] if isinstance(part, Var) else []
        return reads


@dataclass(frozen=True, eq=False)
class Routine:
    """Steps as a function. They may also read `captures`, which are defined around it."""

    parameters: Sequence[Var]
    steps: Sequence[Step]
    results: Sequence[Var]
    runners: dict[Any, Any] = field(default_factory=dict, repr=False)  # An executor's cache.

    @cached_property
    def captures(self) -> list[Var]:
        return undefined(self.steps, self.results, self.parameters)

    @cached_property
    def fed(self) -> list[Var]:
        return [var for var in self.captures if var.is_fed]


@dataclass(frozen=True, eq=False)
class Local(Step):
    """Work in one place: once, or once for each client."""

    at_clients: bool


@dataclass(frozen=True, eq=False)
class CallGraph(Local):
    graph: Any


@dataclass(frozen=True, eq=False)
class ReduceSequence(Local):
    """The inputs are the sequence and the first state; `body` takes a state and an element."""

    body: Routine


@dataclass(frozen=True, eq=False)
class MapSequence(Local):
    body: Routine


@dataclass(frozen=True, eq=False)
class Collective(Step):
    """Turns the `inputs` of those clients at which `mask` is true, if there is one, into server values."""

    mask: Var | None


@dataclass(frozen=True, eq=False)
class Aggregate(Collective):
    """`zero` takes nothing, `accumulate` a partial result (it captures the inputs), and `merge` two."""

    zero: Routine
    accumulate: Routine
    merge: Routine

    @cached_property
    def accumulates_by_merging(self) -> bool:
        """Whether a client's value is a partial result as it stands, as in a sum."""
        match self.accumulate.steps, self.merge.steps:
            case [CallGraph() as add], [CallGraph() as merge]:
                return (
                    add.graph is merge.graph
                    and [*add.inputs] == [*self.accumulate.parameters, *self.inputs]
                    and [*merge.inputs] == [*self.merge.parameters]
                    and [*add.outputs, *merge.outputs] == [*self.accumulate.results, *self.merge.results]
                    and [var.type for var in self.inputs] == [var.type for var in self.outputs]
                )
        return False


@dataclass(frozen=True, eq=False)
class Stack(Collective):
    pass


@dataclass(frozen=True, eq=False)
class Store(Collective):
    table: Var


@dataclass(frozen=True, eq=False)
class Load(Step):
    """The inputs are the table and the default."""


@dataclass(frozen=True, eq=False)
class ClientIds(Step):
    pass


@dataclass(frozen=True, eq=False)
class Transfer(Step):
    """A broadcast or secure sum that a compiler form has asked to see as it was written."""

    intrinsic: Intrinsic


def undefined(steps: Iterable[Step], results: Iterable[Var] = (), given: Iterable[Var] = ()) -> list[Var]:
    """The variables that `steps` and `results` need from elsewhere, in the order of first use."""
    defined, needed = set(given), {}
    for step in steps:
        needed.update(dict.fromkeys(var for var in step.reads if var not in defined))
        defined.update(step.outputs)
    return list(needed | dict.fromkeys(var for var in results if var not in defined))


def live_steps(steps: Sequence[Step], results: Iterable[Var], given: Iterable[Var] = ()) -> list[Step]:
    """Drops the steps that `results` do not need. A graph with no outputs is there for its checks."""
    needed, known, live = set(results), set(given), []
    for step in reversed(steps):
        if (isinstance(step, CallGraph) and not step.outputs) or any(
            var in needed and var not in known for var in step.outputs
        ):
            live.append(step)
            needed.update(step.reads)
    return live[::-1]
