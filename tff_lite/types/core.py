"""The types of values and computations."""

import enum
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tff_lite.missing_names import advising
from tff_lite.types import structure
from tff_lite.types.containers import container_of, fields_of
from tff_lite.types.errors import TypeNotAssignableError, TypesNotEquivalentError, TypesNotIdenticalError

Shape = tuple[int | None, ...] | None


class Placement(enum.Enum):
    CLIENTS = "clients"
    SERVER = "server"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


CLIENTS, SERVER = Placement.CLIENTS, Placement.SERVER


@advising
class Type:
    """An immutable type. `==` means identical: Python containers count."""

    _arguments: tuple[Any, ...]  # What the constructor was given, normalised.

    def children(self) -> tuple["Type", ...]:
        return tuple(argument for argument in self._arguments if isinstance(argument, Type))

    @cached_property
    def leaf_types(self) -> tuple["Type", ...]:
        """The types of the flat list that holds a value: structs and placements dissolve."""
        if isinstance(self, StructType | FederatedType):
            return tuple(leaf for child in self.children() for leaf in child.leaf_types)
        return (self,)

    def is_assignable_from(self, source: "Type") -> bool:
        """Whether a value of type `source` may stand where this type is needed."""
        return self is source or (isinstance(source, self._kind()) and self._accepts(source))

    def is_equivalent_to(self, other: "Type") -> bool:
        return self.is_assignable_from(other) and other.is_assignable_from(self)

    def is_identical_to(self, other: "Type") -> bool:
        return self == other

    def check_assignable_from(self, source: "Type") -> None:
        if not self.is_assignable_from(source):
            raise TypeNotAssignableError(f"Expected {self}, but got {source}.")

    def check_equivalent_to(self, other: "Type") -> None:
        if not self.is_equivalent_to(other):
            raise TypesNotEquivalentError(f"The types {self} and {other} are not equivalent.")

    def check_identical_to(self, other: "Type") -> None:
        if self != other:
            raise TypesNotIdenticalError(f"The types {self!r} and {other!r} are not identical.")

    def compact_representation(self) -> str:
        return str(self)

    def formatted_representation(self) -> str:
        """The type's string with one struct field on each line."""
        text, depth = str(self), 0
        pieces = []
        brackets = 0
        for before, character, after in zip(" " + text, text, text[1:] + " ", strict=False):
            brackets += (character == "[") - (character == "]")
            if character == ">" and before not in "<-":
                depth -= 1
                pieces.append("\n" + "  " * depth)
            pieces.append(character)
            depth += character == "<" and after != ">"
            if (character == "<" and after != ">") or (character == "," and not brackets):
                pieces.append("\n" + "  " * depth)
        return "".join(pieces)

    def _kind(self) -> type:
        return type(self)

    def _accepts(self, source: Any) -> bool:
        return self == source

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and self._arguments == other._arguments)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((type(self), self._arguments))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._arguments))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


class TensorType(Type):
    """A dtype and a shape, in which None is an unknown size; a shape of None is an unknown rank."""

    def __init__(self, dtype: Any, shape: Iterable[int | None] | None = ()) -> None:
        dtype = np.dtype(dtype.as_numpy_dtype if isinstance(dtype, tf.DType) else dtype)
        self.dtype = np.dtype(np.str_) if dtype.kind in "OSUT" else dtype
        sizes = tf.TensorShape(shape)
        self.shape: Shape = None if sizes.rank is None else tuple(sizes.as_list())
        self._arguments = (self.dtype, self.shape)

    @cached_property
    def spec(self) -> tf.TensorSpec:
        return tf.TensorSpec(self.shape, tf.string if self.dtype.kind == "U" else tf.as_dtype(self.dtype))

    def fits_shape(self, shape: Shape) -> bool:
        if self.shape is None or self.shape == shape:
            return True
        return (
            shape is not None
            and len(shape) == len(self.shape)
            and all(wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True))
        )

    def _accepts(self, source: "TensorType") -> bool:
        return self.dtype == source.dtype and self.fits_shape(source.shape)

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype.name}(shape=None)"
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype.name}[{sizes}]" if sizes else self.dtype.name

    def __repr__(self) -> str:
        name = self.dtype.type.__name__
        return f"TensorType(np.{name})" if self.shape == () else f"TensorType(np.{name}, {self.shape})"


class StructType(Type, structure.Struct):
    """Fields that may have names. Takes types, (name, type) pairs, or a container of types."""

    python_container: type | None = None

    def __init__(self, elements: Any) -> None:
        fields = fields_of(elements)
        if fields is None:
            fields = [(None, element) for element in elements]
        pairs = (item if name is None and _is_named(item) else (name, item) for name, item in fields)
        structure.Struct.__init__(self, ((name, to_type(spec)) for name, spec in pairs))
        self._arguments = (self._fields,)

    def children(self) -> tuple[Type, ...]:
        return tuple(self)

    def _kind(self) -> type:
        return StructType

    def _accepts(self, source: "StructType") -> bool:
        return len(self) == len(source) and all(
            source_name in (None, name) and field.is_assignable_from(source_field)
            for (name, field), (source_name, source_field) in zip(self._fields, source._fields, strict=True)
        )

    __str__ = structure.Struct.__str__


class StructWithPythonType(StructType):
    """A struct whose values come back in the Python container that they were given in."""

    def __init__(self, elements: Any, container_type: type) -> None:
        super().__init__(elements)
        self.python_container = container_type
        self._arguments = (self._fields, container_type)


class SequenceType(Type):
    """Any number of elements of one type, such as a client's batches."""

    def __init__(self, element: Any) -> None:
        self.element = _tensors_only(element, "The elements of a sequence")
        self._arguments = (self.element,)

    def _accepts(self, source: "SequenceType") -> bool:
        return self.element.is_assignable_from(source.element)

    def __str__(self) -> str:
        return f"{self.element}*"


class ClientStatesType(Type):
    """A table that holds one `member` for each client id that has been seen."""

    def __init__(self, member: Any) -> None:
        self.member = _tensors_only(member, "A client's state")
        self._arguments = (self.member,)

    def _accepts(self, source: "ClientStatesType") -> bool:
        return self.member.is_equivalent_to(source.member)

    def __str__(self) -> str:
        return f"{{id:{self.member}}}"


class FunctionType(Type):
    """A computation's signature; `parameter` is None if it takes nothing."""

    def __init__(self, parameter: Any, result: Any) -> None:
        self.parameter = None if parameter is None else to_type(parameter)
        self.result = to_type(result)
        self._arguments = (self.parameter, self.result)

    def takes(self, argument: Type | None) -> bool:
        if self.parameter is None or argument is None:
            return self.parameter is argument
        return self.parameter.is_assignable_from(argument)

    def _accepts(self, source: "FunctionType") -> bool:
        return source.takes(self.parameter) and self.result.is_assignable_from(source.result)

    def __str__(self) -> str:
        return f"({'' if self.parameter is None else self.parameter} -> {self.result})"


class FederatedType(Type):
    """A `member` at the server, or one at each client: the same one if `all_equal`."""

    def __init__(self, member: Any, placement: Placement, all_equal: bool | None = None) -> None:
        self.member, self.placement = to_type(member), placement
        if not isinstance(placement, Placement):
            raise TypeError(f"`placement` must be tff.CLIENTS or tff.SERVER, but got {placement!r}.")
        if not _is_data(self.member):
            raise TypeError(f"Only data with no placement of its own can be placed, but got {self.member}.")
        self.all_equal = placement is SERVER or bool(all_equal)
        self._arguments = (self.member, placement, self.all_equal)

    def _accepts(self, source: "FederatedType") -> bool:
        return (
            self.placement is source.placement
            and self.all_equal <= source.all_equal
            and self.member.is_assignable_from(source.member)
        )

    def __str__(self) -> str:
        return f"{self.member}@{self.placement}" if self.all_equal else f"{{{self.member}}}@{self.placement}"


class AbstractType(Type):
    """A type variable in a generic signature."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._arguments = (label,)

    def __str__(self) -> str:
        return self.label


def struct_type(fields: Iterable[structure.Field], container: type | None = None) -> StructType:
    struct = structure.Struct(fields)
    return StructType(struct) if container is None else StructWithPythonType(struct, container)


def to_type(spec: Any) -> Type:
    """Makes a type of a dtype, a (dtype, shape) pair, a TensorFlow spec or a container of those."""
    match spec:
        case Type():
            return spec
        case tf.TensorSpec():
            return TensorType(spec.dtype, spec.shape)
        case tf.data.DatasetSpec():
            return SequenceType(spec.element_spec)
        case tf.SparseTensorSpec():
            rank = spec.shape.rank
            parts = {"indices": (np.int64, [None, rank]), "values": (spec.dtype, [None])}
            return StructWithPythonType({**parts, "dense_shape": (np.int64, [rank])}, tf.SparseTensor)
        case tf.RaggedTensorSpec():
            values = TensorType(spec.dtype, [None, *spec.shape[spec.ragged_rank + 1 :]])
            splits = (TensorType(spec.row_splits_dtype, [None]),) * spec.ragged_rank
            return StructWithPythonType({"flat_values": values, "nested_row_splits": splits}, tf.RaggedTensor)
        case (dtype, shape) if _is_dtype(dtype) and _is_shape(shape):
            return TensorType(dtype, shape)
    if _is_dtype(spec):
        return TensorType(spec)
    fields = fields_of(spec)
    if fields is None:
        raise TypeError(
            f"Expected a type, such as np.float32, a tf.TensorSpec or a container of those, but got {spec!r}."
        )
    named_pairs = not isinstance(spec, Mapping) and any(
        name is None and _is_named(item) for name, item in fields
    )
    return StructType(spec) if named_pairs else struct_type(fields, container_of(spec))


def _is_dtype(spec: Any) -> bool:
    return isinstance(spec, np.dtype | tf.DType) or (isinstance(spec, type) and issubclass(spec, np.generic))


def _is_shape(spec: Any) -> bool:
    if isinstance(spec, tuple | list):
        return all(size is None or isinstance(size, int | np.integer) for size in spec)
    return spec is None or isinstance(spec, tf.TensorShape)


def _is_named(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and (item[0] is None or isinstance(item[0], str))


def _is_data(found: Type) -> bool:
    if isinstance(found, StructType):
        return all(map(_is_data, found))
    return not isinstance(found, FederatedType | FunctionType)


def _tensors_only(spec: Any, subject: str) -> Type:
    found = to_type(spec)
    if not _is_data(found) or not all(
        isinstance(leaf, TensorType | AbstractType) for leaf in found.leaf_types
    ):
        raise TypeError(f"{subject} must be tensors or structures of tensors, but got {found}.")
    return found
