import asyncio
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf

import tff_lite as tff
from tests.simulation.small_runs import clients, descend, linear, read_csv

simulation, program = tff.simulation, tff.program


class Adding:
    def initialize(self):
        return 0

    def next(self, state, data):
        return state + data, OrderedDict(total=state + data)


def test_rounds_evaluations_and_checkpoints_follow_tff(tmp_path):
    memory, states = program.MemoryReleaseManager(), program.FileProgramStateManager(tmp_path)

    async def in_a_notebook():
        return simulation.run_training_process(
            Adding(),
            lambda n: n,
            5,
            lambda state, data: {"both": state + data},
            lambda n: 100 * n,
            2,
            states,
            2,
            [memory],
        )

    assert asyncio.run(in_a_notebook()) == 15
    released = memory.values()
    assert {n: row.get("evaluation/both") for n, row in released.items()} == {
        0: 0,
        1: None,
        2: 203,
        3: None,
        4: 410,
        5: None,
    }
    assert released[3]["round_number"] == 3 and released[3]["total"] == 6
    assert released[2]["training_time_in_seconds"] <= released[2]["round_time_in_seconds"]
    assert asyncio.run(states.get_versions()) == [0, 2, 4, 5]


def test_a_resumed_run_neither_loses_nor_doubles_a_row(tmp_path):
    def run(select):
        return simulation.run_training_process(
            Adding(),
            select,
            7,
            program_state_manager=program.FileProgramStateManager(tmp_path / "states"),
            rounds_per_saving_program_state=3,
            metrics_managers=[program.CSVFileReleaseManager(tmp_path / "metrics.csv")],
        )

    with pytest.raises(KeyError):
        run({n: n for n in range(1, 6)}.__getitem__)

    assert run({n: n for n in range(4, 8)}.__getitem__) == 28
    assert [int(row["total"]) for row in read_csv(tmp_path / "metrics.csv")] == [1, 3, 6, 10, 15, 21, 28]


def test_the_sampler_depends_on_the_seed_and_the_round_alone():
    ids = [f"c{i}" for i in range(50)]
    sample = simulation.build_uniform_sampling_fn(ids, random_seed=7)
    start = np.random.RandomState(7).randint(1, 2**31 - 2)

    assert (
        sample(2, 5)
        != sample(3, 5)
        == list(np.random.RandomState(16807**3 * start % (2**31 - 1)).choice(ids, 5, False))
    )
    with pytest.raises(ValueError, match="`size` is 51, but there are only 50"):
        sample(1, 51)


def test_a_composed_learning_process_takes_ids():
    data = simulation.datasets.ClientData.from_arrays(clients()).batch(32)
    model = tff.learning.models.from_keras_model(linear(), input_spec=data.element_spec)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(0.1))

    by_id = simulation.compose_dataset_computation_with_learning_process(data.dataset_computation, process)
    state = simulation.run_training_process(by_id, lambda _: ["c1", "c4"], 2)

    expected = descend(np.zeros((3, 1)), [clients()["c1"], clients()["c4"]], 2)
    np.testing.assert_allclose(by_id.get_model_weights(state).trainable[0], expected, atol=1e-6)


def test_composing_finds_the_dataset_or_says_why_not():
    compose = simulation.compose_dataset_computation_with_computation
    counting = tff.tf_computation(lambda n: tf.data.Dataset.range(n), np.int64)

    def total_of(dtype):
        datasets = tff.FederatedType(tff.SequenceType(dtype), tff.CLIENTS)
        add = tff.federated_computation(tff.sequence_sum, datasets.member)
        return tff.federated_computation(
            lambda data: tff.federated_sum(tff.federated_map(add, data)), datasets
        )

    assert compose(counting, total_of(np.int64))([3, 5]) == 13
    with pytest.raises(simulation.SequenceTypeNotAssignableError):
        compose(counting, total_of(np.float32))
    with pytest.raises(simulation.SequenceTypeNotFoundError):
        compose(counting, tff.federated_computation(lambda x: x, np.int32))
