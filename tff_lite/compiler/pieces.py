"""Cuts pieces out of a program in normal form, each as one TensorFlow graph. The forms are made of these."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tff_lite import ir, types
from tff_lite.compiler import steps
from tff_lite.compiler.fusion import Scope, accumulate_client
from tff_lite.compiler.normal_form import normalize
from tff_lite.compiler.reductions import reduce_all
from tff_lite.compiler.staging import ClientPass
from tff_lite.compiler.steps import Routine, Step, Var, live_steps
from tff_lite.local.graph_sequences import from_tensor, from_user_value, to_tensor, to_user_value
from tff_lite.local.tracing import trace
from tff_lite.types import StructType, Type
from tff_lite.types.analysis import parts_of


def flat_type(variables: Sequence[Var]) -> StructType:
    return StructType([var.type for var in variables])


def varying(variables: Sequence[Var]) -> list[Var]:
    """Those that are not constants, once each."""
    return [var for var in dict.fromkeys(variables) if var.constant is None]


def to_graph(name: str, routine: Routine, parameter: Type | None, result: Type) -> ir.CompiledComputation:
    """The types give the routine's flat parameters and results a structure."""

    def run(*argument: Any) -> Any:
        tensors = [] if parameter is None else from_user_value(argument[0], parameter)
        return to_user_value(Scope({}).call_on_tensors(routine, tensors), result)

    return ir.CompiledComputation(trace(run, parameter, name, result))


class Cutter:
    """Hands out pieces of one program. Steps that two pieces need are repeated, unless they are random."""

    def __init__(self, program_steps: Sequence[Step]) -> None:
        self._steps, self._used = program_steps, set[Step]()

    def steps_for(self, outputs: Sequence[Var], given: Sequence[Var]) -> list[Step]:
        needed = live_steps(self._steps, outputs, given)
        if any(step in self._used and _may_be_random(step) for step in needed):
            raise ValueError(
                "A random value is used on both sides of the cut, and would be drawn twice. Keep a seed in "
                "the state instead."
            )
        self._used.update(needed)
        return needed

    def graph(
        self, name: str, parameter: Type | None, given: Sequence[Var], result: Type, outputs: Sequence[Var]
    ) -> ir.CompiledComputation:
        routine = Routine(given, self.steps_for(outputs, given), outputs)
        if varying(routine.captures) or not all(isinstance(step, steps.Local) for step in routine.steps):
            raise ValueError(
                f"This computation does not fit the form: its `{name}` would need values from elsewhere. "
                "A form has one broadcast, then one round of aggregates, and keeps no client's value."
            )
        return to_graph(name, routine, parameter, result)


def _may_be_random(step: Step) -> bool:
    if isinstance(step, steps.CallGraph):
        return step.graph.may_be_random
    routines = (part for part in vars(step).values() if isinstance(part, Routine))
    return any(_may_be_random(inner) for routine in routines for inner in routine.steps)


class MergedAggregate:
    """Several aggregates as one, whose clients each send `sent`."""

    def __init__(self, aggregates: Sequence[steps.Aggregate]) -> None:
        self.client_pass = ClientPass([], aggregates, ())
        self.sent = varying([*self.client_pass.columns, *self.client_pass.shared])
        self.partial = flat_type(self.client_pass.outputs)
        self.report = ir.make_lambda(self.partial, lambda total: total)

    def accumulate(self) -> ir.CompiledComputation:
        sent = flat_type(self.sent)

        def run(argument: Any) -> Any:
            values = map(from_tensor, from_user_value(argument[1], sent), sent)
            client = Scope({}).inner(self.sent, values)
            partial = accumulate_client(
                self.client_pass.aggregates, client, from_user_value(argument[0], self.partial)
            )
            return to_user_value(list(map(to_tensor, partial)), self.partial)

        return ir.CompiledComputation(
            trace(run, StructType([self.partial, sent]), "accumulate", self.partial)
        )

    def merge(self, cutter: Cutter) -> ir.CompiledComputation:
        merge = self.client_pass.merge
        around = Cutter([*cutter.steps_for(merge.captures, []), *merge.steps])
        return around.graph(
            "merge", StructType([self.partial] * 2), merge.parameters, self.partial, merge.results
        )


def with_random_ids(program_steps: Sequence[Step]) -> list[Step]:
    """A form's clients have no ids, so each draws one; their random streams still differ."""

    def draw() -> tf.Tensor:
        return tf.strings.as_string(tf.random.uniform([], maxval=2**62, dtype=tf.int64))

    return [
        steps.CallGraph([], step.outputs, True, trace(draw, None, "random_id"))
        if isinstance(step, steps.ClientIds)
        else step
        for step in program_steps
    ]


def as_function(node: ir.Node) -> ir.Node:
    return node if isinstance(node.type_signature, types.FunctionType) else ir.Lambda(None, None, node)


def compile_local_computation_to_tensorflow(node: ir.Node) -> ir.Node:
    """A function with no placements becomes one compiled node, and a value a call of one."""
    if types.has_placement(node.type_signature):
        raise ValueError(
            f"Only what has no placements compiles to one graph, but this is {node.type_signature}."
        )
    return strip_placement(node)[0]


def strip_placement(node: ir.Node) -> tuple[ir.Node, bool]:
    """Turns work that all happens in one place into one graph with no placements."""
    function = as_function(node)
    found = types.StructType([part.type_signature for part in ir.walk(function)])
    if len({part.placement for part in parts_of(found) if isinstance(part, types.FederatedType)}) > 1:
        raise ValueError(
            "Placement can be stripped only from work that is all at the server or all at the clients."
        )
    program = normalize(reduce_all(function))
    signature: Any = function.type_signature
    parameter = None if signature.parameter is None else types.without_placements(signature.parameter)
    graph = Cutter(program.steps).graph(
        "compiled", parameter, program.parameters, types.without_placements(signature.result), program.results
    )
    return graph if function is node else ir.Call(graph), True
