"""What the structural nodes mean, once, for the executors and the compiler alike.

A value is a flat list of leaves, one for each of its type's `leaf_types`. So a struct is a
concatenation, a selection is a slice, and a function is a single leaf.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tff_lite.ir import nodes
from tff_lite.ir.nodes import Node
from tff_lite.types import StructType, Type

Leaves = list[Any]
Function = Callable[[Leaves], Leaves]


def split_fields(struct: Type, leaves: Leaves) -> list[Leaves]:
    """Cuts the leaves of a struct into those of each field."""
    assert isinstance(struct, StructType)
    fields, start = [], 0
    for field in struct:
        fields.append(leaves[start : start + len(field.leaf_types)])
        start += len(field.leaf_types)
    return fields


def intrinsic_arguments(intrinsic: nodes.Intrinsic, leaves: Leaves) -> list[Leaves]:
    if intrinsic.definition is None:
        raise ValueError(f"{intrinsic.uri} is not an operator that tff_lite can run.")
    if intrinsic.definition.arity > 1:
        return split_fields(intrinsic.type_signature.children()[0], leaves)
    return [leaves] * intrinsic.definition.arity


@dataclass(frozen=True)
class Evaluator:
    """Resolves references, lambdas and blocks, and leaves the rest to two callbacks.

    Attributes:
        constant: Gives the leaf for a literal.
        call: Calls an intrinsic or a compiled computation on the leaves of its argument.
    """

    constant: Callable[[nodes.Literal], Any]
    call: Callable[[Any, Leaves], Leaves]

    def evaluate(self, node: Node, scope: dict[str, Leaves]) -> Leaves:
        match node:
            case nodes.Reference():
                if node.name not in scope:
                    raise ValueError(
                        f"The reference {node.name} is not bound by any lambda or block around it."
                    )
                return scope[node.name]
            case nodes.Selection():
                return split_fields(node.source.type_signature, self.evaluate(node.source, scope))[node.index]
            case nodes.Struct():
                return [leaf for child in node.children for leaf in self.evaluate(child, scope)]
            case nodes.Call():
                [function] = self.evaluate(node.function, scope)
                return function([] if node.argument is None else self.evaluate(node.argument, scope))
            case nodes.Lambda():
                return [functools.partial(self._enter, node, _visible(node, scope))]
            case nodes.Block():
                inner = _visible(node, scope)
                for name, value in node.locals:
                    inner[name] = self.evaluate(value, inner)
                return self.evaluate(node.result, inner)
            case nodes.Literal():
                return [self.constant(node)]
            case nodes.Data():
                raise ValueError(f"The data {node.uri!r} is only a placeholder. Replace it with a value.")
        return [functools.partial(self.call, node)]

    def _enter(self, function: nodes.Lambda, captured: dict[str, Leaves], argument: Leaves) -> Leaves:
        return self.evaluate(function.result, {**captured, function.parameter_name or "": argument})


def _visible(node: Node, scope: dict[str, Leaves]) -> dict[str, Leaves]:
    """Copying only what is used keeps a long program's cost linear."""
    return {name: scope[name] for name in node.free if name in scope}
