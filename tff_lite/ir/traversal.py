"""Walking, rewriting and questioning trees of nodes."""

from collections.abc import Callable, Iterable, Iterator

from tff_lite.ir.nodes import Block, Call, CompiledComputation, Intrinsic, Lambda, Node, Reference

Transform = Callable[[Node], tuple[Node, bool]]


def walk(tree: Node) -> Iterator[Node]:
    """Yields each distinct node once."""
    seen, pending = {tree}, [tree]
    while pending:
        node = pending.pop()
        yield node
        unseen = [child for child in dict.fromkeys(node.children) if child not in seen]
        seen.update(unseen)
        pending += unseen


def rewrite(tree: Node, rule: Callable[[Node], Node | None]) -> Node:
    """Applies `rule` from the leaves up; it returns a replacement, or None to keep the node."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in done:
            rebuilt = _rebuilt(node, list(map(visit, node.children)))
            done[node] = rule(rebuilt) or rebuilt
        return done[node]

    return visit(tree)


def transform_postorder(tree: Node, transform: Transform) -> tuple[Node, bool]:
    """`transform` returns a node and whether it changed anything; so does this."""
    result = rewrite(tree, lambda node: transform(node)[0])
    return result, result is not tree


def transform_preorder(tree: Node, transform: Transform) -> tuple[Node, bool]:
    """Like `transform_postorder`, from the root down. A changed node's children are not visited."""
    result, changed = transform(tree)
    if not changed:
        result = _rebuilt(tree, [transform_preorder(child, transform)[0] for child in tree.children])
    return result, result is not tree


def _rebuilt(node: Node, children: list[Node]) -> Node:
    return node if tuple(children) == node.children else node.with_children(children)


def extract_nodes_consuming(tree: Node, predicate: Callable[[Node], bool]) -> set[Node]:
    """Returns the nodes that pass `predicate`, and all whose value depends on one that does."""
    found: set[Node] = set()

    def visit(node: Node, tainted: set[str]) -> bool:
        match node:
            case Reference():
                depends = [node.name in tainted]
            case Lambda():
                depends = [visit(node.result, tainted & node.free)]
            case Block():
                scope, depends = tainted & node.free, []
                for name, value in node.locals:
                    depends.append(visit(value, scope))
                    (scope.add if depends[-1] else scope.discard)(name)
                depends.append(visit(node.result, scope))
            case _:
                depends = [visit(child, tainted) for child in node.children]
        if predicate(node) or any(depends):
            found.add(node)
            return True
        return False

    visit(tree, set())
    return found


def called_intrinsics(tree: Node) -> list[Intrinsic]:
    return [
        node.function
        for node in walk(tree)
        if isinstance(node, Call) and isinstance(node.function, Intrinsic)
    ]


def contains_called_intrinsic(tree: Node, uris: str | Iterable[str] | None = None) -> bool:
    """Whether `tree` calls one of `uris`, or any intrinsic if that is None."""
    called = {intrinsic.uri for intrinsic in called_intrinsics(tree)}
    return bool(called if uris is None else called & ({uris} if isinstance(uris, str) else set(uris)))


def may_be_random(tree: Node) -> bool:
    return any(isinstance(node, CompiledComputation) and node.graph.may_be_random for node in walk(tree))
