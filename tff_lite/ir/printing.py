"""The text forms of a computation."""

from collections.abc import Iterator

import numpy as np

from tff_lite.ir import nodes
from tff_lite.ir.nodes import Node


def render(node: Node, indent: str | None = None) -> str:
    """One line if `indent` is None; otherwise each local and struct field has its own."""
    deeper = None if indent is None else indent + "  "

    def listed(items: list[str], padding: str = "") -> str:
        if deeper is None or not items:
            return padding + ",".join(items) + padding
        return ",".join(f"\n{deeper}{item}" for item in items) + f"\n{indent}"

    match node:
        case nodes.Selection():
            return render(node.source, indent) + (f".{node.name}" if node.name else f"[{node.index}]")
        case nodes.Struct():
            fields = zip(node.names, node.children, strict=True)
            return (
                f"<{listed([(f'{name}=' if name else '') + render(item, deeper) for name, item in fields])}>"
            )
        case nodes.Call():
            return (
                f"{render(node.function, indent)}({render(node.argument, indent) if node.argument else ''})"
            )
        case nodes.Lambda():
            return f"({node.parameter_name or ''} -> {render(node.result, indent)})"
        case nodes.Block():
            bindings = listed([f"{name}={render(value, deeper)}" for name, value in node.locals], " ")
            return f"(let{bindings}in {render(node.result, indent)})"
    return _label(node)


def outline(node: Node) -> Iterator[str]:
    """The lines of a drawing of the tree."""
    yield _label(node)
    for child in node.children[:-1]:
        for number, line in enumerate(outline(child)):
            yield ("|  " if number else "+- ") + line
    for child in node.children[-1:]:
        for number, line in enumerate(outline(child)):
            yield ("   " if number else "`- ") + line


def _label(node: Node) -> str:
    match node:
        case nodes.Reference():
            return node.name
        case nodes.Intrinsic() | nodes.Data():
            return node.uri
        case nodes.CompiledComputation():
            return f"comp#{node.graph.name}"
        case nodes.Literal():
            is_scalar = isinstance(node.value, np.ndarray) and not node.value.shape
            return str(node.value) if is_scalar else f"literal#{node.type_signature}"
        case nodes.Selection():
            return f"Selection({node.name or node.index})"
        case nodes.Lambda():
            return f"Lambda({node.parameter_name or ''})"
        case nodes.Block():
            return f"Block({','.join(name for name, _ in node.locals)})"
    return type(node).__name__
