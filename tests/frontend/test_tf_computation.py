import collections
import concurrent.futures
import dataclasses

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite.types import SequenceType, TensorType, at_clients

pytestmark = pytest.mark.usefixtures("any_context")
Point = collections.namedtuple("Point", "y x")


@attrs.define
class Attrs:
    y: object
    x: object


@dataclasses.dataclass
class Data:
    y: object
    x: object


def at_each(fn, member):
    return tff.federated_computation(lambda values: tff.federated_map(fn, values), at_clients(member))


@pytest.mark.parametrize("container", [dict, collections.OrderedDict, Point, Attrs, Data])
def test_containers_survive_a_call(container):
    @tff.tensorflow.computation(container(y=np.int32, x=np.float32))
    def echo(value):
        assert type(value) is container
        return [value]

    [[result]] = at_each(echo, echo.type_signature.parameter)([{"x": 1.5, "y": 2}])
    assert type(result) is container and result == container(y=2, x=1.5)


def test_arguments_go_by_position_or_name():
    minus = tff.tf_computation(lambda a, b: a - b, np.int32, np.int32)
    assert minus(3, 1) == minus(3, b=1) == minus(b=1, a=3) == minus((3, 1)) == minus({"b": 1, "a": 3}) == 2
    polymorphic = tff.tf_computation(lambda a, b: a - b)
    assert (polymorphic(b=1, a=3), polymorphic(1.5, 1.0)) == (2, 0.5)
    with pytest.raises(TypeError, match="takes <a=int32,b=int32>, but got 1 positional arguments and c"):
        minus(1, c=2)


def test_variables_are_fresh_for_every_call_client_and_element():
    @tff.tf_computation(np.int32, np.int32)
    def add(total, x):
        counter = tf.Variable(10)
        counter.assign_add(x)
        return total + counter

    fold = tff.federated_computation(
        lambda xs: tff.sequence_reduce(xs, 0, add), at_clients(SequenceType(np.int32))
    )
    assert fold([[n, n] for n in range(40)]) == [20 + 2 * n for n in range(40)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add, [0] * 50, range(50))) == list(range(10, 60))


def test_a_keras_model_can_be_built_and_trained_inside():
    @tff.tf_computation(SequenceType(TensorType(np.float32, [None, 1])))
    def train(batches):
        layer = keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
        layer.build((None, 1))

        @tf.function
        def loop():
            for x in batches:
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(layer(x))
                layer.kernel.assign_sub(tape.gradient(loss, layer.kernel))

        loop()
        return layer.kernel

    assert [
        kernel.item()
        for kernel in at_each(train, train.type_signature.parameter)([[[[1.0]], [[2.0]]], [[[5.0]]]])
    ] == [-2, -4]


def test_tables_made_inside_are_fresh_and_those_outside_are_read():
    outside = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [10, 20]), 0)

    @tff.tf_computation(TensorType(np.str_, [2]))
    def look_up(words):
        static = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, [1, 2]), 0)
        mutable = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
        mutable.insert(words, [5, 6])
        return static.lookup(tf.constant("b")), mutable.size(), outside.lookup(words[0])

    assert at_each(look_up, (np.str_, [2]))([["a", "b"], ["b", "c"], ["d", "e"]]) == [
        (2, 2, 10),
        (1, 2, 20),
        (0, 2, 0),
    ]


def test_strings_keep_every_byte():
    shout = tff.tf_computation(lambda text: text + "!", np.str_)
    assert at_each(shout, np.str_)(["é", b"a\0", ""]) == ["é!".encode(), b"a\0!", b"!"]
    assert shout(b"\0") == b"\0!"


def test_sparse_and_ragged_tensors():
    double = tff.tf_computation(lambda x: x * 2)
    assert double(tf.ragged.constant([[1], [2, 3]])).to_list() == [[2], [4, 6]]
    assert tf.sparse.to_dense(double(tf.sparse.from_dense([0, 4]))).numpy().tolist() == [0, 8]
    lengths = tff.tf_computation(lambda x: x.row_lengths(), tf.RaggedTensorSpec([None, None], tf.int32))
    results = at_each(lengths, lengths.type_signature.parameter)(
        [tf.ragged.constant([[1], [2, 3]]), tf.ragged.constant([[1, 2, 3]])]
    )
    assert [result.tolist() for result in results] == [[1, 2], [3]]


def test_datasets_are_arguments_and_results():
    @tff.tf_computation(SequenceType({"y": np.int64, "x": np.int64}))
    def head(dataset):
        return dataset.take(2).map(lambda e: {"gap": e["y"] - e["x"], "a": tf.ragged.range(e["x"] + 1)})

    endless = tf.data.Dataset.range(9).repeat().map(lambda n: {"x": n, "y": 3 * n})
    results = at_each(head, head.type_signature.parameter)([endless, [{"x": 1, "y": 5}], []])
    assert [[(int(e["gap"]), e["a"].to_list()) for e in result] for result in results] == [
        [(0, [[0]]), (2, [[0, 1]])],
        [(4, [[0, 1]])],
        [],
    ]


def test_a_seeded_shuffle_moves_on_from_call_to_call():
    digits = tff.tf_computation(lambda so_far, x: 10 * so_far + x, np.int64, np.int64)
    read = tff.federated_computation(
        lambda xs: tff.sequence_reduce(xs, 0, digits), at_clients(SequenceType(np.int64))
    )
    shuffled = tf.data.Dataset.range(1, 10).shuffle(9, seed=1)
    assert len({read([shuffled])[0] for _ in range(3)}) == 3


def test_random_draws_differ_for_every_client_and_call_even_with_a_global_seed():
    keras.utils.set_random_seed(1)
    try:
        draws = []
        for _ in range(2):
            draw = at_each(
                tff.tf_computation(lambda _: tf.random.uniform([], dtype=tf.float64), np.int32), np.int32
            )
            draws += draw([0] * 20) + draw([0] * 20)
    finally:
        tf.random.set_seed(None)
    assert len(set(draws)) == 80


def test_an_assertion_names_the_client():
    @tff.tf_computation(np.int32)
    def positive(x):
        tf.debugging.assert_positive(x, "needs a positive count")
        return ()

    positive(1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs a positive count"):
        positive(0)
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"(?s)Client 'c73' failed.*needs a positive count"
    ):
        at_each(positive, np.int32)({f"c{n}": int(n != 73) for n in range(100)})


def test_computations_can_be_called_inside_tensorflow():
    double = tff.tf_computation(lambda x: 2 * x)
    total = tff.federated_computation(tff.sequence_sum, SequenceType(np.int64))
    assert tff.tf_computation(lambda n: double(total(tf.data.Dataset.range(n))), np.int64)(4) == 12


def test_a_closed_over_tensor_is_a_constant():
    table = tf.range(1000)
    assert tff.tf_computation(lambda index: table[index], np.int32)(700) == 700


def test_changing_a_result_does_not_change_the_computation():
    constant = tff.federated_computation(lambda: np.zeros(3))
    constant()[:] = 1
    assert not constant().any()


def test_jax_and_tensorflow_share_a_pass():
    jnp = pytest.importorskip("jax.numpy")
    rows = TensorType(np.float32, [None, 2])
    summarize = tff.jax.computation(
        lambda x, scale: {"z": jnp.sum(x * scale, 0), "a": jnp.max(x)}, rows, np.float32
    )
    negate = tff.tf_computation(lambda summary: -summary["z"])

    @tff.federated_computation(at_clients(rows))
    def run(x):
        return tff.federated_sum(
            tff.federated_map(
                negate, tff.federated_map(summarize, (x, tff.federated_value(2.0, tff.CLIENTS)))
            )
        )

    assert str(summarize.type_signature.result) == "<z=float32[2],a=float32>"
    assert run([[[1, 2]], [[3, 4], [5, 6]]]).tolist() == [-18, -24]
    assert len(run.plan.passes) == 1
    for wrong in np.str_, SequenceType(np.int32), (np.float32, [2, None]), at_clients(np.int32):
        with pytest.raises(TypeError, match="JAX takes"):
            tff.jax.computation(lambda x: x, wrong)
