"""A sequence as a graph sees it: slices of arrays, or a dataset to iterate.

Across a function's boundary or round a loop, a sequence travels as the variant tensor of a dataset
whose elements are flat tuples in the order of the element type's leaves.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import tensorflow as tf

from tff_lite import types
from tff_lite.types import SequenceType, Type
from tff_lite.types.values import with_containers

Tensors = list[Any]


def leaf_spec(leaf: Type) -> tf.TensorSpec:
    if isinstance(leaf, types.TensorType):
        return leaf.spec
    if isinstance(leaf, SequenceType):
        return tf.TensorSpec([], tf.variant)
    raise TypeError(
        f"TensorFlow code takes and returns tensors, sequences and structs of those, but not {leaf}."
    )


def leaf_specs(found: Type) -> list[tf.TensorSpec]:
    return [leaf_spec(leaf) for leaf in found.leaf_types]


@dataclasses.dataclass(frozen=True)
class GraphSequence:
    """`read` turns each of `items`, a dataset or a (start, stop) of indices, into an element's leaves."""

    items: Any
    read: Callable[[Any], Sequence[Any]] = list

    @classmethod
    def of_dataset(cls, dataset: tf.data.Dataset, element: Type) -> Self:
        spec = dataset.element_spec
        if _lies_flat(spec, element):
            return cls(_relabelled(dataset, tuple(tf.nest.flatten(spec))))
        return cls(dataset, lambda item: types.leaves_of(item, element))

    def map(self, fn: Callable[[Tensors], Tensors]) -> Self:
        return dataclasses.replace(self, read=lambda item: fn(list(self.read(item))))

    def fold(
        self, step: Callable[[Tensors, Tensors], Tensors], start: Tensors, shapes: list[Any], running: Any
    ) -> Tensors:
        """Folds `step(state, element)`, whose state has `shapes`, and stops early once `running` is false."""
        if isinstance(self.items, tuple):
            cursor, stop = self.items
            invariant: Any = tf.TensorShape([])
            has_item, item_at, advance = (
                (lambda index: index < stop),
                (lambda index: index),
                (lambda index: index + 1),
            )
        else:
            iterator = iter(self.items)
            cursor = iterator.get_next_as_optional()
            invariant = tf.type_spec_from_value(cursor)
            has_item, item_at = (lambda item: item.has_value()), (lambda item: item.get_value())
            advance = lambda _: iterator.get_next_as_optional()  # noqa: E731
        _, state = tf.while_loop(
            lambda cursor, _: tf.logical_and(has_item(cursor), running),
            lambda cursor, state: (advance(cursor), step(list(state), list(self.read(item_at(cursor))))),
            (cursor, start),
            shape_invariants=(invariant, shapes),
            parallel_iterations=1,
        )
        return list(state)

    def to_variant(self) -> tf.Tensor:
        dataset = self.items
        if isinstance(dataset, tuple):
            start, stop = (tf.cast(end, tf.int64) for end in dataset)
            dataset = tf.data.Dataset.range(start, stop, output_type=dataset[0].dtype)
        if self.read is not list:
            is_spread = type(dataset.element_spec) is tuple
            dataset = dataset.map(_as_written(lambda *item: tuple(self.read(item if is_spread else item[0]))))
        return tf.data.experimental.to_variant(dataset)


def to_tensor(leaf: Any) -> tf.Tensor:
    return leaf.to_variant() if isinstance(leaf, GraphSequence) else leaf


def from_tensor(tensor: tf.Tensor, leaf: Type) -> Any:
    if not isinstance(leaf, SequenceType):
        return tensor
    return GraphSequence(tf.data.experimental.from_variant(tensor, tuple(leaf_specs(leaf.element))))


def to_user_value(tensors: Sequence[tf.Tensor], found: Type) -> Any:
    """Builds the containers and datasets that a user's TensorFlow code receives."""
    pairs = zip(tensors, found.leaf_types, strict=True)
    leaves = (
        to_user_dataset(tensor, leaf) if isinstance(leaf, SequenceType) else tensor for tensor, leaf in pairs
    )
    return types.unflatten_as(found, leaves)


def to_user_dataset(variant: tf.Tensor, sequence: SequenceType) -> tf.data.Dataset:
    element = with_containers(sequence.element)
    flat = from_tensor(variant, sequence).items
    composite = (tf.SparseTensor, tf.RaggedTensor)
    if not types.contains(element, lambda part: getattr(part, "python_container", None) in composite):
        spec = types.unflatten_as(element, [tf.TensorSpec.from_spec(leaf) for leaf in flat.element_spec])
        if _lies_flat(spec, element):
            return _relabelled(flat, spec)
    return flat.map(_as_written(lambda *leaves: types.unflatten_as(element, leaves)))


def from_user_value(value: Any, found: Type) -> Tensors:
    """Undoes `to_user_value`, converting constants and checking them against `found`."""

    def convert(leaf: Any, expected: Type) -> Tensors:
        if isinstance(expected, SequenceType) and isinstance(leaf, tf.data.Dataset):
            check_element_spec(leaf.element_spec, expected)
            return [GraphSequence.of_dataset(leaf, expected.element).to_variant()]
        if not isinstance(expected, types.TensorType):
            raise types.MismatchError(expected, types.infer_type(leaf))
        if not tf.is_tensor(leaf) and not hasattr(leaf, "__tf_tensor__"):
            return [tf.constant(types.to_array(leaf, expected), expected.spec.dtype)]
        tensor = tf.convert_to_tensor(leaf)
        if not expected.spec.is_compatible_with(tensor):
            raise types.MismatchError(expected, types.infer_type(tensor))
        return [
            tensor
            if expected.is_assignable_from(types.infer_type(tensor))
            else tf.ensure_shape(tensor, expected.shape)
        ]

    return types.flatten_as(value, found, convert)


def check_element_spec(spec: Any, expected: SequenceType) -> list[int]:
    """Returns where each leaf of the expected element lies among those of `spec`."""

    def check(found: Type, wanted: Type) -> list[Type]:
        if not wanted.is_assignable_from(found):
            raise types.MismatchError(wanted, found)
        return [found]

    element = types.to_type(spec)
    positions = {id(leaf): position for position, leaf in enumerate(element.leaf_types)}
    return [positions[id(leaf)] for leaf in types.flatten_as(element, expected.element, check)]


def _lies_flat(spec: Any, element: Type) -> bool:
    """Whether tf.data, which sorts dictionary keys, holds an element's tensors in the type's order."""
    flat = tf.nest.flatten(spec)
    is_dense = all(isinstance(leaf, tf.TensorSpec) for leaf in flat)
    return is_dense and list(map(id, flat)) == list(map(id, types.leaves_of(spec, element)))


def _relabelled(dataset: tf.data.Dataset, spec: Any) -> tf.data.Dataset:
    return tf.data.experimental.from_variant(tf.data.experimental.to_variant(dataset), spec)


_as_written = tf.autograph.experimental.do_not_convert
