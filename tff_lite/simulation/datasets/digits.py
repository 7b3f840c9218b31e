"""The 1,797 handwritten digits that scikit-learn bundles (UCI, by E. Alpaydin and C. Kaynak)."""

import numpy as np

from tff_lite.simulation.datasets import partitioners
from tff_lite.simulation.datasets.client_data import ClientData


def load_arrays() -> tuple[np.ndarray, np.ndarray]:
    """8x8 images as float32[64] in [0, 1], and int32 labels."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32), labels.astype(np.int32)


def load_data(
    num_clients: int = 20, num_test_clients: int = 5, *, seed: int = 0
) -> tuple[ClientData, ClientData]:
    """Training clients and held-out clients of uneven sizes, with examples `(x, y)`. Needs no download."""
    clients = partitioners.by_quantity(load_arrays(), num_clients + num_test_clients, alpha=2.0, seed=seed)
    return clients.train_test_client_split(num_test_clients, seed)
