import concurrent.futures
import dataclasses
import gzip
import hashlib
import http.server
import lzma
import threading
import types

import numpy as np
import pytest

from tests.simulation.datasets.stand_ins import write_like_tff
from tff_lite.simulation import datasets
from tff_lite.simulation.datasets import downloads, public


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback, leaving out the last `cut` bytes."""
    state = types.SimpleNamespace(files={}, requests=[], cut=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            content = state.files[self.path[1:]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) - state.cut])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{listener.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(public, "BASE_URL", state.url)
        yield state
        listener.shutdown()


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_many_users_of_a_cache_download_once(server, tmp_path, capsys):
    packed = server.files["t.lzma"] = lzma.compress(b"content", lzma.FORMAT_ALONE)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        paths = set(
            pool.map(lambda _: downloads.fetch(server.url + "t.lzma", sha256(packed), tmp_path), range(8))
        )

    assert [path.read_bytes() for path in paths] == [b"content"]
    assert server.requests == ["/t.lzma"]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["cut short", "wrong content", "full disk"])
def test_a_failure_does_not_poison_the_cache(server, tmp_path, monkeypatch, fault):
    packed, url = lzma.compress(b"content"), server.url + "t.lzma"
    server.files["t.lzma"] = lzma.compress(b"other") if fault == "wrong content" else packed
    server.cut = 5 * (fault == "cut short")

    def fill_disk(source, target, size):
        target.write(b"con")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Could not download|No space"):
        patch.setattr(downloads.shutil, "copyfileobj", fill_disk)
        downloads.fetch(url, sha256(packed), tmp_path)

    assert {path.name for path in tmp_path.iterdir()} <= {"t.lzma", "t.lzma.lock"}
    server.files["t.lzma"], server.cut = packed, 0
    assert downloads.fetch(url, sha256(packed), tmp_path).read_bytes() == b"content"


@pytest.mark.parametrize(
    ("module", "name", "prefix"),
    [
        ("emnist", "emnist_all", "digits_only_"),
        ("shakespeare", "shakespeare", ""),
        ("cifar100", "cifar100", ""),
    ],
)
def test_tffs_data_sets_load(server, tmp_path, monkeypatch, module, name, prefix):
    loader = getattr(datasets, module)
    expected = loader.get_synthetic()
    examples = [
        {key: np.asarray(value).tolist() for key, value in row.items()} for row in expected["synthetic"]
    ]
    rows = [(prefix + "train", "a", row) for row in examples] + [(prefix + "test", "b", examples[0])]
    packed = lzma.compress(write_like_tff(tmp_path / "source", rows).read_bytes(), preset=0)
    server.files[f"{name}.sqlite.lzma"] = packed
    monkeypatch.setitem(public.SHA256, name, sha256(packed))
    monkeypatch.setenv("TFF_LITE_CACHE", str(tmp_path / "cache"))

    train, test = loader.load_data()

    assert (train.element_spec, test.client_ids) == (expected.element_spec, ["b"])
    np.testing.assert_equal(train.arrays("a"), expected.arrays("synthetic"))


def test_idx_files_load_from_a_download_or_a_folder(server, tmp_path):
    images = np.array([0x803, 4, 2, 2], ">u4").tobytes() + bytes(range(0, 256, 17))
    labels = np.array([0x801, 4], ">u4").tobytes() + bytes([3, 1, 2, 0])
    for split in "train", "t10k":
        for name, content in ("images-idx3", images), ("labels-idx1", labels):
            (tmp_path / f"{split}-{name}-ubyte").write_bytes(content)
            server.files[f"{split}-{name}-ubyte.gz"] = gzip.compress(content)
    checksums = tuple(hashlib.md5(content).hexdigest() for content in server.files.values())
    mnist = dataclasses.replace(datasets.mnist, url=server.url, checksums=checksums)

    (x, y), _ = mnist.load_arrays(cache_dir=tmp_path / "cache")
    train, _ = mnist.load_data(2, alpha=1.0, folder=tmp_path)

    np.testing.assert_allclose(x, np.arange(16).reshape(4, 2, 2, 1) / 15, rtol=1e-6)
    assert y.tolist() == [3, 1, 2, 0]
    assert sorted(train.pooled().arrays("pooled")[1]) == [0, 1, 2, 3]
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(images[:-1])
    with pytest.raises(ValueError, match="t10k-images.* is not a whole IDX file"):
        mnist.load_arrays(folder=tmp_path)
