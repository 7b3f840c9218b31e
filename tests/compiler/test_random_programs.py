"""Random programs over every operator must give the same result compiled, uncompiled, stored and rebuilt."""

import random

import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tff_lite import framework
from tff_lite.backends.mapreduce import federated_secure_modular_sum
from tff_lite.backends.native import local_execution_context
from tff_lite.types import SequenceType, at_clients, at_server

VECTOR = tff.TensorType(np.int32, [2])
mix = tff.tf_computation(lambda a, b: (3 * a + b[::-1] + 1) % 50, VECTOR, VECTOR)
add = tff.tf_computation(lambda a, b: a + b, VECTOR, VECTOR)
small = tff.tf_computation(lambda a: a % 50, VECTOR)
is_odd = tff.tf_computation(lambda a: a[0] % 2 == 1, VECTOR)
# Whole numbers and NaN-free rounding keep every result exact, whatever the order of the additions.
to_float = tff.tf_computation(lambda a: tf.cast(a, tf.float64), VECTOR)
to_weight = tff.tf_computation(lambda a: a[1] + 1, VECTOR)
to_int = tff.tf_computation(
    lambda a: tf.cast(tf.where(tf.math.is_nan(a), 0 * tf.ones_like(a), a), tf.int32) % 50
)
weigh_rows = tff.tf_computation(
    lambda rows: tf.reduce_sum(rows * tf.range(tf.shape(rows)[0])[:, None], 0) % 50
)
from_id = tff.tf_computation(lambda text: tf.strings.length(text) * [1, 2], np.str_)
to_keys = tff.tf_computation(lambda a: a % 2, VECTOR)
pick = tff.tf_computation(lambda a, key: a * (key + 1), VECTOR, np.int32)
constant = tff.tf_computation(lambda: tf.constant([4, 9]))
mapped = tff.federated_map


class Program:
    """Values from 0 to 49 at each placement, and sequences of them; each move adds one."""

    def __init__(self, rng, server, client, sequence, plain):
        self.rng, self.plain = rng, plain
        self.pools = {"server": [server], "client": [client], "sequence": [sequence]}

    def __getattr__(self, pool):
        return self.rng.choice(self.pools[pool][-3:])

    def play(self, move):
        pool, make = move
        value = make(self)
        self.pools[pool].append(value if pool == "sequence" else mapped(small, value))

    def capturing(self):
        return tff.federated_computation(lambda a, b: mix(mix(a, self.plain), b), VECTOR, VECTOR)

    def select(self, operator):
        return operator(mapped(to_keys, self.client), tff.federated_value(2, tff.SERVER), self.server, pick)

    def among(self):
        inner = self.rng.choice([move for move in MOVES if move[0] == "server"])
        return tff.federated_among(mapped(is_odd, self.client), inner[1], self)

    def remembered(self):
        table = tff.federated_among(
            mapped(is_odd, self.client), tff.federated_store, tff.federated_client_states(VECTOR), self.client
        )
        return tff.federated_load(table, self.server)

    def aggregate(self):
        accumulate = tff.federated_computation(lambda total, x: total + mix(x, self.plain), VECTOR, VECTOR)
        return tff.federated_aggregate(self.client, [0, 0], accumulate, add, small)

    def all_equal(self):
        return tff.federated_broadcast(tff.federated_zip({"a": self.server, "b": self.server})).b


MOVES = [
    ("client", lambda p: mapped(mix, (p.client, p.client))),
    (
        "client",
        lambda p: mapped(p.capturing(), tff.federated_zip([p.client, tff.federated_broadcast(p.server)])),
    ),
    ("client", lambda p: tff.federated_value(p.plain, tff.CLIENTS)),
    ("client", lambda p: tff.federated_eval(constant, tff.CLIENTS)),
    ("client", lambda p: p.client * p.client - p.plain + p.client),
    ("client", lambda p: mapped(to_int, mapped(to_float, p.client) / 2)),
    ("client", lambda p: tff.sequence_reduce(p.sequence, p.client, p.capturing())),
    ("client", lambda p: tff.sequence_sum(p.sequence)),
    ("client", lambda p: mapped(from_id, tff.federated_client_ids())),
    ("client", Program.remembered),
    ("client", Program.all_equal),
    (
        "sequence",
        lambda p: tff.sequence_map(tff.federated_computation(lambda x: mix(x, p.plain)), p.sequence),
    ),
    ("sequence", lambda p: p.select(tff.federated_select)),
    ("sequence", lambda p: p.select(tff.federated_secure_select)),
    ("server", lambda p: mapped(mix, (p.server, tff.federated_eval(constant, tff.SERVER)))),
    ("server", lambda p: tff.federated_sum(p.client)),
    ("server", lambda p: tff.federated_min(p.client)),
    ("server", lambda p: tff.federated_max(p.client)),
    ("server", lambda p: mapped(to_int, tff.federated_mean(mapped(to_float, p.client)))),
    (
        "server",
        lambda p: mapped(to_int, tff.federated_mean(mapped(to_float, p.client), mapped(to_weight, p.client))),
    ),
    ("server", lambda p: tff.federated_secure_sum(p.client, 49)),
    ("server", lambda p: tff.federated_secure_sum_bitwidth(p.client, 6)),
    ("server", lambda p: federated_secure_modular_sum(p.client, 13)),
    ("server", lambda p: mapped(weigh_rows, tff.federated_stack(p.client))),
    ("server", Program.aggregate),
    ("server", Program.among),
]


def random_program(seed):
    @tff.federated_computation(
        at_server(VECTOR), at_clients(VECTOR), at_clients(SequenceType(VECTOR)), VECTOR
    )
    def program(server, client, sequence, plain):
        rng = random.Random(seed)
        state = Program(rng, server, client, sequence, plain)
        for move in [*rng.choices(MOVES, k=3), MOVES[seed % len(MOVES)], *rng.choices(MOVES, k=3)]:
            state.play(move)
        return (
            state.pools["server"],
            state.pools["client"][-2:],
            tff.sequence_sum(state.pools["sequence"][-1]),
        )

    return program


def run(program, seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([1, 3, 19])
    clients = {"c" * (1 + index): rng.integers(50, size=2) for index in range(count)}
    sequences = [rng.integers(50, size=(rng.integers(4), 2)) for _ in clients]
    return [leaf.tolist() for leaf in tf.nest.flatten(program([5, 8], clients, sequences, [7, 2]))]


@pytest.mark.parametrize("seed", range(2 * len(MOVES)))
def test_compiled_and_uncompiled_stacks_agree(seed):
    program = random_program(seed)
    with local_execution_context(compile=False):
        expected = run(program, seed)

    assert run(program, seed) == expected


@pytest.mark.parametrize("seed", range(0, len(MOVES), 3))
def test_stored_and_rebuilt_programs_agree(seed):
    program = random_program(seed)
    before, after = map(
        framework.ConcreteComputation, framework.force_align_and_split_by_intrinsics(program.node, [])
    )
    stored = framework.deserialize_computation(framework.serialize_computation(program))

    assert not before.type_signature.result
    assert run(stored, seed) == run(lambda *arguments: after(arguments, ()), seed) == run(program, seed)


def test_the_programs_cover_every_operator():
    nodes = (node for seed in range(len(MOVES)) for node in framework.walk(random_program(seed).node))
    assert {node.uri for node in nodes if isinstance(node, framework.Intrinsic)} == set(
        framework.intrinsics.BY_URI
    )
