import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite import types
from tff_lite.types import (
    AbstractType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    at_clients,
    at_server,
    to_type,
)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (tf.int32, "int32"),
        ((np.float32, [2, None]), "float32[2,?]"),
        (tf.TensorSpec(None, tf.string), "str(shape=None)"),
        (FunctionType(np.int32, np.int32), "(int32 -> int32)"),
        (FunctionType([np.int32, np.int32], np.int32), "(<int32,int32> -> int32)"),
        (FunctionType(None, at_server(np.str_)), "( -> str@SERVER)"),
        (at_clients(SequenceType({"y": np.int64, "x": np.bool_})), "{<y=int64,x=bool>*}@CLIENTS"),
        (at_clients(np.float32, all_equal=True), "float32@CLIENTS"),
        ([("a", np.int32), np.int32], "<a=int32,int32>"),
        (tf.RaggedTensorSpec([None, None], tf.int32), "<flat_values=int32[?],nested_row_splits=<int64[?]>>"),
        (tf.SparseTensorSpec([3, 4]), "<indices=int64[?,2],values=float32[?],dense_shape=int64[2]>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_type_strings(spec, text):
    assert str(to_type(spec)) == text


def test_the_formatted_form_has_a_field_on_each_line():
    found = FunctionType({"a": (np.int32, [1, 2]), "b": ()}, np.int32)
    assert found.formatted_representation() == "(<\n  a=int32[1,2],\n  b=<>\n> -> int32)"


def test_the_three_relations():
    unnamed, named, ordered = to_type([np.int32]), to_type({"a": np.int32}), to_type(OrderedDict(a=np.int32))
    tff.test.assert_type_assignable_from(named, unnamed)
    tff.test.assert_types_equivalent(named, ordered)
    tff.test.assert_types_identical(named, to_type({"a": tf.int32}))
    for assertion, pair in [
        (tff.test.assert_type_assignable_from, (unnamed, named)),
        (tff.test.assert_types_equivalent, (named, unnamed)),
        (tff.test.assert_types_identical, (named, ordered)),
        (tff.test.assert_type_assignable_from, (at_clients(np.int32, True), at_clients(np.int32))),
        (tff.test.assert_type_assignable_from, (TensorType(np.int32, [2]), TensorType(np.int32, [None]))),
    ]:
        with pytest.raises(AssertionError):
            assertion(*pair)


def random_type(rng, depth=2):
    match rng.randrange(4 if depth else 1):
        case 0:
            return TensorType(np.int32, rng.choice([None, [2], [None]]))
        case 1:
            return StructType([(rng.choice([None, "a"]), random_type(rng, depth - 1))])
        case 2:
            return FunctionType(random_type(rng, depth - 1), random_type(rng, 0))
    return at_clients(SequenceType(random_type(rng, 0)), all_equal=rng.random() < 0.5)


def test_assignability_is_a_partial_order_and_types_survive_storage():
    rng = random.Random(0)
    sample = {random_type(rng) for _ in range(400)}
    accepts = {a: {b for b in sample if a.is_assignable_from(b)} for a in sample}
    assert sum(map(len, accepts.values())) > 2 * len(sample)
    for a in sample:
        assert all(accepts[b] <= accepts[a] and (a not in accepts[b] or a == b) for b in accepts[a])
        assert (
            types.deserialize_type(types.serialize_type(a).SerializeToString())
            == a
            == pickle.loads(pickle.dumps(a))
        )


@pytest.mark.parametrize(
    "make",
    [
        lambda: at_clients(at_server(np.int32)),
        lambda: SequenceType(SequenceType(np.int32)),
        lambda: to_type(3),
    ],
)
def test_ill_formed_types_are_refused(make):
    with pytest.raises(TypeError):
        make()


def test_inference_and_containers():
    value = OrderedDict(a=1, b=[2.0, "s", np.zeros((2, 3))], c=2**40)
    found = types.infer_type(value)
    assert str(found) == "<a=int32,b=<float32,str,float64[2,3]>,c=int64>"
    assert types.type_to_py_container(tff.structure.from_container(value, True), found)["b"][:2] == [2.0, "s"]
    assert types.type_to_tf_tensor_specs(StructType([("a", np.int32)])) == OrderedDict(
        a=tf.TensorSpec([], tf.int32)
    )
    assert types.structure_from_tensor_type_tree(lambda leaf: leaf.shape, found)["b"] == [(), (), (2, 3)]
    assert str(types.type_from_tensors([tf.zeros([2])])) == "<float32[2]>"


def test_predicates():
    pair = to_type([np.int32, (np.int64, [2])])
    assert types.is_sum_compatible(pair) and types.is_structure_of_integers(pair)
    assert not types.is_average_compatible(pair)
    assert not any(map(types.is_sum_compatible, map(to_type, [np.str_, np.bool_, (np.int32, [None])])))
    assert types.is_valid_bound(to_type(np.int32), pair) and types.is_valid_bound(
        to_type([np.int32] * 2), pair
    )
    assert not types.is_valid_bound(to_type([np.int32]), pair)
    assert types.is_valid_weight(to_type(np.int32)) and not types.is_valid_weight(pair)


def test_dropping_the_batch_dimension():
    assert (
        str(types.without_batch_dimension(to_type({"x": (np.int32, [None, 3]), "y": (np.int32, [2])})))
        == "<x=int32[3],y=int32>"
    )
    for shape in (), None:
        with pytest.raises(ValueError):
            types.without_batch_dimension(TensorType(np.int32, shape))
    with pytest.raises(TypeError):
        types.without_batch_dimension(SequenceType(np.int32))


def test_a_type_variable_binds_once():
    generic = FunctionType(at_clients(AbstractType("T")), at_server(AbstractType("T")))
    types.check_concrete_instance_of(FunctionType(at_clients(np.int32), at_server(np.int32)), generic)
    for wrong in at_server(np.float32), at_clients(np.int32):
        with pytest.raises(TypeError):
            types.check_concrete_instance_of(FunctionType(at_clients(np.int32), wrong), generic)


def test_zero_argument():
    assert tff.test.zero_argument(None) is None
    assert tff.test.zero_argument(to_type({"a": np.int32, "b": [np.str_]})) == {"a": 0, "b": [""]}
    with pytest.raises(NotImplementedError):
        tff.test.zero_argument(SequenceType(np.int32))
