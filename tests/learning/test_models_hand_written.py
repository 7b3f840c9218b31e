"""`VariableModel`, `FunctionalModel`, and saving models of every kind."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.learning.hand_written import BATCHES, SPEC, Regression, X, Y, functional_regression, train_in_numpy
from tests.learning.zoo import RATE, ZOO, assert_close, train_locally
from tff_lite.learning import metrics, models
from tff_lite.learning.optimizers import build_sgdm

SEED = np.array([1, 2])
KINDS = {
    "variable": Regression,
    "functional": functional_regression,
    "functional with variables": lambda: models.model_from_functional(functional_regression()),
    "new metrics": lambda: models.model_from_functional(
        functional_regression(), [lambda: keras.metrics.MeanSquaredError("mse")]
    ),
}


def batches():
    return [tf.nest.map_structure(tf.constant, batch) for batch in BATCHES]


def assert_trains_as_in_numpy(model):
    weights, reported = train_locally(models.as_model(model), build_sgdm(RATE), batches())
    assert list(reported) == ["mse"]
    assert_close((weights.trainable, reported["mse"]), train_in_numpy())


@pytest.mark.parametrize("kind", KINDS)
def test_training_matches_numpy(kind):
    assert_trains_as_in_numpy(KINDS[kind])


def test_only_the_variables_that_training_assigns_are_statistics():
    model = models.as_model(Regression)

    weights, _ = train_locally(model, build_sgdm(RATE), batches())

    assert model.statistics == (1,)
    assert_close(weights.non_trainable, (0.25, X[12].mean()))


@pytest.mark.parametrize("wrap", [lambda fn: fn, tf.function], ids=["eager", "traced"])
def test_threads_share_none_of_a_variable_models_state(wrap):
    original = Regression()
    model = models.as_model(original)

    @wrap
    def loss_at(b):
        weights = models.ModelWeights((np.zeros((2, 1), np.float32), b), (0.0, 0.0))
        return model.forward(weights, BATCHES[0], training=True, seed=SEED).objective

    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(loss_at, tf.range(60.0)))

    assert_close(losses, [np.mean((b - Y[:5]) ** 2) for b in range(60)])
    assert (original.b.numpy(), original.count.numpy(), original.last_mean.numpy()) == (0, 0, 0)


def test_hand_written_metrics_that_do_not_add_are_refused():
    class Worst(Regression):
        def record(self, errors):
            self.total.assign(tf.maximum(self.total, tf.reduce_max(errors)))

    def keep_worst(state, labels, batch_output, sample_weight):
        return OrderedDict(worst=tf.maximum(state["worst"], batch_output.loss))

    with pytest.raises(ValueError, match="'mse' cannot be combined"):
        models.as_model(Worst)
    with pytest.raises(ValueError, match="'worst' cannot be combined"):
        functional_regression(metrics_fns=(lambda: OrderedDict(worst=0.0), keep_worst, OrderedDict))


def test_a_functional_model_may_not_use_variables():
    stray = tf.Variable(1.0, name="stray")
    with pytest.raises(ValueError, match="stray"):
        functional_regression(predict_on_batch_fn=lambda weights, x, training: x[:, :1] * stray)


def test_a_keras_model_serves_a_hand_written_loop_with_variables():
    specimen, twin = ZOO["nested_batch_norm"](), ZOO["nested_batch_norm"]()
    model = specimen.wrap()

    @tf.function
    def train(dataset):
        for batch in dataset:
            with tf.GradientTape() as tape:
                loss = model.forward_pass(batch).loss
            gradients = tape.gradient(loss, model.trainable_variables)
            for variable, gradient in zip(model.trainable_variables, gradients, strict=True):
                variable.assign_sub(RATE * gradient)

    train(specimen.dataset)

    assert_close(model.initial_weights, twin.fit())
    assert model.report_local_unfinalized_metrics()["num_examples"][0] == 13
    model.reset_metrics()
    assert model.report_local_unfinalized_metrics()["num_examples"][0] == 0


def test_a_functional_model_from_keras_keeps_statistics_and_serves_hand_written_loops(tmp_path):
    specimen = ZOO["nested_batch_norm"]()
    x, y = specimen.data
    loss = keras.losses.SparseCategoricalCrossentropy()
    made = models.functional_model_from_keras(
        specimen.model, loss, specimen.dataset.element_spec, {"hits": keras.metrics.SparseCategoricalAccuracy}
    )
    models.save_functional_model(made, tmp_path)
    expected = specimen.model(x)
    fitted = specimen.fit()

    for model in made, models.load_functional_model(tmp_path):
        predictions = model.predict_on_batch(model.initial_weights, x, training=False)
        output = models.BatchOutput(model.loss(output=predictions, label=y), predictions, len(y))
        state = model.update_metrics_state(model.initialize_metrics_state(), y, output)
        assert_close((predictions, output.loss), (expected, loss(y, expected)))
        assert_close(model.finalize_metrics(state), {"hits": np.mean(np.argmax(expected, 1) == y)})
        assert_close(train_locally(models.as_model(model), build_sgdm(RATE), specimen.dataset)[0], fitted)


def test_metrics_that_take_their_shape_from_the_data_work_as_functions():
    metric_fns = metrics.create_functional_metric_fns(keras.metrics.R2Score)
    model = functional_regression(metrics_fns=metric_fns)

    _, reported = train_locally(model, build_sgdm(0.0), batches())

    assert_close(reported["r2_score"], keras.metrics.R2Score()(Y, model.predict(model.initial_weights, X)))


@pytest.mark.parametrize("kind", ["variable", "functional"])
def test_a_loaded_model_trains_and_predicts(kind, tmp_path):
    models.save(KINDS[kind](), tmp_path)

    loaded = models.load(tmp_path)

    assert loaded.input_spec == SPEC
    assert_close(loaded.predict_on_batch(X), X @ [[0.5], [-1.0]] + 0.25)
    assert_trains_as_in_numpy(loaded)


@pytest.mark.parametrize("name", ["two_heads", "text", "gru", "regularised_and_constrained"])
def test_a_loaded_keras_model_keeps_its_structures_tables_and_constraints(name, tmp_path):
    specimen = ZOO[name]()
    model = specimen.wrap()
    models.save(model, tmp_path)

    loaded = models.as_model(models.load(tmp_path))

    x = next(iter(specimen.dataset))[0]
    assert loaded.weight_paths == model.weight_paths
    assert_close(loaded.predict(loaded.initial_weights, x), specimen.model(x))
    assert_close(*(train_locally(m, build_sgdm(RATE), specimen.dataset) for m in (loaded, model)))


def test_loading_something_else_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder that"):
        models.load(tmp_path)
    models.save(Regression, tmp_path)
    with pytest.raises(ValueError, match="read it with `load`"):
        models.load_functional_model(tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(ValueError, match="cut short or corrupt"):
        models.load(tmp_path)
