"""Opens the SQLite files that TFF publishes."""

from typing import Any

from tff_lite.program.files import PathLike
from tff_lite.simulation.datasets import downloads
from tff_lite.simulation.datasets.client_data import ClientData

BASE_URL = "https://storage.googleapis.com/tff-datasets-public/"

# TFF publishes no checksums for these files. These are from other projects that use them.
SHA256 = {
    "emnist_all": "c3aaf91b4cf4e69d53d81627ad119eccdc878ff906f68e66063ff10f67faad48",
    "shakespeare": "d3d11fceb9e105439ac6f4d52af6efafed5a2a1e1eb24c5bd2dd54ced242f5c4",
    "cifar100": "23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939",
}


def load(
    name: str, spec: Any, cache_dir: PathLike | None, split_prefix: str = ""
) -> tuple[ClientData, ClientData]:
    path = downloads.fetch(f"{BASE_URL}{name}.sqlite.lzma", f"sha256:{SHA256[name]}", cache_dir)
    train, test = (ClientData.from_sqlite(path, split_prefix + split, spec) for split in ("train", "test"))
    return train, test
