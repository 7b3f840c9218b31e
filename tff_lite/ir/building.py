"""Shorthands for writing IR by hand."""

import itertools
from collections.abc import Callable, Iterable

from tff_lite.ir.nodes import Block, Lambda, Node, Reference, Selection, Struct
from tff_lite.types import StructType, Type, structure

_numbers = itertools.count()


def fresh_name(stem: str) -> str:
    """A name that no other binding of this process has, so a captured one is never shadowed."""
    return f"{stem}{next(_numbers)}"


class Bindings:
    """The locals of a block that is being written."""

    def __init__(self) -> None:
        self._locals: list[tuple[str, Node]] = []

    def bind(self, node: Node) -> Reference:
        """Names `node`, so that it is computed once however often it is used."""
        self._locals.append((fresh_name("v"), node))
        return Reference(self._locals[-1][0], node.type_signature)

    def around(self, result: Node) -> Node:
        return Block(self._locals, result) if self._locals else result


def make_lambda(parameter: Type | None, body: Callable[..., Node]) -> Lambda:
    """A lambda whose result is `body(reference to its parameter)`."""
    if parameter is None:
        return Lambda(None, None, body())
    name = fresh_name("arg")
    return Lambda(name, parameter, body(Reference(name, parameter)))


def select_all(node: Node) -> list[Node]:
    assert isinstance(node.type_signature, StructType)
    return [Selection(node, index=index) for index in range(len(node.type_signature))]


def select_parts(node: Node) -> list[Node]:
    """Selects everything in a nest of structs that is not itself a struct."""
    if not isinstance(node.type_signature, StructType):
        return [node]
    return [part for field in select_all(node) for part in select_parts(field)]


def pack_parts(found: Type, parts: Iterable[Node]) -> Node:
    """Undoes `select_parts`."""
    remaining = iter(parts)
    if not isinstance(found, StructType):
        return next(remaining)
    fields = [(name, pack_parts(field, remaining)) for name, field in structure.iter_elements(found)]
    return Struct(fields, found.python_container)
