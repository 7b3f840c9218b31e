import operator
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite import structure
from tff_lite.structure import Struct


def nested(scale):
    inner = Struct.named(x=Struct.named(p=4 * scale), y=3 * scale, z=Struct.named(q=5 * scale, r=6 * scale))
    return Struct.named(a=scale, b=inner, c=2 * scale)


def test_structs_are_equal_by_value_and_print_their_names():
    assert Struct([("a", 1), (None, 2)]) == Struct([("a", 1), (None, 2)]) != Struct.unnamed(1, 2)
    assert str(Struct.unnamed(10, 11)) == "<10,11>"
    assert str(nested(10)) == "<a=10,b=<x=<p=40>,y=30,z=<q=50,r=60>>,c=20>"
    assert (nested(1).b.y, nested(1)["c"], nested(1)[0], nested(1)[2:]) == (3, 2, 1, Struct.named(c=2))


def test_a_name_may_not_repeat():
    with pytest.raises(ValueError, match="'a' appears twice"):
        Struct([("a", 1), ("a", 2)])


def test_map_structure():
    assert structure.map_structure(operator.add, nested(10), nested(1)) == nested(11)
    assert structure.map_structure(tf.add, tf.constant(1), tf.constant(2)) == 3
    joined = structure.map_structure(tf.add, tf.strings.bytes_split("abc"), tf.strings.bytes_split("xyz"))
    assert joined.numpy().tolist() == [b"ax", b"by", b"cz"]


@pytest.mark.parametrize("other", [Struct.named(a=1), tf.constant(1), tf.constant([1, 2])], ids=str)
def test_different_structures_do_not_map(other):
    for pair in (Struct.named(a=1, c=2), other), (other, Struct.named(a=1, c=2)):
        with pytest.raises(TypeError):
            structure.map_structure(operator.add, *pair)
        assert not structure.is_same_structure(*pair)


def test_a_struct_type_is_a_struct_and_a_tensor_type_a_leaf():
    found = tff.StructType([("a", np.int32), ("b", [np.float32])])
    assert structure.map_structure(str, found) == Struct.named(a="int32", b=Struct.unnamed("float32"))
    assert structure.map_structure(str, tff.TensorType(np.int32)) == "int32"


def test_conversions():
    plain = OrderedDict(a=1, b=OrderedDict(c=2, d=3))
    struct = structure.from_container(plain, recursive=True)
    assert structure.from_container(plain).b is plain["b"]
    assert structure.to_odict(struct, True) == plain
    assert structure.to_odict_or_tuple(Struct.unnamed(struct)) == (plain,)
    assert structure.flatten(struct) == [1, 2, 3]
    assert structure.pack_sequence_as(nested(1), structure.flatten(nested(7))) == nested(7)
    assert list(structure.iter_elements(struct.b)) == [("c", 2), ("d", 3)]
    assert structure.update_struct(plain, a=5) == OrderedDict(a=5, b=plain["b"])
    assert tf.nest.map_structure(lambda leaf: 2 * leaf, nested(1)) == nested(2)


def test_identity_reads_variables_and_assign_writes_them():
    variables = Struct.named(a=tf.Variable(1), b=Struct.unnamed(tf.Variable(2)))
    before = structure.identity(variables)
    structure.assign(variables, {"a": 3, "b": [4]})
    assert [int(leaf) for leaf in structure.flatten(before) + structure.flatten(variables)] == [1, 2, 3, 4]
    structure.assign([variables.a], [5])
    assert int(variables.a) == 5
    with pytest.raises(TypeError):
        structure.identity(Struct.unnamed("text"))
