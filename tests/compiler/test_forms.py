import keras
import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite import framework as ir
from tff_lite.backends import mapreduce
from tff_lite.structure import Struct
from tff_lite.types import at_clients, at_server

SERVER_INT, CLIENT_INT = at_server(np.int32), at_clients(np.int32)
add = tff.tf_computation(lambda a, b: a + b)


def test_broadcast_form():
    @tff.federated_computation(SERVER_INT, CLIENT_INT)
    def shift(server_number, client_numbers):
        return tff.federated_broadcast(server_number + 1) + client_numbers

    form = mapreduce.get_broadcast_form_for_computation(shift)
    rebuilt = mapreduce.get_computation_for_broadcast_form(form)
    assert (form.server_data_label, form.client_data_label) == ("server_number", "client_numbers")
    assert str(form.compute_server_context.type_signature) == "(int32 -> <int32>)"
    assert (form.compute_server_context(1), form.client_processing((1,), 2)) == (Struct.unnamed(2), 3)
    assert rebuilt(2, [2, 3, 4]) == [5, 6, 7] and rebuilt.type_signature.is_equivalent_to(
        shift.type_signature
    )


def test_broadcast_form_with_nothing_to_broadcast():
    add_five = tff.federated_computation(
        lambda naught_at_server, client_numbers: client_numbers + 5, at_server(()), CLIENT_INT
    )
    form = mapreduce.get_broadcast_form_for_computation(add_five)
    assert (form.server_data_label, str(form.compute_server_context.type_signature)) == (
        "naught_at_server",
        "(<> -> <>)",
    )
    assert form.client_processing((), 1) == 6
    assert mapreduce.get_computation_for_broadcast_form(form)((), [5, 6, 7]) == [10, 11, 12]


@tff.federated_computation(SERVER_INT, CLIENT_INT)
def whole_round(state, data):
    shifted = tff.federated_broadcast(state * 2) + data
    is_small = tff.federated_map(tff.tf_computation(lambda x: x < 3), data)
    secure = (
        tff.federated_among(is_small, tff.federated_secure_sum, shifted, 99),
        mapreduce.federated_secure_modular_sum(data, 4),
    )
    return state + tff.federated_sum(shifted), tff.federated_zip(
        (tff.federated_among(is_small, tff.federated_max, data), *secure)
    )


def test_map_reduce_form_by_hand_and_rebuilt():
    form = mapreduce.get_map_reduce_form_for_computation(whole_round)
    sent = [form.work(x, form.prepare(5)) for x in (1, 2, 3)]
    partials = [form.accumulate(form.zero(), parts[0]) for parts in sent]
    total = form.report(form.merge(form.merge(partials[0], partials[1]), partials[2]))
    secure = [sum(parts[index][0] for parts in sent) for index in (2, 3)]
    received = total, (), secure[:1], [secure[1] % form.secure_modular_sum_modulus()[0]]
    rebuilt = mapreduce.get_computation_for_map_reduce_form(form)
    assert form.update(5, received) == rebuilt(5, [1, 2, 3]) == whole_round(5, [1, 2, 3]) == (41, (2, 23, 2))
    assert rebuilt.type_signature.is_equivalent_to(whole_round.type_signature)


def test_fed_avg_has_a_map_reduce_form():
    rng = np.random.default_rng(0)
    clients = [[(rng.random((size, 3), np.float32), rng.random((size, 1), np.float32))] for size in (2, 5)]
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model = tff.learning.models.from_keras_model(
        network, "mse", (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1]))
    )
    process = tff.learning.algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(0.1))
    rebuilt = mapreduce.get_computation_for_map_reduce_form(
        mapreduce.get_map_reduce_form_for_computation(process.next)
    )
    state = mapreduce.get_state_initialization_computation(process.initialize)()
    results = [
        step(state, clients).state.global_model_weights.trainable[0] for step in (rebuilt, process.next)
    ]
    np.testing.assert_allclose(*results, rtol=1e-6)
    assert not np.allclose(results[0], state.global_model_weights.trainable[0])


def two_passes(state, data):
    return state, tff.federated_sum(data + tff.federated_broadcast(tff.federated_sum(data)))


def shared_draw(state, data):
    draw = tff.federated_eval(tff.tf_computation(lambda: tf.random.uniform([], 0, 9, tf.int32)), tff.SERVER)
    return draw, tff.federated_sum(data + tff.federated_broadcast(draw))


@pytest.mark.parametrize(
    ("body", "complaint"), [(two_passes, "does not fit the form"), (shared_draw, "drawn twice")]
)
def test_what_is_not_one_round_is_refused(body, complaint):
    with pytest.raises(ValueError, match=complaint):
        mapreduce.check_computation_compatible_with_map_reduce_form(
            tff.federated_computation(body, SERVER_INT, CLIENT_INT)
        )


@pytest.mark.parametrize(
    "uris",
    [
        ["federated_broadcast"],
        ["federated_aggregate"],
        ["federated_aggregate", "federated_secure_sum", "federated_secure_sum_bitwidth"],
    ],
)
def test_the_halves_of_a_split_join_up_again(uris):
    before, after = ir.force_align_and_split_by_intrinsics(whole_round.node, uris)
    assert not ir.contains_called_intrinsic(before, uris) and not ir.contains_called_intrinsic(after, uris)
    assert before.parameter_type == whole_round.type_signature.parameter == after.parameter_type.original_arg

    @tff.federated_computation(before.parameter_type)
    def joined(argument):
        operands = ir.ConcreteComputation(before)(argument)
        operators = (
            ir.Intrinsic(uri, ir.intrinsics.BY_URI[uri].signature(part.type_signature))
            for uri, part in zip(uris, operands, strict=True)
        )
        return ir.ConcreteComputation(after)(
            argument, [tff.Value(operator)(part) for operator, part in zip(operators, operands, strict=True)]
        )

    assert joined(5, [1, 2, 3]) == (41, (2, 23, 2))


def test_splitting_without_a_parameter_and_with_dependent_calls():
    count = tff.federated_computation(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
    before, after = ir.force_align_and_split_by_intrinsics(count.node, ["federated_aggregate"])
    assert before.parameter_type is None and tff.structure.name_list(after.parameter_type) == [
        "intrinsic_results"
    ]
    with pytest.raises(ValueError, match="one depends on another"):
        ir.force_align_and_split_by_intrinsics(
            tff.federated_computation(two_passes, SERVER_INT, CLIENT_INT).node, ["federated_aggregate"]
        )


def test_functions_of_subparameters():
    parameter = tff.StructType([[CLIENT_INT], SERVER_INT, [CLIENT_INT]])
    both = tff.federated_computation(lambda x: x[0][0] - x[2][0], parameter).node
    zipped = ir.as_function_of_federated_subparameters(both, [(0, 0), (2, 0)])
    assert str(zipped.type_signature) == "({<int32,int32>}@CLIENTS -> {int32}@CLIENTS)"
    assert ir.ConcreteComputation(zipped)([(5, 1)]) == [4]
    first = tff.federated_computation(lambda x: x[0], tff.StructType([CLIENT_INT, SERVER_INT])).node
    assert (
        str(ir.as_function_of_federated_subparameters(first, [(0,)]).type_signature)
        == "({<int32>}@CLIENTS -> {int32}@CLIENTS)"
    )
    assert ir.as_function_of_subparameter(first, (0,)).type_signature == tff.FunctionType(
        CLIENT_INT, CLIENT_INT
    )
    with pytest.raises(ValueError, match="not chosen"):
        ir.as_function_of_subparameter(both, (0,))


def test_strip_placement():
    seven = tff.federated_computation(
        lambda: tff.federated_eval(tff.federated_computation(lambda: 7), tff.SERVER)
    )
    assert ir.ConcreteComputation(ir.strip_placement(seven.node)[0])() == 7
    doubled, _ = ir.strip_placement(tff.federated_computation(lambda x: x + x, CLIENT_INT).node)
    assert (str(doubled.type_signature), ir.ConcreteComputation(doubled)(4)) == ("(int32 -> int32)", 8)
    with pytest.raises(ValueError, match="all at the server or all at the clients"):
        ir.strip_placement(tff.federated_computation(tff.federated_broadcast, SERVER_INT).node)


def test_a_local_computation_compiles_to_one_graph():
    local = tff.federated_computation(lambda x: {"sum": add(x, add(x, 1))}, np.int32).node
    function, value = map(
        ir.compile_local_computation_to_tensorflow, (local, ir.Call(local, ir.Literal(2, np.int32)))
    )
    assert isinstance(function, ir.CompiledComputation) and function.type_signature.is_equivalent_to(
        local.type_signature
    )
    assert isinstance(value.function, ir.CompiledComputation)
    assert ir.ConcreteComputation(function)(2) == ir.ConcreteComputation(value.function)() == {"sum": 5}


def test_all_equal_normalisation():
    tree = tff.federated_computation(lambda x: x[0], at_clients([np.int32], all_equal=True)).node
    normal, changed = ir.normalize_all_equal_bit(tree)
    assert changed and ir.contains_called_intrinsic(tree, "federated_map_all_equal")
    assert ir.contains_called_intrinsic(normal, "federated_map") and not ir.contains_called_intrinsic(
        normal, "federated_map_all_equal"
    )
    assert (
        normal.result.locals[0][1].type_signature == CLIENT_INT
        and str(normal.parameter_type) == "{<int32>}@CLIENTS"
    )
    assert ir.normalize_all_equal_bit(normal) == (normal, False)
