import asyncio
import functools

import keras
import numpy as np
import pytest

import tff_lite as tff
from tests.simulation.small_runs import Calling, clients, descend, fit, kernel, linear
from tff_lite.simulation.fitting.cohorts import Cohorts

ZERO = np.zeros((3, 1))


def squared_error(weights, *examples):
    return np.concatenate([(x @ weights - y) ** 2 for x, y in examples]).mean()


@pytest.fixture(scope="module")
def trained():
    """Three rounds of one full-batch step, run inside an event loop, as in a notebook."""
    model, memory = linear(), tff.program.MemoryReleaseManager()

    async def cell():
        return fit(
            model, clients(), 3, batch_size=64, validation_data=clients(seed=1), metrics_managers=[memory]
        )

    return model, asyncio.run(cell()), memory


def test_fit_leaves_pooled_gradient_descent_in_the_model(trained):
    model, _, _ = trained
    np.testing.assert_allclose(kernel(model), descend(ZERO, clients().values(), 3), atol=1e-6)


def test_loss_is_before_the_round_and_val_loss_after(trained):
    _, history, memory = trained
    weights = [descend(ZERO, clients().values(), steps) for steps in range(4)]

    frame = history.to_dataframe()

    assert list(frame.index) == [1, 2, 3] and list(memory.values().values()) == history.rows
    np.testing.assert_allclose(
        frame["loss"], [squared_error(w, *clients().values()) for w in weights[:-1]], 1e-5
    )
    held_out = clients(seed=1).values()
    np.testing.assert_allclose(
        history.history["val_loss"], [squared_error(w, *held_out) for w in weights[1:]], 1e-5
    )


def test_plot_labels_what_was_measured_where(trained, tmp_path):
    _, history, _ = trained

    loss, mae = history.plot(tmp_path / "run.png")

    assert (loss.get_title(), mae.get_title()) == ("loss", "mae") and (tmp_path / "run.png").exists()
    assert loss.lines[0].get_label() == "clients, before aggregation"
    assert list(loss.lines[1].get_ydata()) == history.history["val_loss"]


def test_evaluate_scores_each_client_or_central_data(trained):
    model, _, _ = trained
    data = clients(seed=2)

    report = tff.evaluate(model, data)

    assert report.clients["c3"]["loss"] == pytest.approx(squared_error(kernel(model), data["c3"]), 1e-5)
    assert tff.evaluate(model, data["c3"]).pooled["loss"] == pytest.approx(report.clients["c3"]["loss"])


def test_baselines_start_from_the_untrained_weights(trained):
    _, history, _ = trained
    train, test = clients(), clients(seed=1)
    alone = {name: descend(ZERO, [train[name]], 3) for name in train}

    table = history.baselines({"c1": test["c1"], "new": test["c2"]})["loss"]

    pooled = squared_error(descend(ZERO, train.values(), 3), test["c1"])
    np.testing.assert_allclose(
        table.loc["c1"], [pooled, pooled, squared_error(alone["c1"], test["c1"])], 1e-5
    )
    strangers = np.mean([squared_error(weights, test["c2"]) for weights in alone.values()])
    assert table.loc["new", "local"] == pytest.approx(strangers, 1e-5)


def test_dropouts_leave_the_mean_over_survivors_and_a_short_round_is_skipped():
    model, data, cohorts = linear(), clients(), Cohorts(6, 4, "uniform", 0.3, seed=1)

    with pytest.warns(UserWarning, match="of 12 rounds were skipped"):
        history = fit(model, data, 12, 4, dropout_rate=0.3, quorum=3)

    weights = ZERO
    for row in history.rows:
        survivors, dropped = cohorts.draw(row["round"])
        assert (row["dropped_out"], row["skipped"]) == (4 - len(survivors), len(survivors) < 3)
        assert ("loss" in row) == (dropped <= 1)
        if len(survivors) >= 3:
            weights = descend(weights, [data[f"c{i}"] for i in survivors])
    assert set(history.history["clients"]) == {0, 3, 4}
    np.testing.assert_allclose(kernel(model), weights, atol=1e-5)


def test_dropouts_happen_at_their_rate():
    cohorts = Cohorts(1000, 100, "uniform", 0.3, seed=0)
    assert np.mean([cohorts.draw(n)[1] for n in range(1, 201)]) == pytest.approx(30, abs=1)


def test_early_stopping_keeps_the_best_round(tmp_path):
    model, data = linear(), clients()
    best = descend(ZERO, data.values(), 3)
    x = clients(seed=1)["c3"][0]

    history = fit(model, data, 50, validation_data=(x, np.float32(x @ best)), patience=2)

    assert (history.round, len(history.rows), history.stopped_by) == (3, 5, "patience")
    model.save(tmp_path / "best.keras")
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "best.keras")(x), x @ best, atol=1e-5)


def test_ctrl_c_leaves_the_last_round_in_the_model():
    def interrupt(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    model = linear()
    with pytest.raises(KeyboardInterrupt):
        fit(model, clients(), 9, metrics_managers=[Calling(interrupt)])

    np.testing.assert_allclose(kernel(model), descend(ZERO, clients().values(), 2), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "fed_sgd"},
        {"algorithm": "mime_lite"},
        {"algorithm": "fed_nova"},
        {
            "algorithm": functools.partial(
                tff.learning.algorithms.build_weighted_fed_prox, proximal_strength=1.0
            )
        },
    ],
    ids=["fed_sgd", "mime_lite", "fed_nova", "partial"],
)
def test_one_step_of_any_algorithm_uses_the_compiled_rate(options):
    fit(model := linear(), clients(), 1, **options)
    np.testing.assert_allclose(kernel(model), descend(ZERO, clients().values()), atol=1e-6)


def test_an_unweighted_aggregator_gets_the_unweighted_algorithm():
    fit(model := linear(), clients(), 1, aggregator=tff.aggregators.MedianFactory(), local_epochs=2)
    expected = np.median([descend(ZERO, [client], 2) for client in clients().values()], axis=0)
    np.testing.assert_allclose(kernel(model), expected, atol=1e-6)


def test_a_diverged_run_says_so(capsys):
    with pytest.warns(UserWarning) as caught:
        fit(linear(1e30), clients(), 2, local_epochs=3, verbose=True)

    assert any("12 updates were not finite" in str(warning.message) for warning in caught)
    assert "6 clients, all in each round. Devices: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients_per_round": 7}, "`clients_per_round` is 7, but must be from 1 to the 6"),
        ({"clients_per_round": 0.5}, "`clients_per_round` must be an integer"),
        ({"clients_per_round": 2, "quorum": 3}, "need 3 clients, but a round has only 2"),
        ({"dropout_rate": 1}, "`dropout_rate` must be below 1"),
        ({"algorithm": "fedavg"}, "one of fed_avg, fed_prox"),
        ({"algorithm": "fed_prox"}, "`algorithm_options` .* 'proximal_strength'"),
        ({"algorithm": lambda model: None, "server_optimizer": "any"}, "`server_optimizer` cannot apply"),
        ({"resume": True}, "need a `folder`"),
        ({"patience": 2}, "`patience` needs `validation_data`"),
        ({"patience": 2, "validation_data": clients(), "monitor": "loss"}, r"\['val_loss', 'val_mae'\]"),
        ({"data": clients()["c0"]}, "`data` must be a ClientData"),
        (
            {"data": tff.simulation.datasets.ClientData.from_arrays(clients()).batch(2), "batch_size": 4},
            "already batched",
        ),
        ({"model": keras.Sequential([keras.layers.Dense(1)])}, "model.compile"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**{"model": linear(), "data": clients(), "rounds": 1} | options)
