"""The sum of a batch's per-example gradients, each clipped, mostly without ever forming them.

The model is traced on a batch of one, so whatever its layers and loss do, no example can affect
another's gradient. That graph is then vectorized. Where it ends in a product `inputs^T @ upstream`, as for
every dense kernel, we keep the two factors: they give the norms (Goodfellow 2015; Li et al. 2022), and one
matrix product gives the clipped sum.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_lite.aggregators.tensors import widened
from tff_lite.learning.metrics.keras_state import descendants
from tff_lite.learning.templates.local_training import Tensors
from tff_lite.local.graph_defs import all_nodes

_NOT_VECTORIZED = {"While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase", "VarHandleOp"}


class _Whole(NamedTuple):
    """Each example's gradient, as it is."""

    values: tf.Tensor

    def squared_norms(self) -> tf.Tensor:
        return _sum_by_example(tf.square(widened(self.values)))

    def total(self, factors: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        return tf.reduce_sum(_weighted(self.values, factors), 0)


class _Product(NamedTuple):
    """Each example's gradient is `inputs^T @ upstream`, over its positions."""

    inputs: tf.Tensor
    upstream: tf.Tensor

    def squared_norms(self) -> tf.Tensor:
        if self.inputs.shape[1] == 1:
            return _Whole(self.inputs).squared_norms() * _Whole(self.upstream).squared_norms()
        return _sum_by_example(_gram(self.inputs) * _gram(self.upstream))

    def total(self, factors: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        inputs, upstream = _weighted(self.inputs, tf.sign(factors)), _weighted(self.upstream, factors)
        rows = tf.reshape(inputs, [-1, inputs.shape[2]]), tf.reshape(upstream, [-1, upstream.shape[2]])
        return tf.reshape(tf.matmul(*rows, transpose_a=True), shape)


class _Rows(NamedTuple):
    """Each example's gradient touches a few rows of an embedding, perhaps more than once."""

    indices: tf.Tensor
    values: tf.Tensor

    def squared_norms(self) -> tf.Tensor:
        gram = _gram(self.values)
        is_same_row = tf.equal(tf.expand_dims(self.indices, 1), tf.expand_dims(self.indices, 2))
        return _sum_by_example(gram * tf.cast(is_same_row, gram.dtype))

    def total(self, factors: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(_weighted(self.values, factors), self.indices, shape[0])


def clipped_sum(
    gradients_of: Callable[[Tensors, Any, tf.Tensor], Tensors],
    weights: Sequence[tf.Tensor],
    batch: Any,
    seeds: tf.Tensor,
    shares: tf.Tensor,
    clip: float,
) -> tuple[Tensors, Tensors]:
    """Adds up each example's gradient, cut to an L2 norm of `clip` and then multiplied by its share.

    `gradients_of(weights, batch of one, seed)` gives a gradient or None for each weight. An example
    whose gradient is not finite adds nothing.

    Returns:
        For each weight the sum, and the part of its gradient that depends on no data, such as a
        regulariser's, which is neither clipped nor in the sum. Either may be None.
    """
    examples = tf.nest.map_structure(lambda column: tf.expand_dims(column, 1), batch), seeds
    specs = tf.nest.map_structure(lambda column: tf.TensorSpec(column.shape[1:], column.dtype), examples)

    def traced(part: Callable[[list[Any], list[Any]], Any]) -> Any:
        def of_one(weights: Tensors, example: Any) -> list[Any]:
            gradients = gradients_of(weights, *example)
            ops = tf.compat.v1.get_default_graph().get_operations()
            hidden = [output for op in ops if op.op_def.is_stateful for output in op.outputs]
            seen = descendants([*tf.nest.flatten(example), *hidden])  # Data could pass through a variable.
            return [part(*_split_terms(gradient, seen)) for gradient in gradients]

        return tf.function(of_one, autograph=False).get_concrete_function(tuple(weights), specs)

    has_fixed_terms = []

    def factored(of_data: list[Any], fixed: list[Any]) -> Any:
        has_fixed_terms.extend(fixed)
        return _factored(of_data)

    of_example = traced(factored)
    parts = _for_each(functools.partial(of_example, tuple(weights)), examples, of_example)
    norms = [tf.cast(part.squared_norms(), tf.float32) for part in parts if part]
    squares = tf.add_n(norms or [tf.zeros_like(shares)])
    factors = tf.where(
        tf.math.is_finite(squares), shares * clip * tf.math.rsqrt(tf.maximum(squares, clip**2)), 0.0
    )
    sums = tuple(
        part.total(factors, w.shape) if part else None for part, w in zip(parts, weights, strict=True)
    )
    if not has_fixed_terms:
        return sums, (None,) * len(sums)
    first = tf.nest.map_structure(lambda column: column[0], examples)
    return sums, tuple(traced(lambda _, fixed: _dense_sum(fixed) if fixed else None)(tuple(weights), first))


def _for_each(fn: Callable[[Any], Any], examples: Any, traced: Any) -> Any:
    """Vectorizes `fn`, unless it has loops, branches or variables: TensorFlow does not do those reliably."""
    ops = {node.op for node in all_nodes(traced.graph.as_graph_def())}
    if not ops & _NOT_VECTORIZED and not tf.executing_eagerly():
        return tf.vectorized_map(fn, examples, warn=False)
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
    return tf.map_fn(fn, examples, fn_output_signature=specs, parallel_iterations=1)


def _split_terms(gradient: Any, of_data: set[tf.Operation]) -> tuple[list[Any], list[Any]]:
    """The gradient's terms that depend on the example, and those that do not."""

    def terms(value: Any) -> Iterator[Any]:
        if isinstance(value, tf.Tensor) and value.op.type == "AddN":
            for operand in value.op.inputs:
                yield from terms(operand)
        elif value is not None:
            yield value

    groups: tuple[list[Any], list[Any]] = [], []
    for term in terms(gradient):
        groups[isinstance(term, tf.Tensor) and term.op not in of_data].append(term)
    return groups


def _factored(terms: list[Any]) -> Any:
    if not terms:
        return ()
    if len(terms) == 1 and isinstance(terms[0], tf.IndexedSlices) and terms[0].values.shape.rank == 2:
        return _Rows(terms[0].indices, terms[0].values)
    products = [_factors_of(term) for term in terms]
    if all(products) and len({(a.shape[1], b.shape[1]) for a, b in products}) == 1:
        inputs, upstream = (tf.concat(column, 0) for column in zip(*products, strict=True))
        positions = inputs.shape[0]
        if positions is not None and (positions == 1 or positions**2 < inputs.shape[1] * upstream.shape[1]):
            return _Product(inputs, upstream)
    return _Whole(_dense_sum(terms))


def _factors_of(term: Any) -> Any:
    while isinstance(term, tf.Tensor) and term.op.type in ("Identity", "Reshape"):
        term = term.op.inputs[0]
    if isinstance(term, tf.Tensor) and term.op.type == "MatMul" and term.shape.is_fully_defined():
        transposed = term.op.get_attr("transpose_a"), term.op.get_attr("transpose_b")
        return tuple(term.op.inputs) if transposed == (True, False) else None
    return None


def _dense_sum(terms: list[Any]) -> tf.Tensor:
    return tf.add_n([tf.convert_to_tensor(term) for term in terms])


def _weighted(values: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """A factor of 0 gives zeros, even from NaN."""
    column = tf.reshape(tf.cast(factors, values.dtype), [-1] + [1] * (values.shape.rank - 1))
    return tf.math.multiply_no_nan(values, column)


def _gram(rows: tf.Tensor) -> tf.Tensor:
    rows = tf.cast(rows, tf.float64)  # Positions may cancel, and a norm must not come out too small.
    return tf.matmul(rows, rows, transpose_b=True)


def _sum_by_example(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, list(range(1, values.shape.rank)))
