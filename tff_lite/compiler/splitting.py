"""Rearranges a federated function: around its communication, or onto a part of its parameter."""

from collections.abc import Sequence
from typing import Any

from tff_lite import ir, types
from tff_lite.compiler import steps
from tff_lite.compiler.normal_form import normalize
from tff_lite.compiler.pieces import Cutter, flat_type
from tff_lite.compiler.rebuilding import Rebuilder
from tff_lite.compiler.reductions import reduce_all
from tff_lite.compiler.steps import Routine, Step, Var, live_steps
from tff_lite.ir import Node, intrinsics
from tff_lite.ir.intrinsics import IntrinsicDef
from tff_lite.types import FederatedType, StructType, Type

Path = Sequence[int]
_TRANSFERS = (intrinsics.BROADCAST, *intrinsics.SECURE_SUMS)


def _program(function: Node) -> Routine:
    return normalize(reduce_all(function, keep=intrinsics.SECURE_SUMS), keep=_TRANSFERS)


def calls_of(definition: IntrinsicDef, program: Routine) -> list[Any]:
    if definition is intrinsics.AGGREGATE:
        return [step for step in program.steps if isinstance(step, steps.Aggregate)]
    return [
        step
        for step in program.steps
        if isinstance(step, steps.Transfer) and step.intrinsic.definition is definition
    ]


def secure_operands(calls: Sequence[steps.Transfer]) -> tuple[list[Var], list[Var]]:
    """The values of some secure sums side by side, and a bound for each."""
    values: list[Var] = []
    bounds: list[Var] = []

    def spread(bound: Type, value: Type, leaves: list[Var]) -> list[Var]:
        if not isinstance(bound, StructType):
            return leaves * len(value.leaf_types)
        return [
            var
            for parts in zip(bound, value.children(), ir.split_fields(bound, leaves), strict=True)
            for var in spread(*parts)
        ]

    for call in calls:
        value_type, bound_type = call.intrinsic.type_signature.children()[0].children()
        value, bound = ir.intrinsic_arguments(call.intrinsic, list(call.inputs))
        values += value
        bounds += spread(bound_type, value_type.children()[0], bound)
    return values, bounds


def force_align_and_split_by_intrinsics(function: Node, calls: Sequence[Node | str]) -> tuple[Node, Node]:
    """Splits `function` into what comes before and after some operators, given as calls or URIs.

    They may be broadcast, aggregate (which sums and means are) and the secure sums. All uses of each
    merge into one, and none may depend on another. `before` takes the original parameter and returns
    each operator's argument; `after` takes `<original_arg, intrinsic_results>` and gives the result.
    """
    uris = [call if isinstance(call, str) else getattr(call.children[0], "uri", str(call)) for call in calls]
    if unknown := [
        uri for uri in uris if intrinsics.BY_URI.get(uri) not in (*_TRANSFERS, intrinsics.AGGREGATE)
    ]:
        raise ValueError(f"Only broadcasts, aggregates and secure sums can be split at, but got {unknown}.")
    program, signature = _program(function), function.type_signature
    assert isinstance(signature, types.FunctionType)
    groups = {intrinsics.BY_URI[uri]: calls_of(intrinsics.BY_URI[uri], program) for uri in uris}
    chosen: list[Step] = [step for group in groups.values() for step in group]
    reads = [var for step in chosen for var in step.reads]
    if set(chosen) & set(live_steps(program.steps, reads)):
        raise ValueError(f"The calls of {', '.join(uris)} cannot be aligned, as one depends on another.")
    cutter = Cutter(program.steps)

    def before(*parameter: Node) -> Node:
        block = Rebuilder(cutter)
        for node in parameter:
            block.define(program.parameters, node)
        block.compute(reads)
        return block.finish(
            ir.Struct(
                (f"{definition.uri}_param", _argument(block, definition, group))
                for definition, group in groups.items()
            )
        )

    def after(parameter: Node) -> Node:
        block = Rebuilder(cutter)
        block.define([*program.parameters, *(var for step in chosen for var in step.outputs)], parameter)
        block.compute(program.results)
        return block.finish(block.pack(signature.result, program.results))

    first = ir.make_lambda(signature.parameter, before)
    arguments = first.result.type_signature.children()
    results = [
        (f"{definition.uri}_result", definition.signature(found).result)
        for definition, found in zip(groups, arguments, strict=True)
    ]
    original = [] if signature.parameter is None else [("original_arg", signature.parameter)]
    return first, ir.make_lambda(StructType([*original, ("intrinsic_results", StructType(results))]), after)


def _argument(block: Rebuilder, definition: IntrinsicDef, group: list[Any]) -> Node:
    if definition is intrinsics.AGGREGATE:
        return ir.Struct(block.aggregate_arguments(group))
    if definition is intrinsics.BROADCAST:
        sent = [var for step in group for var in step.inputs]
        return block.pack(types.at_server(flat_type(sent)), sent)
    values, bounds = secure_operands(group)
    return ir.Struct(
        [block.pack(types.at_clients(flat_type(values)), values), block.pack(flat_type(bounds), bounds)]
    )


def as_function_of_subparameter(function: Node, path: Path) -> Node:
    """The same function, taking only the part of its parameter that the indices in `path` lead to."""
    program = _program(function)
    return _taking(function, program, *_part(function, program, path))


def as_function_of_federated_subparameters(function: Node, paths: Sequence[Path]) -> Node:
    """The same function, taking the zip of some parts of its parameter, which share a placement."""
    program = _program(function)
    parts = [_part(function, program, path) for path in paths]
    placements: set[Any] = {
        found.placement if isinstance(found, FederatedType) else None for found, _ in parts
    }
    if len(placements) != 1 or None in placements:
        raise ValueError(
            "The paths must lead to values at one placement, but lead to "
            f"{StructType([found for found, _ in parts])}."
        )
    zipped = FederatedType(
        StructType([types.without_placements(found) for found, _ in parts]), placements.pop()
    )
    return _taking(function, program, zipped, [var for _, variables in parts for var in variables])


def _part(function: Node, program: Routine, path: Path) -> tuple[Type, list[Var]]:
    found, variables = function.type_signature.children()[0], list(program.parameters)
    for index in path:
        if not isinstance(found, StructType) or not 0 <= index < len(found):
            raise ValueError(f"The path {tuple(path)} leads nowhere: there is no field {index} in {found}.")
        found, variables = found[index], ir.split_fields(found, variables)[index]
    return found, variables


def _taking(function: Node, program: Routine, parameter: Type, variables: list[Var]) -> Node:
    def body(argument: Node) -> Node:
        block = Rebuilder(Cutter(program.steps))
        block.define(variables, argument)
        block.compute(program.results)
        return block.finish(block.pack(function.type_signature.children()[-1], program.results))

    return ir.make_lambda(parameter, body)


def normalize_all_equal_bit(tree: Node) -> tuple[Node, bool]:
    """Forgets that values at the clients are all equal. Returns the result and whether it changed."""

    def cleared(found: Any) -> Any:
        match found:
            case FederatedType():
                return FederatedType(found.member, found.placement)
            case StructType():
                fields = types.structure.iter_elements(found)
                return types.struct_type(
                    ((name, cleared(field)) for name, field in fields), found.python_container
                )
            case types.FunctionType():
                return types.FunctionType(cleared(found.parameter), cleared(found.result))
        return found

    def rule(node: Node) -> Node | None:
        found: Any = node.type_signature
        match node:
            case ir.Reference() if cleared(found) != found:
                return ir.Reference(node.name, cleared(found))
            case ir.Lambda() if cleared(found.parameter) != found.parameter:
                return ir.Lambda(node.parameter_name, cleared(found.parameter), node.result)
            case ir.Intrinsic(definition=IntrinsicDef() as old) if (
                cleared(found.parameter) != found.parameter
            ):
                new = intrinsics.MAP if old is intrinsics.MAP_ALL_EQUAL else old
                return ir.Intrinsic(new.uri, new.signature(cleared(found.parameter)))
        return None

    result = ir.rewrite(tree, rule)
    return result, result is not tree
