"""The nodes of a computation. They are immutable, compared by identity, and never ill-typed."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from tff_lite import types
from tff_lite.ir import intrinsics
from tff_lite.types import FunctionType, StructType, Type, structure
from tff_lite.types.alignment import aligned_copy

# Walks over the IR recurse. Chains of operators lie flat in a Block, so only nesting counts.
MAX_DEPTH = 200


class Graph(Protocol):
    """A traced placement-free function."""

    name: str
    type_signature: FunctionType

    @property
    def may_be_random(self) -> bool: ...

    def write(self, proto: Any) -> None: ...


class Node:
    """A typed expression. `free` holds the names that it uses and does not bind."""

    def __init__(self, type_signature: Any, children: Sequence["Node"] = ()) -> None:
        self.type_signature: Type = types.to_type(type_signature)
        self.children = tuple(children)
        self.free: frozenset[str] = frozenset().union(*(child.free for child in children))
        self.depth: int = 1 + max((child.depth for child in children), default=0)
        if self.depth > MAX_DEPTH:
            raise ValueError(f"A computation may nest {MAX_DEPTH} deep at most. Name its steps in a Block.")

    def with_children(self, children: Sequence["Node"]) -> "Node":
        return self

    @property
    def proto(self) -> Any:
        from tff_lite.ir.serialization import write_node

        return write_node(self)

    def compact_representation(self) -> str:
        from tff_lite.ir.printing import render

        return render(self)

    def formatted_representation(self) -> str:
        from tff_lite.ir.printing import render

        return render(self, indent="")

    def structural_representation(self) -> str:
        from tff_lite.ir.printing import outline

        return "\n".join(outline(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.compact_representation()})"

    def __str__(self) -> str:
        return self.compact_representation()


class Reference(Node):
    """A lambda's parameter or a block's local."""

    def __init__(self, name: str, type_signature: Any) -> None:
        super().__init__(type_signature)
        self.name = name
        self.free = frozenset([name])


class Selection(Node):
    """One field of a struct, by name or by index."""

    def __init__(self, source: Node, name: str | None = None, index: int | None = None) -> None:
        struct = source.type_signature
        if not isinstance(struct, StructType):
            raise TypeError(f"Only a struct has fields, but this is {struct}.")
        if (name is None) == (index is None):
            raise ValueError("Give one of `name` and `index`.")
        if index is None:
            index = structure.name_to_index_map(struct).get(str(name), -1)
        if not 0 <= index < len(struct):
            raise ValueError(f"There is no field {name or index!r} in {struct}.")
        super().__init__(struct[index], [source])
        self.source, self.name, self.index = source, name, index

    def with_children(self, children: Sequence[Node]) -> Node:
        return Selection(children[0], self.name, None if self.name else self.index)


class Struct(Node):
    """A struct of nodes, or of (name, node) pairs."""

    def __init__(
        self, elements: Iterable[Node | tuple[str | None, Node]], container_type: type | None = None
    ) -> None:
        fields = [(None, element) if isinstance(element, Node) else element for element in elements]
        found = types.struct_type(((name, node.type_signature) for name, node in fields), container_type)
        super().__init__(found, [node for _, node in fields])
        self.names, self.container_type = [name for name, _ in fields], container_type

    def with_children(self, children: Sequence[Node]) -> Node:
        return Struct(zip(self.names, children, strict=True), self.container_type)


class Call(Node):
    def __init__(self, function: Node, argument: Node | None = None) -> None:
        signature = function.type_signature
        if not isinstance(signature, FunctionType):
            raise TypeError(f"Only a function can be called, but this is {signature}.")
        given = None if argument is None else argument.type_signature
        if not signature.takes(given):
            raise types.TypeNotAssignableError(
                f"The function takes {signature.parameter}, but it is given {given}."
            )
        super().__init__(signature.result, [function] if argument is None else [function, argument])
        self.function, self.argument = function, argument

    def with_children(self, children: Sequence[Node]) -> Node:
        return Call(*children)


class Lambda(Node):
    """A function. Without a parameter, its name and type are both None."""

    def __init__(self, parameter_name: str | None, parameter_type: Any, result: Node) -> None:
        if (parameter_name is None) != (parameter_type is None):
            raise TypeError("A lambda's parameter needs both a name and a type, or neither.")
        signature = FunctionType(parameter_type, result.type_signature)
        super().__init__(signature, [result])
        self.parameter_name, self.parameter_type, self.result = parameter_name, signature.parameter, result
        self.free -= {parameter_name}

    def with_children(self, children: Sequence[Node]) -> Node:
        return Lambda(self.parameter_name, self.parameter_type, children[0])


class Block(Node):
    """Named values, each computed once and visible to those after it, and a result."""

    def __init__(self, local_symbols: Iterable[tuple[str, Node]], result: Node) -> None:
        self.locals, self.result = list(local_symbols), result
        super().__init__(result.type_signature, [*(node for _, node in self.locals), result])
        free = set(result.free)
        for name, node in reversed(self.locals):
            free.discard(name)
            free |= node.free
        self.free = frozenset(free)

    def with_children(self, children: Sequence[Node]) -> Node:
        return Block(zip((name for name, _ in self.locals), children[:-1], strict=True), children[-1])


class Intrinsic(Node):
    """A built-in operator at one type. `definition` is None for a URI that is not ours."""

    def __init__(self, uri: str, type_signature: Any) -> None:
        super().__init__(type_signature)
        self.uri, self.definition = uri, intrinsics.BY_URI.get(uri)
        if self.definition is not None:
            found = self.type_signature
            if not isinstance(found, FunctionType) or not found.is_assignable_from(
                self.definition.signature(found.parameter)
            ):
                raise TypeError(f"{found} is not a signature of {uri}.")

    def __repr__(self) -> str:
        return f"Intrinsic({self.uri!r}, {self.type_signature!r})"


class Literal(Node):
    """A constant tensor, or an empty table of client states."""

    def __init__(self, value: Any, type_signature: Any) -> None:
        super().__init__(type_signature)
        if isinstance(self.type_signature, types.TensorType):
            self.value: Any = aligned_copy(types.to_array(value, self.type_signature))
            self.value.flags.writeable = False
        elif isinstance(value, types.ClientStates) and not value:
            self.value = value
        else:
            raise TypeError(f"A literal is a tensor, but this is {self.type_signature}.")


class Data(Node):
    """A placeholder for data that lives elsewhere. Replace it before running the computation."""

    def __init__(self, uri: str, type_signature: Any) -> None:
        super().__init__(type_signature)
        self.uri = uri


class CompiledComputation(Node):
    """A function whose body is a TensorFlow graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.type_signature)
        self.graph = graph


def call_intrinsic(definition: intrinsics.IntrinsicDef, *arguments: Node) -> Call:
    argument = Struct(arguments) if len(arguments) > 1 else next(iter(arguments), None)
    signature = definition.signature(None if argument is None else argument.type_signature)
    return Call(Intrinsic(definition.uri, signature), argument)
