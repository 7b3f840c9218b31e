"""`Struct`, an immutable tuple whose elements may have names, and helpers for nests of them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tree

Field = tuple[str | None, Any]


class Struct:
    """Elements reached by position, and by key or attribute where they have a name."""

    def __init__(self, elements: Iterable[Field]) -> None:
        self._fields = tuple((name, value) for name, value in elements)
        self._indices: dict[str, int] = {}
        for index, (name, _) in enumerate(self._fields):
            if name is None:
                continue
            if not isinstance(name, str):
                raise TypeError(f"Field names must be strings or None, but got {name!r}.")
            if self._indices.setdefault(name, index) != index:
                raise ValueError(f"The field name {name!r} appears twice.")

    @staticmethod
    def named(**elements: Any) -> "Struct":
        return Struct(elements.items())

    @staticmethod
    def unnamed(*elements: Any) -> "Struct":
        return Struct((None, element) for element in elements)

    def __len__(self) -> int:
        return len(self._fields)

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._fields)

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return Struct(self._fields[key])
        return self._fields[self._indices[key] if isinstance(key, str) else key][1]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_indices", ()):
            raise AttributeError(
                f"There is no field {name!r}; there are {list(vars(self).get('_indices', ()))}."
            )
        return self[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Struct) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(self._fields)

    def __str__(self) -> str:
        return (
            f"<{','.join(str(value) if name is None else f'{name}={value}' for name, value in self._fields)}>"
        )

    def __repr__(self) -> str:
        return f"Struct({list(self._fields)!r})"

    # These two make a Struct a nest for tf.nest, tf.function and TensorFlow's control flow.
    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        return tuple(name_list_with_nones(self)), tuple(self)

    @classmethod
    def __tf_unflatten__(cls, names: Iterable[str | None], values: Iterable[Any]) -> "Struct":
        return Struct(zip(names, values, strict=True))


def iter_elements(struct: Struct) -> Iterator[Field]:
    return iter(struct._fields)


def to_elements(struct: Struct) -> list[Field]:
    return list(struct._fields)


def name_list(struct: Struct) -> list[str]:
    return list(struct._indices)


def name_list_with_nones(struct: Struct) -> list[str | None]:
    return [name for name, _ in struct._fields]


def name_to_index_map(struct: Struct) -> dict[str, int]:
    return dict(struct._indices)


def has_field(struct: Struct, field: str) -> bool:
    return field in struct._indices


def to_odict(struct: Struct, recursive: bool = False) -> OrderedDict[str, Any]:
    """Converts a struct whose fields all have names."""
    if len(name_list(struct)) != len(struct):
        raise ValueError(f"Every field needs a name to become a dictionary, but got {struct}.")
    return OrderedDict(
        (name, to_odict(value, True) if recursive and isinstance(value, Struct) else value)
        for name, value in zip(name_list(struct), struct, strict=True)
    )


def to_odict_or_tuple(struct: Struct, recursive: bool = True) -> OrderedDict[str, Any] | tuple[Any, ...]:
    """Converts a struct whose fields are all named, or all unnamed."""
    values = [to_odict_or_tuple(item) if recursive and isinstance(item, Struct) else item for item in struct]
    return (
        to_odict(Struct(zip(name_list_with_nones(struct), values, strict=True)))
        if name_list(struct)
        else tuple(values)
    )


def flatten(struct: Any) -> list[Any]:
    """Returns the leaves of nested structs and containers, depth first."""
    if not isinstance(struct, Struct):
        return tree.flatten(struct)
    return [leaf for value in struct for leaf in flatten(value)]


def pack_sequence_as(structure: Any, flat_sequence: Iterable[Any]) -> Any:
    """Undoes `flatten`, giving the leaves the shape of `structure`."""
    leaves = list(flat_sequence)
    if len(leaves) != len(flatten(structure)):
        raise ValueError(f"{structure} has {len(flatten(structure))} leaves, but got {len(leaves)}.")
    remaining = iter(leaves)
    return map_structure(lambda _: next(remaining), structure)


def is_same_structure(a: Any, b: Any) -> bool:
    try:
        map_structure(lambda *_: None, a, b)
    except (TypeError, ValueError):
        return False
    return True


def map_structure(fn: Callable[..., Any], *structures: Any) -> Any:
    """Applies `fn` to the corresponding leaves of structures that have the same fields."""
    first = structures[0]
    if not any(isinstance(structure, Struct) for structure in structures):
        return tree.map_structure(fn, *structures)
    for other in structures:
        if not isinstance(other, Struct) or name_list_with_nones(other) != name_list_with_nones(first):
            raise TypeError(f"The structures differ: {' and '.join(map(str, structures))}.")
    mapped = (map_structure(fn, *values) for values in zip(*structures, strict=True))
    return Struct(zip(name_list_with_nones(first), mapped, strict=True))
