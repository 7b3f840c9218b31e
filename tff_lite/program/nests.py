"""The leaves of nested containers, by path."""

from collections.abc import Iterator
from typing import Any

from tff_lite.types.containers import build_container, container_of, fields_of

Path = tuple[Any, ...]


def leaves_by_path(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A path holds the names, or else the positions, that lead to a leaf."""
    if (fields := fields_of(value)) is None:
        yield path, value
    for position, (name, item) in enumerate(fields or ()):
        yield from leaves_by_path(item, (*path, position if name is None else name))


def leaves_by_name(value: Any) -> dict[str, Any]:
    """Names read like "client_work/train/loss"."""
    named: dict[str, Any] = {}
    for path, leaf in leaves_by_path(value):
        if (name := "/".join(map(str, path))) in named:
            raise ValueError(f"Two values would both be named {name!r}. Rename one of them.")
        named[name] = leaf
    return named


def with_leaves(structure: Any, leaves: Iterator[Any]) -> Any:
    if (fields := fields_of(structure)) is None:
        return next(leaves)
    return build_container(
        container_of(structure), [(key, with_leaves(item, leaves)) for key, item in fields]
    )
