import numpy as np
import pytest
import tensorflow as tf

from tff_lite.learning import algorithms, optimizers
from tff_lite.local.sources import Rows
from tff_lite.simulation import baselines
from tff_lite.simulation.baselines import ClientSpec, models, shakespeare
from tff_lite.simulation.datasets import ClientData

TASKS = {
    "characters": baselines.emnist.create_character_recognition_task,
    "autoencoder": baselines.emnist.create_autoencoder_task,
    "plays": shakespeare.create_character_prediction_task,
    "images": baselines.cifar100.create_image_classification_task,
}
IN_ORDER = ClientSpec(num_epochs=3, batch_size=2, max_elements=5, shuffle_buffer_size=1)


@pytest.mark.parametrize("name", TASKS)
def test_arrays_and_tf_data_give_the_same_batches(name):
    data = TASKS[name](IN_ORDER, use_synthetic_data=True).datasets

    [dataset] = data.sample_train_clients(1)
    streamed = data.train_data.preprocess(data.train_preprocess_fn)["synthetic"]

    assert isinstance(data.train["synthetic"].open(), Rows)
    assert [len(x) for x, _ in streamed] == [2, 2, 1]
    assert dataset.element_spec == streamed.element_spec == data.element_type_structure
    np.testing.assert_equal(list(data.train["synthetic"]), list(streamed))
    assert sum(len(x) for x, _ in data.get_centralized_test_data()) == data.test.num_examples("synthetic")


@pytest.mark.parametrize("name", TASKS)
def test_a_tasks_model_scores_its_batches(name):
    task = TASKS[name](ClientSpec(1, 2), use_synthetic_data=True)
    x, y = next(iter(task.datasets.train["synthetic"]))
    model = task.keras_model_fn()

    loss = float(model.loss(y, model(x)))

    at_chance = {"characters": np.log(62), "autoencoder": 0.25, "plays": np.log(90), "images": np.log(100)}
    assert loss == pytest.approx(at_chance[name], rel=0.3)


@pytest.mark.parametrize(
    ("build", "weights"),
    [
        (lambda: models.two_layer_network((28, 28, 1), 10), 199_210),
        (lambda: models.cnn((28, 28, 1), 10), 1_663_370),
        (lambda: models.cnn_with_dropout((28, 28, 1), 62), 1_206_590),
    ],
)
def test_models_have_their_published_sizes(build, weights):
    assert build().count_params() == weights


def test_snippets_are_marked_padded_and_cut():
    task = shakespeare.create_character_prediction_task(IN_ORDER, sequence_length=3, use_synthetic_data=True)
    data = ClientData.from_arrays({"a": {"snippets": ["dh", "", "lp~"]}, "silent": {"snippets": []}})

    batches = task.datasets.eval_preprocess_fn(data)

    [(x, y)] = batches["a"]
    assert x.tolist() == [[88, 1, 2], [88, 89, 0], [88, 3, 4], [89, 0, 0]]
    assert y.tolist() == [[1, 2, 89], [89, 0, 0], [3, 4, 87], [0, 0, 0]]
    assert list(batches["silent"]) == []


def test_character_accuracy_counts_only_characters():
    accuracy = shakespeare.CharacterAccuracy()

    accuracy.update_state([[1, 2, 3, 89, 0]], tf.one_hot([[1, 2, 9, 89, 0]], 90))

    assert float(accuracy.result()) == pytest.approx(2 / 3)


def test_crops_are_central_unless_distorted():
    data = TASKS["images"](
        ClientSpec(2, 5, None, 1), distort_train_images=True, use_synthetic_data=True
    ).datasets
    crop = data.train_data.arrays("synthetic")["image"][0, 4:28, 4:28]

    (first, _), (second, _) = data.train["synthetic"]

    np.testing.assert_allclose(
        data.test.arrays("synthetic")[0][0], (crop - crop.mean()) / crop.std(), atol=1e-5
    )
    assert first.shape == (5, 24, 24, 3)
    assert not np.allclose(first, second)


@pytest.mark.parametrize("name", ["characters", "plays"])
def test_a_task_trains_federatedly(name):
    options = {"model_id": "2nn"} if name == "characters" else {"sequence_length": 8}
    task = TASKS[name](ClientSpec(2, 5), use_synthetic_data=True, **options)
    process = algorithms.build_weighted_fed_avg(
        task.model_fn, client_optimizer_fn=optimizers.build_sgdm(0.05)
    )

    state, losses = process.initialize(), []
    for _ in range(4):
        state, metrics = process.next(state, [task.datasets.train["synthetic"]])
        losses.append(metrics["client_work"]["train"]["loss"])

    assert losses[-1] < losses[0]
