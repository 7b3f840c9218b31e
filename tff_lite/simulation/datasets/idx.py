"""MNIST and Fashion-MNIST, which share one format and one set of file names."""

import dataclasses
import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from tff_lite.program.files import PathLike
from tff_lite.simulation.datasets import downloads, partitioners
from tff_lite.simulation.datasets.client_data import ClientData

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)

Examples = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class IdxDataset:
    """A data set in four IDX files, whose MD5 sums are `checksums`."""

    name: str
    url: str
    checksums: tuple[str, str, str, str]

    def load_arrays(
        self, *, folder: PathLike | None = None, cache_dir: PathLike | None = None
    ) -> tuple[Examples, Examples]:
        """The training and test sets: images as float32[28,28,1] in [0, 1], and int32 labels.

        They come from `folder` (gzipped or not), else from Debian's package, else from a download.
        """
        installed = Path("/usr/share/datasets") / self.name
        folder = installed if folder is None and cache_dir is None and installed.is_dir() else folder
        if folder is None:
            paths = [
                downloads.fetch(f"{self.url}{name}.gz", f"md5:{checksum}", cache_dir, self.name)
                for name, checksum in zip(_FILES, self.checksums, strict=True)
            ]
        else:
            plain = [Path(folder) / name for name in _FILES]
            paths = [path if path.is_file() else path.with_suffix(".gz") for path in plain]
        return _examples(*paths[:2]), _examples(*paths[2:])

    def load_data(
        self,
        num_clients: int = 100,
        alpha: float | None = None,
        *,
        folder: PathLike | None = None,
        cache_dir: PathLike | None = None,
        seed: int = 0,
    ) -> tuple[ClientData, ClientData]:
        """Training clients, IID or with Dirichlet(`alpha`) labels, and IID test clients, with `(x, y)`."""
        train, test = self.load_arrays(folder=folder, cache_dir=cache_dir)
        test_clients = partitioners.iid(test, min(num_clients, len(test[1])), seed=seed)
        if alpha is None:
            return partitioners.iid(train, num_clients, seed=seed), test_clients
        return partitioners.dirichlet(train, num_clients, alpha, seed=seed), test_clients


mnist = IdxDataset(
    "mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
)
fashion_mnist = IdxDataset(
    "fashion-mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
)


def _examples(images_path: Path, labels_path: Path) -> Examples:
    images, labels = _read(images_path, 3), _read(labels_path, 1)
    if len(images) != len(labels):
        raise ValueError(f"{images_path} has {len(images)} images, but {labels_path} {len(labels)} labels.")
    return np.divide(images[..., None], 255, dtype=np.float32), labels.astype(np.int32)


def _read(path: Path, rank: int) -> np.ndarray:
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        magic, *shape = np.frombuffer(content, ">u4", rank + 1).tolist()
    except (EOFError, ValueError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    if magic != 0x800 + rank or len(content) != 4 * (rank + 1) + math.prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes in {rank} dimensions.")
    return np.frombuffer(content, np.uint8, offset=4 * (rank + 1)).reshape(shape)
