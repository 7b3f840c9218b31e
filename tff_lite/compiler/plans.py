"""A compiled computation, and its description for people."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tff_lite import ir
from tff_lite.compiler import steps
from tff_lite.compiler.normal_form import normalize
from tff_lite.compiler.reductions import reduce_all
from tff_lite.compiler.staging import ClientPass, Stage, stage
from tff_lite.compiler.steps import Routine, Var


@dataclass(frozen=True, eq=False)
class Plan:
    """Stages that turn `program.parameters` into `program.results`."""

    source: ir.Node
    program: Routine
    stages: Sequence[Stage]

    @property
    def passes(self) -> list[ClientPass]:
        return [stage for stage in self.stages if isinstance(stage, ClientPass)]

    def __str__(self) -> str:
        count, kept = len(self.passes), sum(len(client_pass.kept) for client_pass in self.passes)
        passes, values = "pass" + "es" * (count != 1), "value" + "s" * (kept != 1)
        summary = f"{count} {passes} over the clients, keeping {kept or 'no'} client {values}."
        return "\n".join([summary, *(line for stage in self.stages for line in self._describe(stage))])

    def _describe(self, stage: Stage) -> Iterator[str]:
        match stage:
            case Routine():
                yield f"Server: {_names(stage.steps)}"
            case ClientPass():
                yield f"Pass {self.passes.index(stage) + 1}: {_names(stage.steps)}"
                yield f"  receives:   {_types(var for var in stage.shared if var.constant is None)}"
                yield f"  aggregates: {_types(stage.outputs)}"
                yield f"  keeps:      {_types(stage.kept)}" + " for every client" * bool(stage.kept)
            case steps.Stack():
                yield f"Server holds, for every client: {_types(stage.inputs)}"
            case steps.Store():
                yield f"Store, by client id: {_types(stage.inputs)}"
            case steps.Load():
                yield f"Load, by client id: {_types(stage.outputs)}"


def compile_plan(function: ir.Node) -> Plan:
    program = normalize(reduce_all(function))
    return Plan(function, program, stage(program))


def plan_of(computation: Any) -> Plan:
    """The plan of a computation whose types are known. It is compiled once."""
    return computation.plan


def _names(local_steps: Iterable[steps.Step]) -> str:
    def name(step: steps.Step) -> str:
        match step:
            case steps.ReduceSequence():
                return f"sequence_reduce({_names(step.body.steps)})"
            case steps.MapSequence():
                return f"sequence_map({_names(step.body.steps)})"
        assert isinstance(step, steps.CallGraph)
        return step.graph.name

    return ", ".join(map(name, local_steps)) or "no local work"


def _types(variables: Iterable[Var]) -> str:
    return ", ".join(str(var.type) for var in variables) or "nothing"
