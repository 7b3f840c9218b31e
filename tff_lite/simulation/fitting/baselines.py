"""What a federated run is measured against: training on the pooled data, and each client on its own."""

from typing import Any

from tff_lite.aggregators.checks import checked_integer
from tff_lite.learning import algorithms
from tff_lite.learning.models import ModelWeights
from tff_lite.simulation.datasets.client_data import ClientData
from tff_lite.simulation.fitting import inputs
from tff_lite.simulation.fitting.recipe import Recipe


def compare(recipe: Recipe, start: ModelWeights, state: Any, test_data: Any, rounds: int) -> Any:
    import pandas as pd

    checked_integer(rounds, "rounds", 1)
    test, model = inputs.evaluation_batches(test_data, "test_data"), recipe.model.starting_from(start)
    process = algorithms.build_weighted_fed_avg(model, *recipe.optimizers, seed=recipe.seed)
    evaluation = algorithms.build_evaluation_by_client(model)

    def train_alone(data: ClientData, client: Any) -> Any:
        alone = process.initialize()
        for round_num in range(1, rounds + 1):
            alone = process.next(alone, [data.for_round(round_num, recipe.seed)[client]]).state
        return process.get_model_weights(alone)

    def scores(weights: Any, clients: ClientData) -> Any:
        by_client = evaluation(weights, clients).clients
        return pd.DataFrame.from_dict(by_client, orient="index")[recipe.metric_names].rename(index=str)

    test_ids, trainers = {str(client): client for client in test}, set(map(str, recipe.plain_data))
    strangers = [client for name, client in test_ids.items() if name not in trainers]
    local = []
    for client in recipe.plain_data:
        own = [test_ids[str(client)]] if str(client) in test_ids else []
        if own or strangers:
            local.append(scores(train_alone(recipe.plain_data, client), test.select(own + strangers)))
    tables = {
        "federated": scores(state, test),
        "pooled": scores(train_alone(recipe.plain_data.pooled(), "pooled"), test),
        "local": pd.concat(local).groupby(level=0).mean(),
    }
    columns = {(name, kind): table[name] for name in recipe.metric_names for kind, table in tables.items()}
    return pd.DataFrame(columns, index=pd.Index(list(test_ids), name="client"))
