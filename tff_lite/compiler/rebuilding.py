"""From steps back to federated IR."""

from collections.abc import Sequence
from typing import Any

from tff_lite import ir, types
from tff_lite.compiler import steps
from tff_lite.compiler.pieces import Cutter, MergedAggregate, flat_type, to_graph, varying
from tff_lite.compiler.steps import Routine, Step, Var
from tff_lite.ir import Node, call_intrinsic, intrinsics
from tff_lite.types import CLIENTS, SERVER, FederatedType, Placement, StructType, Type

_PLACE = {CLIENTS: intrinsics.VALUE_AT_CLIENTS, SERVER: intrinsics.VALUE_AT_SERVER}
_ZIP = {CLIENTS: intrinsics.ZIP_AT_CLIENTS, SERVER: intrinsics.ZIP_AT_SERVER}


def _map(function: Node, value: Node) -> Node:
    found: Any = value.type_signature
    at_clients = intrinsics.MAP_ALL_EQUAL if found.all_equal else intrinsics.MAP
    return call_intrinsic(intrinsics.APPLY if found.placement is SERVER else at_clients, function, value)


class Rebuilder:
    """Writes a block. The steps must have been normalised with their broadcasts kept."""

    def __init__(self, cutter: Cutter) -> None:
        self._cutter, self._bindings, self._nodes = cutter, ir.Bindings(), dict[Var, Node]()

    def define(self, variables: Sequence[Var], value: Node) -> None:
        """Makes `variables` stand for the leaves of `value`."""
        leaves: list[Node] = []
        for part in ir.select_parts(self._bindings.bind(value)):
            found = part.type_signature
            if isinstance(found, FederatedType):
                pickers = (
                    ir.make_lambda(found.member, lambda whole, at=at: ir.select_parts(whole)[at])
                    for at in range(len(found.leaf_types))
                )
                leaves += [self._bindings.bind(_map(picker, part)) for picker in pickers]
            else:
                leaves.append(part)
        self._nodes.update(zip(variables, leaves, strict=True))

    def compute(self, variables: Sequence[Var]) -> None:
        for step in self._cutter.steps_for(variables, list(self._nodes)):
            self.define(step.outputs, self._call(step))

    def pack(self, found: Type, variables: Sequence[Var]) -> Node:
        """A value of type `found` with these leaves, which must have been defined or computed."""
        if isinstance(found, StructType):
            fields = map(self.pack, found, ir.split_fields(found, list(variables)))
            return ir.Struct(
                zip(types.structure.name_list_with_nones(found), fields, strict=True), found.python_container
            )
        nodes = list(map(self._node, variables))
        if not isinstance(found, FederatedType):
            return nodes[0]
        place = _PLACE[found.placement]
        if not any(types.has_placement(node.type_signature) for node in nodes):
            return call_intrinsic(place, ir.pack_parts(found.member, nodes))
        whole = ir.pack_parts(
            found.member,
            (
                node if types.has_placement(node.type_signature) else call_intrinsic(place, node)
                for node in nodes
            ),
        )
        return call_intrinsic(_ZIP[found.placement], whole) if isinstance(found.member, StructType) else whole

    def finish(self, result: Node) -> Node:
        return self._bindings.around(result)

    def aggregate_arguments(self, aggregates: Sequence[steps.Aggregate]) -> list[Node]:
        merged = MergedAggregate(aggregates)
        value, zero = (
            self.pack(types.at_clients(flat_type(merged.sent)), merged.sent),
            self.pack(merged.partial, merged.client_pass.zero),
        )
        return [value, zero, merged.accumulate(), merged.merge(self._cutter), merged.report]

    def _node(self, var: Var) -> Node:
        if var.constant is None and var not in self._nodes:
            raise ValueError("The result depends on a part of the parameter that was not chosen.")
        return self._nodes[var] if var.constant is None else ir.Literal(var.constant, var.type)

    def _placed(self, variables: Sequence[Var], placement: Placement, member: Type | None = None) -> Node:
        return self.pack(
            FederatedType(flat_type(variables) if member is None else member, placement), variables
        )

    def _call(self, step: Step) -> Node:
        match step:
            case steps.Local():
                inputs = varying(step.reads)
                graph = to_graph(
                    "step", Routine(inputs, [step], step.outputs), flat_type(inputs), flat_type(step.outputs)
                )
                places = {getattr(self._node(var).type_signature, "placement", None) for var in inputs} - {
                    None
                }
                if not places and not step.at_clients:
                    return ir.Call(graph, self.pack(flat_type(inputs), inputs))
                if places == {SERVER}:
                    return _map(graph, self._placed(inputs, SERVER))
                return call_intrinsic(intrinsics.MAP, graph, self._placed(inputs, CLIENTS))
            case steps.Transfer():
                return ir.Call(
                    step.intrinsic, self.pack(step.intrinsic.type_signature.children()[0], step.inputs)
                )
            case steps.Aggregate():
                return call_intrinsic(intrinsics.AGGREGATE, *self.aggregate_arguments([step]))
            case steps.Stack():
                return self._among(step, call_intrinsic(intrinsics.STACK, self._placed(step.inputs, CLIENTS)))
            case steps.Store():
                value = self._placed(step.inputs, CLIENTS, step.table.type.children()[0])
                return self._among(
                    step,
                    call_intrinsic(
                        intrinsics.STORE, self._placed([step.table], SERVER, step.table.type), value
                    ),
                )
            case steps.Load():
                table, *default = step.inputs
                return call_intrinsic(
                    intrinsics.LOAD,
                    self._placed([table], SERVER, table.type),
                    self._placed(default, SERVER, table.type.children()[0]),
                )
        return call_intrinsic(intrinsics.CLIENT_IDS)

    def _among(self, step: steps.Collective, call: Node) -> Node:
        if step.mask is None:
            return call
        return call_intrinsic(
            intrinsics.AMONG, self._placed([step.mask], CLIENTS, step.mask.type), ir.Lambda(None, None, call)
        )
