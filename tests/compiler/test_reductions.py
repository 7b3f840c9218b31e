import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite import framework as ir
from tff_lite.backends.mapreduce import federated_secure_modular_sum
from tff_lite.local import operators
from tff_lite.types import FunctionType, SequenceType, TensorType, at_clients, at_server, infer_type

FLOAT = TensorType(np.float32)


def uris(tree):
    return {node.uri for node in ir.walk(tree) if isinstance(node, ir.Intrinsic)}


@pytest.mark.parametrize("uri", ["generic_plus", "generic_divide"])
def test_generic_operators_disappear(uri):
    operator = ir.Intrinsic(uri, FunctionType([FLOAT, FLOAT], FLOAT))
    reduced, modified = ir.replace_intrinsics_with_bodies(operator)
    assert modified and not uris(reduced) and reduced.type_signature == operator.type_signature
    assert ir.ConcreteComputation(reduced)(6, 3) == {"generic_plus": 9, "generic_divide": 2}[uri]


def test_generic_zero():
    assert ir.ConcreteComputation(
        ir.Lambda(None, None, ir.Intrinsic("generic_zero", (np.int32, [2])))
    )().tolist() == [0, 0]


def test_plus_is_bound_to_a_fresh_reference():
    block = tff.federated_computation(lambda x: x + 1, FLOAT).node.result
    [(name, call)] = block.locals
    assert (call.function.uri, block.result.name) == ("generic_plus", name)


def test_a_mean_reduces_to_aggregates():
    mean = tff.federated_computation(lambda x: tff.federated_mean(x, x), at_clients(FLOAT)).node
    with pytest.raises(ValueError, match="federated_weighted_mean"):
        ir.check_contains_only_reducible_intrinsics(mean)
    reduced, modified = ir.replace_intrinsics_with_bodies(mean)
    ir.check_contains_only_reducible_intrinsics(reduced)
    assert modified and {"federated_aggregate", "federated_map"} <= uris(reduced)


def test_secure_sums_are_replaced_only_on_request():
    modular = tff.federated_computation(lambda x: federated_secure_modular_sum(x, 5), at_clients(np.int32))
    assert ir.replace_intrinsics_with_bodies(modular.node) == (modular.node, False)
    reduced, modified = ir.replace_secure_intrinsics_with_insecure_bodies(modular.node)
    assert (
        modified
        and "federated_sum" in uris(reduced)
        and reduced.type_signature.is_equivalent_to(modular.type_signature)
    )
    insecure = ir.ConcreteComputation(reduced)
    for holds, fails in [
        (tff.test.assert_contains_secure_aggregation, tff.test.assert_not_contains_secure_aggregation),
        (tff.test.assert_not_contains_unsecure_aggregation, tff.test.assert_contains_unsecure_aggregation),
    ]:
        holds(modular)
        fails(insecure)
        for assertion, computation in (holds, insecure), (fails, modular):
            with pytest.raises(AssertionError):
                assertion(computation)


@pytest.mark.parametrize(
    ("op", "value", "expected"),
    [
        (tf.abs, -1, [1]),
        (tf.abs, -1.0, [1.0]),
        (tf.abs, (np.int32([-1, -2]), np.float32([-3, -4])), [[1, 2], [3, 4]]),
        (tf.abs, {"a": np.int32([-1, -2]), "b": np.float32([-3, -4])}, [[1, 2], [3, 4]]),
        (tf.reduce_sum, np.int32([2, 2]), [4]),
        (tf.reduce_sum, np.float32([2, 2.5]), [4.5]),
        (tf.math.log, 0.0, [-np.inf]),
        (tf.identity, "text", [b"text"]),
    ],
)
def test_leafwise_operators(op, value, expected):
    operator = ir.leafwise(op, infer_type(value))
    assert operator.type_signature.parameter == infer_type(value)
    assert [
        np.asarray(leaf).tolist() for leaf in tf.nest.flatten(ir.ConcreteComputation(operator)(value))
    ] == expected


def test_one_number_scales_a_whole_structure():
    scale = ir.leafwise(operators.multiply, infer_type((1.0, np.float64(1))), TensorType(np.int32))
    assert ir.ConcreteComputation(scale)((1.5, 2.0), 2) == (3, 4)


@pytest.mark.parametrize(
    ("op", "operand"), [(1, FLOAT), (tf.abs, None), (tf.abs, at_server(FLOAT)), (tf.abs, SequenceType(FLOAT))]
)
def test_leafwise_takes_a_function_and_tensors(op, operand):
    with pytest.raises(TypeError):
        ir.leafwise(op, operand)
