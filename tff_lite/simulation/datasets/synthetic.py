"""The synthetic(alpha, beta) task of FedProx (Li et al., 2020): 60 features and 10 classes."""

import numpy as np

from tff_lite.simulation.datasets.client_data import ClientData, whole_number

NUM_FEATURES, NUM_CLASSES = 60, 10


def load_data(
    alpha: float = 1.0, beta: float = 1.0, num_clients: int = 30, *, iid: bool = False, seed: int = 0
) -> tuple[ClientData, ClientData]:
    """90% and 10% of every client's `(x, y)`. Client sizes are log-normal, from 50 up.

    Args:
        alpha: The standard deviation of the mean of each client's true softmax model.
        beta: The standard deviation of the mean of each client's features.
        num_clients: The number of clients.
        iid: Gives all clients one model and one distribution of features instead.
        seed: Decides everything.
    """
    rng = np.random.default_rng(seed)
    spread = np.arange(1, NUM_FEATURES + 1) ** -0.6
    model, centre = rng.normal(size=(NUM_FEATURES + 1, NUM_CLASSES)), np.zeros(NUM_FEATURES)
    clients = {}
    for client in range(whole_number("num_clients", num_clients, 1)):
        if not iid:
            model = rng.normal(rng.normal(0, alpha), 1, model.shape)
            centre = rng.normal(rng.normal(0, beta), 1, NUM_FEATURES)
        x = rng.normal(centre, spread, (50 + int(rng.lognormal(4, 2)), NUM_FEATURES))
        clients[client] = x.astype(np.float32), (x @ model[:-1] + model[-1]).argmax(axis=1).astype(np.int32)
    return ClientData.from_arrays(clients).train_test_split(0.1, seed=seed)
