import collections
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite import framework
from tff_lite.structure import Struct
from tff_lite.types import SequenceType, at_clients, schema


def round_trip(value, found=None):
    proto, written = framework.serialize_value(value, found)
    loaded, read = framework.deserialize_value(proto.SerializeToString())
    assert read.is_equivalent_to(written) and written == (written if found is None else tff.to_type(found))
    return loaded


def test_structs_come_back_without_their_containers():
    assert round_trip((10, 20)) == Struct.unnamed(10, 20)
    assert round_trip({"a": 10, "b": [20, b"x\0"], "c": {"d": 40}}) == Struct.named(
        a=10, b=Struct.unnamed(20, b"x\0"), c=Struct.named(d=40)
    )
    assert round_trip([1.5, 2.5], at_clients(np.float32)) == [1.5, 2.5]


@pytest.mark.parametrize(
    "element",
    [
        lambda x: (2 * x, tf.cast(x, tf.int32), tf.cast(x - 1, tf.float32)),
        lambda x: collections.namedtuple("Triple", "a b c")(
            2 * x, tf.cast(x, tf.int32), tf.cast(x - 1, tf.float32)
        ),
        lambda x: collections.OrderedDict(b=x, a=(x, {"u": 2 * x, "v": 3 * x}, {"x": x**2, "y": x**3})),
        lambda x: tf.ragged.range([x, 2]),
    ],
)
def test_datasets_round_trip(element):
    def flat(dataset):
        return [
            [leaf.numpy().tolist() for leaf in tf.nest.flatten(item, expand_composites=True)]
            for item in dataset
        ]

    dataset = tf.data.Dataset.range(5).map(element)
    assert flat(round_trip(dataset)) == flat(dataset)


def test_what_cannot_be_stored_is_refused():
    with pytest.raises(ValueError, match="endless"):
        framework.serialize_value(tf.data.Dataset.range(2).repeat())
    with pytest.raises(TypeError, match="calls Python"):
        framework.serialize_computation(
            tff.tf_computation(lambda: tf.numpy_function(lambda: 1, [], tf.int64))
        )


def test_a_computation_runs_in_a_process_that_never_saw_its_source(tmp_path):
    words = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0)
    weights = tf.range(1000)

    @tff.tf_computation(SequenceType(np.str_))
    def score(dataset):
        total = tf.Variable(0)
        total.assign_add(dataset.reduce(0, lambda so_far, word: so_far + weights[100 * words.lookup(word)]))
        tf.debugging.assert_positive(total, "no known word")
        return total

    run = tff.federated_computation(
        lambda texts: tff.federated_sum(tff.federated_map(score, texts)) + 1,
        at_clients(SequenceType(np.str_)),
    )
    assert score.node.proto.WhichOneof("computation") == "tensorflow"
    framework.save_computation(run, tmp_path / "run")
    script = (
        "import sys, tff_lite as tff; run = tff.framework.load_computation(sys.argv[1]);"
        "print(run([['a', 'b'], ['b', 'z']])); run([['z']])"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "run"], capture_output=True, text=True)
    assert result.stdout.split() == ["501"]
    assert "no known word" in result.stderr


def test_damaged_files_are_refused_with_the_reason(tmp_path):
    sealed = framework.serialize_computation(tff.tf_computation(lambda x: x + 1, np.int32))
    whole = sealed.SerializeToString()
    sealed.version += 1
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    deep = schema.new_message("Computation")
    inner = deep.type
    for _ in range(90):
        inner = inner.children.add(kind="StructType")
    cases = [(whole[:size], "not a whole") for size in range(0, len(whole), 7)] + [
        (flipped, "corrupt"),
        (b"x,y\n1,2\n", "not a whole"),
        (sealed.SerializeToString(), "format version 2.*Upgrade"),
        (framework.serialize_value(1)[0].SerializeToString(), "tff_lite.Value"),
        (schema.seal(deep).SerializeToString(), "64 deep"),
        (schema.seal(schema.new_message("Computation", children=[3])).SerializeToString(), "malformed"),
    ]
    for content, complaint in cases:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(framework.FormatError, match=complaint):
            framework.load_computation(tmp_path / "file")
