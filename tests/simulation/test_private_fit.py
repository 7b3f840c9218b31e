import json
import os

import dp_accounting
import numpy as np
import pandas as pd
import pytest

import tff_lite as tff
from tests.simulation.small_runs import Calling, clients, fit, kernel, linear, read_csv
from tff_lite.simulation import Privacy
from tff_lite.simulation.fitting.cohorts import Cohorts

CROWD = clients([2] * 20)
Private = tff.aggregators.DifferentiallyPrivateFactory


def epsilon_of(rate, noise, releases, delta=1e-5):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.rdp.RdpAccountant().compose(event, releases).get_epsilon(delta)


def test_a_budget_sets_the_noise_and_is_recorded_before_each_release(tmp_path):
    on_disk = []
    watcher = Calling(
        lambda _: on_disk.append(json.loads((tmp_path / "privacy.json").read_text())["epsilon"])
    )

    history = fit(
        linear(), CROWD, 5, 4, privacy=Privacy(2.0, clip=0.5), folder=tmp_path, metrics_managers=[watcher]
    )

    frame = history.to_dataframe()
    [noise] = set(frame["aggregator/dp_query_metrics/stddev"] / 0.5)
    np.testing.assert_allclose(frame["epsilon"], [epsilon_of(0.2, noise, n) for n in range(1, 6)], 1e-5)
    assert 1.99 < frame["epsilon"][5] <= 2 and on_disk == list(frame["epsilon"])
    assert set(frame["privacy_unit"]) == {"client"} and set(frame["delta"]) == {1e-5}
    noised = {f"aggregator/dp_query_metrics/{name}" for name in ("clip", "stddev")}
    assert set(read_csv(tmp_path / "metrics.csv")[0]) == {
        "round",
        "epsilon",
        "delta",
        "privacy_unit",
        *noised,
    }


def test_cohorts_are_poisson_whatever_the_seed_and_empty_rounds_get_noise():
    options = {"aggregator": Private.gaussian_fixed(1.0, 1, 1.0), "privacy": Privacy(release_metrics=True)}

    first, second = (fit(linear(), CROWD, 60, seed=1, **options).history["clients"] for _ in range(2))
    fit(model := linear(), CROWD, 1, aggregator=Private.gaussian_fixed(1.0, 1e-9, 1e-9))

    assert first != second and 0 in first and max(first) > 1
    assert np.all(kernel(model) != 0)


def test_poisson_cohorts_have_independent_members():
    cohorts, joined = Cohorts(10, 3, "poisson", 0.0, seed=0), np.zeros((4000, 10))
    for round_num, row in enumerate(joined, 1):
        row[cohorts.draw(round_num)[0]] = 1

    np.testing.assert_allclose(joined.mean(0), 0.3, atol=0.025)
    np.testing.assert_allclose(np.cov(joined.T), 0.21 * np.eye(10), atol=0.015)


def test_cyclic_cohorts_are_disjoint_and_take_turns():
    turns = [Cohorts(11, 3, "cyclic", 0.0, seed=0).draw(n)[0] for n in range(1, 7)]
    assert turns[:3] == turns[3:] and len({client for turn in turns for client in turn}) == 9


def test_a_run_stops_before_its_budget_and_a_lost_round_still_counts(tmp_path):
    def run(rounds):
        privacy = Privacy(epsilon=epsilon_of(0.2, 1.0, 5) + 1e-6, noise_multiplier=1.0)
        return fit(linear(), CROWD, rounds, 4, privacy=privacy, folder=tmp_path, resume=True)

    run(3)
    os.truncate(tmp_path / "checkpoints/round_3", 0)
    with pytest.warns(UserWarning) as caught:
        history = run(10)

    assert history.stopped_by == "privacy" and "Stopped after round 4 of 10" in str(caught[-1].message)
    np.testing.assert_allclose(history.history["epsilon"], [epsilon_of(0.2, 1.0, n) for n in (1, 2, 4, 5)])


def test_a_seeded_private_run_resumes_to_the_same_weights_and_spend(tmp_path):
    options = {"privacy": Privacy(noise_multiplier=1.0, seed=3), "resume": True}

    fit(linear(), CROWD, 2, 4, folder=tmp_path / "broken", **options)
    resumed, whole = (
        fit(linear(), CROWD, 4, 4, folder=tmp_path / name, **options) for name in ("broken", "whole")
    )

    assert resumed.rows == whole.rows
    np.testing.assert_array_equal(*(run.state.global_model_weights.trainable for run in (resumed, whole)))


def test_dp_sgd_reports_the_worst_site_for_each_record():
    history = fit(
        linear(), clients([20, 40]), 3, algorithm="dp_sgd", batch_size=5, local_epochs=2, privacy=Privacy(3.0)
    )

    by_site = tff.learning.algorithms.dp_sgd_epsilons(history.state)
    last = history.rows[-1]
    assert last == {"round": 3, "epsilon": by_site["c0"], "delta": 1e-5, "privacy_unit": "record"}
    assert by_site["c1"] < 2.9 < last["epsilon"] <= 3


def hiding_builder(model, client_optimizer_fn):
    aggregator = Private.gaussian_fixed(1.0, 4, 1.0)
    return tff.learning.algorithms.build_unweighted_fed_avg(
        model, client_optimizer_fn, model_aggregator=aggregator
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_data": CROWD}, "Validation metrics have no noise"),
        (
            {"validation_data": CROWD, "patience": 1, "privacy": Privacy(1.0, release_metrics=True)},
            "`patience` would",
        ),
        ({"quorum": 2}, "`quorum` would reveal"),
        ({"privacy": Privacy()}, "needs an `epsilon`"),
        ({"aggregator": tff.aggregators.MeanFactory()}, "no privacy guarantee"),
        ({"aggregator": Private.gaussian_fixed(1.0, 5, 1.0)}, "is 4, but the aggregator expects 5"),
        ({"algorithm": hiding_builder, "privacy": None}, "hides a private aggregator"),
    ],
)
def test_what_the_budget_would_not_cover_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(linear(), CROWD, 2, 4, **{"privacy": Privacy(1.0)} | options)


def test_exact_scaling_is_refused_and_public_scaling_is_not():
    datasets, rng = tff.simulation.datasets, np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(12, 4)), columns=list("abcy")).assign(site=list("pqr") * 4)
    public = datasets.TablePreprocessing("y", dict.fromkeys("abc", (0, 1)))
    exact, stated = (datasets.load_table(frame, "site", "y", preprocessing=p).train for p in (None, public))

    with pytest.raises(ValueError, match="its own exact statistics"):
        fit(linear(), exact.select(["p", "q"]).map_arrays(lambda xy: xy).batch(2), 1, privacy=Privacy(1.0))
    assert fit(linear(), stated, 1, privacy=Privacy(1.0)).rows[0]["epsilon"] <= 1
