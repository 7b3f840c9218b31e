import numpy as np
import pytest

import tff_lite as tff
from tff_lite import framework as ir
from tff_lite.types import FunctionType, at_clients

INT = tff.TensorType(np.int32)
SOURCE = ir.Intrinsic("source", INT)
ADD_ONE = ir.Intrinsic("add_one", FunctionType(INT, INT))


def sample():
    pair = ir.Struct([("a", ir.Reference("y", INT)), ir.Literal(2, INT)])
    return ir.Lambda(
        "x", INT, ir.Block([("y", ir.Call(ADD_ONE, ir.Reference("x", INT)))], ir.Selection(pair, name="a"))
    )


def test_intrinsics_print_as_their_uri():
    assert (
        SOURCE.compact_representation()
        == SOURCE.formatted_representation()
        == SOURCE.structural_representation()
        == "source"
    )
    assert ADD_ONE.uri == str(ADD_ONE) == "add_one"
    assert repr(ADD_ONE) == "Intrinsic('add_one', FunctionType(TensorType(np.int32), TensorType(np.int32)))"
    assert (ADD_ONE.proto.WhichOneof("computation"), ADD_ONE.proto.intrinsic.uri) == ("intrinsic", "add_one")


def test_the_three_text_forms():
    assert sample().compact_representation() == "(x -> (let y=add_one(x) in <a=y,2>.a))"
    assert sample().formatted_representation() == "(x -> (let\n  y=add_one(x)\nin <\n  a=y,\n  2\n>.a))"
    assert sample().result.locals[0][1].structural_representation() == "Call\n+- add_one\n`- x"


def test_a_known_uri_is_checked_against_its_rule():
    assert ir.Intrinsic("generic_plus", FunctionType([INT, INT], INT)).definition is ir.intrinsics.PLUS
    with pytest.raises(TypeError):
        ir.Intrinsic("generic_plus", FunctionType([INT, INT], np.float32))


def test_ill_typed_nodes_never_exist():
    for make in lambda: ir.Call(ADD_ONE), lambda: ir.Call(SOURCE), lambda: ir.Selection(SOURCE, index=0):
        with pytest.raises(TypeError):
            make()


def test_nesting_is_limited():
    node = SOURCE
    with pytest.raises(ValueError, match="nest 200 deep"):
        for _ in range(5000):
            node = ir.Call(ADD_ONE, node)


def test_uris_and_types_survive_a_round_trip():
    loaded = ir.deserialize_computation(ir.serialize_computation(ir.ConcreteComputation(sample()))).node
    assert str(loaded) == "(x -> (let y=add_one(x) in <a=y,2>[0]))"
    assert loaded.type_signature == sample().type_signature


@pytest.mark.parametrize("transform", [ir.transform_postorder, ir.transform_preorder])
def test_transforms_report_whether_they_changed_anything(transform):
    tree, double = sample(), ir.Intrinsic("double", ADD_ONE.type_signature)
    assert transform(tree, lambda node: (node, False)) == (tree, False)
    changed, modified = transform(tree, lambda node: (double, True) if node is ADD_ONE else (node, False))
    assert modified and "y=double(x)" in str(changed)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda node: ir.Call(ADD_ONE, node),
        lambda node: ir.Lambda("x", INT, node),
        lambda node: ir.Selection(ir.Struct([node]), index=0),
        lambda node: ir.Block([("x", node)], ir.Data("other", INT)),
        lambda node: ir.Block([], node),
    ],
)
def test_a_match_taints_what_encloses_it(wrap):
    tree = wrap(SOURCE)
    assert {tree, SOURCE} <= ir.extract_nodes_consuming(tree, lambda node: node is SOURCE)
    assert not ir.extract_nodes_consuming(tree, lambda node: False)


def test_a_match_taints_references_to_it_unless_they_are_shadowed():
    bound, shadowed = ir.Reference("x", INT), ir.Reference("x", INT)
    tree = ir.Block([("x", SOURCE)], ir.Struct([bound, ir.Lambda("x", INT, shadowed)]))
    found = ir.extract_nodes_consuming(tree, lambda node: node is SOURCE)
    assert bound in found and shadowed not in found


def test_a_closure_keeps_the_binding_that_it_saw():
    x = ir.Reference("x", INT)
    getter = ir.Lambda(None, None, x)
    body = ir.Block(
        [("get", getter), ("x", ir.Literal(2, INT))],
        ir.Struct([ir.Call(ir.Reference("get", getter.type_signature)), x]),
    )
    assert list(ir.ConcreteComputation(ir.Lambda("x", INT, body))(1)) == [1, 2]


def test_called_intrinsics():
    total = tff.federated_computation(tff.federated_sum, at_clients(INT)).node
    assert ir.contains_called_intrinsic(total, ["federated_sum"])
    assert not ir.contains_called_intrinsic(total, "federated_mean")
    assert not ir.contains_called_intrinsic(ADD_ONE)
