"""Readers for NumPy, LEAF and HDF5 files, and for folders with a file or images for each client."""

import collections
import contextlib
import functools
import json
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_lite.simulation.datasets.columns import Columns, conform
from tff_lite.simulation.datasets.readers import InMemory, OnDemand, first_spec

_TABLE_SUFFIXES = ".csv", ".csv.gz", ".tsv", ".parquet", ".pq"
_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"
_NOT_DATA = ".md", ".txt", ".db", ".ini"


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turns a library's complaints about a file into one error that names it."""
    path.stat()
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{path} is not a readable {kind} file: {problem}.") from None


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with reading(path, ".npz"), path.open("rb") as file:
        return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))


def open_leaf(path: Path) -> tuple[list[str], InMemory]:
    spec = None
    clients: dict[Any, Columns] = {}
    for file in _data_files(path, [".json"]) if path.is_dir() else [path]:
        with reading(file, "LEAF"):
            content = json.loads(file.read_text("utf-8-sig"))
            try:
                found = {user: (data["x"], data["y"]) for user, data in content["user_data"].items()}
            except (TypeError, AttributeError):
                raise ValueError('expected {"user_data": {user: {"x": [...], "y": [...]}}}') from None
        if repeated := found.keys() & clients.keys():
            raise ValueError(f"User {min(repeated)!r} is in {file} and in another file of {path}.")
        spec = spec or first_spec(found.items())
        clients |= {user: conform(user, examples, spec) for user, examples in found.items()}
    return sorted(clients), InMemory(spec, clients)


def open_hdf5(path: Path) -> tuple[list[str], OnDemand]:
    import h5py

    with reading(path, "HDF5"), h5py.File(path, "r") as file:
        if not isinstance(file.get("examples"), h5py.Group):
            raise KeyError("examples")
        ids = sorted(file["examples"])
    return ids, OnDemand.of(ids, functools.partial(_read_hdf5, path.absolute()))


def _read_hdf5(path: Path, client: str) -> dict[str, np.ndarray]:
    import h5py

    with reading(path, "HDF5"), h5py.File(path, "r") as file:
        group = file["examples"][client]
        if not isinstance(group, h5py.Group) or not all(isinstance(a, h5py.Dataset) for a in group.values()):
            raise ValueError(f"examples/{client} should be a group of arrays")
        return collections.OrderedDict((name, group[name][()]) for name in sorted(group))


def open_folder(folder: Path, options: dict[str, Any]) -> tuple[list[str], OnDemand]:
    paths: dict[str, Path] = {}
    for path in _data_files(folder.absolute(), [*_TABLE_SUFFIXES, ".npz"]):
        if (other := paths.setdefault(Path(path.name.removesuffix(".gz")).stem, path)) is not path:
            raise ValueError(f"{other} and {path.name} would be the same client. Remove one.")

    # A column without values does not tell its kind, so look on until each has had one.
    is_text: dict[str, bool] = {}
    for client in paths:
        columns = _read_client_file(paths, options, (), client)
        is_text = {name: c.dtype == object for name, c in columns.items() if not _is_blank(c)} | is_text
        if is_text.keys() >= columns.keys():
            break
    text = {name for name in is_text if is_text[name]}
    return list(paths), OnDemand.of(paths, functools.partial(_read_client_file, paths, options, text))


def _read_client_file(
    paths: Mapping[str, Path], options: dict[str, Any], text: Collection[str], client: str
) -> dict[str, np.ndarray]:
    from tff_lite.simulation.datasets import tables

    if paths[client].suffix.lower() == ".npz":
        return read_npz(paths[client])
    columns = tables.to_arrays(tables.read_table(paths[client], None, **options))
    return {
        name: np.full(len(column), "", object) if name in text and _is_blank(column) else column
        for name, column in columns.items()
    }


def _is_blank(column: np.ndarray) -> bool:
    return column.dtype.kind == "f" and bool(np.isnan(column).all())


def open_images(
    folder: Path, size: tuple[int, int] | None, grayscale: bool, classes: Sequence[str] | None
) -> tuple[list[str], OnDemand]:
    folders = {client.name: _subfolders(client) for client in _subfolders(folder.absolute())}
    found = sorted({label.name for labels in folders.values() for label in labels})
    numbers = {name: number for number, name in enumerate(found if classes is None else classes)}
    if unknown := set(found) - numbers.keys():
        raise ValueError(f"{folder} has the class {min(unknown)!r}, which is not in `classes`.")
    if not found:
        raise ValueError(f"{folder} has no folders of the form client/class.")
    load = functools.partial(_read_images, folders, numbers, size, grayscale)
    return list(folders), OnDemand.of(folders, load)


def _read_images(
    folders: Mapping[str, list[Path]],
    numbers: Mapping[str, int],
    size: tuple[int, int] | None,
    grayscale: bool,
    client: str,
) -> tuple[np.ndarray, np.ndarray]:
    images: list[np.ndarray] = []
    labels = []
    for folder in folders[client]:
        for path in _data_files(folder, _IMAGE_SUFFIXES, may_be_empty=True):
            images.append(_read_image(path, size, grayscale))
            labels.append(numbers[folder.name])
            if images[-1].shape != images[0].shape:
                raise ValueError(
                    f"{path} is {images[-1].shape[:2]}, others {images[0].shape[:2]}. Set `size`."
                )
    return np.array(images, np.float32), np.array(labels, np.int32)


def _read_image(path: Path, size: tuple[int, int] | None, grayscale: bool) -> np.ndarray:
    from PIL import Image, ImageOps

    with reading(path, "image"), Image.open(path) as file:
        if file.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no known range; load them with `from_function`")
        image = ImageOps.exif_transpose(file)
        is_deep = image.mode.startswith("I;16")  # Converting these to 8 bits would clip them.
        image = image.convert("F" if is_deep else "L" if grayscale else "RGB")
        if size is not None:
            image = image.resize(size[::-1], Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image, np.float32)) / (65535 if is_deep else 255)
    return np.broadcast_to(pixels, (*pixels.shape[:2], 1 if grayscale else 3))


def _entries(folder: Path) -> list[Path]:
    """Without hidden files, notes and what systems leave behind."""
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith((".", "~$", "__MACOSX", "_SUCCESS"))
        and (path.suffix.lower() not in _NOT_DATA or path.is_dir())
    )


def _subfolders(folder: Path) -> list[Path]:
    entries = _entries(folder)
    for path in entries:
        if path.suffix.lower() in _IMAGE_SUFFIXES:
            raise ValueError(f"{path} is outside a class's folder. The layout is client/class/image.")
    return [path for path in entries if path.is_dir()]


def _data_files(folder: Path, suffixes: Sequence[str], may_be_empty: bool = False) -> list[Path]:
    """Refuses other files, as skipping them would drop data silently."""
    entries = _entries(folder)
    for path in entries:
        if not path.name.lower().endswith(tuple(suffixes)):
            raise ValueError(f"{path} is none of {', '.join(suffixes)}. Convert it, or move it away.")
    if not entries and not may_be_empty:
        raise ValueError(f"{folder} has no {', '.join(suffixes)} files.")
    return entries
