import json
import pickle

import h5py
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tff_lite.simulation import datasets
from tff_lite.simulation.datasets import ClientData


def as_lists(data, client):
    return tf.nest.map_structure(np.ndarray.tolist, pickle.loads(pickle.dumps(data)).arrays(client))


def test_a_folder_of_tables_is_read_on_demand(tmp_path):
    (tmp_path / "007.csv").write_text("x,kind\n1,?\n")
    (tmp_path / "b.2.csv").write_text("kind;x\nold;2,5\n")
    (tmp_path / "c.csv").write_text("x,kind\n1,new\nmany,new\n")
    (tmp_path / "d.csv").write_text("x\n1\n")
    (tmp_path / "README.md").write_text("Notes")

    data = ClientData.from_folder(tmp_path)

    assert data.client_ids == ["007", "b.2", "c", "d"]
    assert as_lists(data, "007") == {"x": [1], "kind": [b""]}
    assert as_lists(data, "b.2") == {"x": [2.5], "kind": [b"old"]}
    with pytest.raises(ValueError, match="c.csv, line 3"):
        data.arrays("c")
    with pytest.raises(ValueError, match="client 'd'.*'kind'"):
        data.arrays("d")
    (tmp_path / "e.xlsx").touch()
    with pytest.raises(ValueError, match="e.xlsx is none of"):
        ClientData.from_folder(tmp_path)


def test_npz_files(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(6).reshape(3, 2), client=["p", "q", "p"])

    assert as_lists(ClientData.from_npz(tmp_path / "a.npz"), "p") == {"x": [[0, 1], [4, 5]]}
    assert as_lists(ClientData.from_folder(tmp_path), "a")["client"] == [b"p", b"q", b"p"]
    np.savez(tmp_path / "b.npz", x=np.array([{}]), client=[1])
    with pytest.raises(ValueError, match="b.npz is not a readable.*Object arrays"):
        ClientData.from_npz(tmp_path / "b.npz")


def test_leaf_folders(tmp_path):
    for name, x in ("u", [[0.5, 1]]), ("t", [[1, 1]]):
        content = {"users": [name], "num_samples": [1], "user_data": {name: {"x": x, "y": ["a"]}}}
        (tmp_path / f"{ord('z') - ord(name)}.json").write_text(json.dumps(content))

    data = ClientData.from_leaf(tmp_path)

    assert data.client_ids == ["t", "u"]
    assert [as_lists(data, user) for user in data] == [([[1, 1]], [b"a"]), ([[0.5, 1]], [b"a"])]


def test_hdf5(tmp_path):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        for client, words in ("b", ["é", "yo"]), ("a", ["hi"]):
            file[f"examples/{client}/words"] = words
            file[f"examples/{client}/label"] = np.arange(len(words), dtype=">i4")

    data = ClientData.from_hdf5(tmp_path / "t.h5")

    assert (data.client_ids, list(data.element_spec)) == (["a", "b"], ["label", "words"])
    assert as_lists(data, "b") == {"label": [0, 1], "words": ["é".encode(), b"yo"]}


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"[1]", b'{"users": []}', b"[" * 100_000])
@pytest.mark.parametrize("load", ["from_npz", "from_leaf", "from_hdf5", "from_sqlite"])
def test_corrupt_and_missing_files_are_named(tmp_path, load, content):
    with pytest.raises(FileNotFoundError, match="bad"):
        getattr(ClientData, load)(tmp_path / "bad")
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match="bad is not a readable"):
        getattr(ClientData, load)(tmp_path / "bad")


def test_image_folders_share_class_numbers_and_keep_deep_pixels(tmp_path):
    pictures = {
        "a/dog/1.PNG": np.full((4, 6, 3), 51, np.uint8),
        "b/cat/1.png": np.full((8, 8), 13107, np.uint16),
        "b/dog/2.bmp": np.full((4, 6), 255, np.uint8),
    }
    for name, pixels in pictures.items():
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "a/dog/.DS_Store").touch()

    data = ClientData.from_images(tmp_path, (2, 3))

    assert as_lists(data, "a")[1] == [1]
    images, labels = data.arrays("b")
    assert (images.shape, labels.tolist()) == ((2, 2, 3, 3), [0, 1])
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3)), [0.2, 1], rtol=1e-6)
    with pytest.raises(ValueError, match="2.bmp.*Set `size`"):
        ClientData.from_images(tmp_path).arrays("b")
    (tmp_path / "b/cat/1.png").write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match="1.png is not a readable image"):
        data.arrays("b")


def test_tffs_classes(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}1\n{name}2\n")
    lines = datasets.FilePerUserClientData({name: tmp_path / name for name in "ba"}, tf.data.TextLineDataset)
    copies = datasets.TransformingClientData(
        datasets.TestClientData({"b": ["x"], "a": ["y"]}),
        lambda client_id: lambda text: text + client_id,
        lambda base_id: [f"{base_id}1", f"{base_id}2"],
        lambda client_id: tf.strings.substr(client_id, 0, 1),
    )

    assert (lines.client_ids, list(lines["b"])) == (["a", "b"], [b"b1", b"b2"])
    assert (copies.client_ids, list(copies["b2"])) == (["a1", "a2", "b1", "b2"], [b"xb2"])


def test_tffs_dataset_helpers():
    zeros, ones = (tf.data.Dataset.from_tensors({"y": y}).repeat(1000) for y in (0, 1))
    mixture = datasets.build_dataset_mixture(zeros, ones, 0.2, op_seed=1)
    iid = datasets.build_synthethic_iid_datasets(datasets.TestClientData({"a": [1, 2], "b": [3]}), 3)

    assert 160 < len(list(datasets.build_single_label_dataset(mixture, "y", 1))) < 240
    assert sorted(next(iid).as_numpy_iterator()) == [1, 2, 3]
