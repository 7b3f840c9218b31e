"""TFF's classes and helpers for client data, on top of `ClientData`."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_lite.program.files import PathLike
from tff_lite.simulation.datasets.client_data import ClientData
from tff_lite.simulation.datasets.readers import OnDemand
from tff_lite.simulation.datasets.sqlite import Database


class _Wrapper(ClientData):
    def __init__(self, data: ClientData) -> None:
        super().__init__(data.client_ids, data._pipeline)


class TestClientData(_Wrapper):
    """`ClientData.from_arrays`, with the clients sorted."""

    __test__ = False  # Or pytest would collect it.

    def __init__(self, tensor_slices_dict: Mapping[str, Any]) -> None:
        data = ClientData.from_arrays(tensor_slices_dict)
        super().__init__(data.select(sorted(data)))


class SqlClientData(ClientData):
    """Serialized `tf.train.Example`s of one split, or of all. `ClientData.from_sqlite` also parses them."""

    def __init__(self, database_filepath: PathLike, split_name: str | None = None) -> None:
        database = Database(Path(database_filepath), split_name)
        reader = OnDemand(tf.TensorSpec((), tf.string), database.protos, database.counts)
        super().__init__(sorted(database.counts), reader)


def load_and_parse_sql_client_data(
    database_filepath: PathLike, element_spec: Any, split_name: str | None = None
) -> ClientData:
    """`ClientData.from_sqlite`, except that no `split_name` means all splits together."""
    database = Database(Path(database_filepath), split_name)
    return ClientData(sorted(database.counts), database.reader(element_spec))


class FilePerUserClientData(_Wrapper):
    """Calls the traceable `dataset_fn` with the path of a client's file, as a string tensor."""

    def __init__(
        self, client_ids_to_files: Mapping[str, PathLike], dataset_fn: Callable[[tf.Tensor], tf.data.Dataset]
    ) -> None:
        ids = sorted(client_ids_to_files)
        names, paths = list(map(str, ids)), [str(client_ids_to_files[client]) for client in ids]

        def read(client_id: tf.Tensor) -> tf.data.Dataset:
            return dataset_fn(tf.boolean_mask(paths, tf.equal(names, client_id))[0])

        super().__init__(ClientData.from_clients_and_tf_fn(ids, read))


class TransformingClientData(_Wrapper):
    """Makes several clients of each base client, and maps their examples.

    Args:
        base_client_data: The clients to start from.
        make_transform_fn: From a new client's id, as a string tensor, to the function for its examples.
        expand_client_id: From a base id to a list of new ids.
        reduce_client_id: From a new id back to its base id, as string tensors.
    """

    def __init__(
        self,
        base_client_data: ClientData,
        make_transform_fn: Callable[[tf.Tensor], Callable[..., Any]],
        expand_client_id: Callable[[str], list[str]] | None = None,
        reduce_client_id: Callable[[tf.Tensor], tf.Tensor] | None = None,
    ) -> None:
        if (expand_client_id is None) != (reduce_client_id is None):
            raise ValueError("Give both `expand_client_id` and `reduce_client_id`, or neither.")

        def read(client_id: tf.Tensor) -> tf.data.Dataset:
            base_id = reduce_client_id(client_id) if reduce_client_id else client_id
            return base_client_data.serializable_dataset_fn(base_id).map(make_transform_fn(client_id))

        ids = base_client_data.client_ids
        if expand_client_id:
            ids = sorted(itertools.chain.from_iterable(map(expand_client_id, ids)))
        super().__init__(ClientData.from_clients_and_tf_fn(ids, read))


def build_dataset_mixture(
    a: tf.data.Dataset, b: tf.data.Dataset, mixture_probability: float, op_seed: int | None = None
) -> tf.data.Dataset:
    """Steps through both, and yields `b`'s element with `mixture_probability` and otherwise `a`'s."""

    def choose(from_a: Any, from_b: Any, seed: tf.Tensor) -> Any:
        takes_b = tf.random.stateless_uniform((), seed) < mixture_probability
        return tf.cond(takes_b, lambda: from_b, lambda: from_a)

    return tf.data.Dataset.zip(a, b, tf.data.Dataset.random(op_seed).batch(2)).map(choose)


def build_single_label_dataset(
    dataset: tf.data.Dataset, label_key: Any, desired_label: Any
) -> tf.data.Dataset:
    """Keeps the examples whose `label_key` is `desired_label`."""
    return dataset.filter(lambda *parts: (parts if len(parts) > 1 else parts[0])[label_key] == desired_label)


def build_synthethic_iid_datasets(
    client_data: ClientData, client_dataset_size: int, shuffle_buffer_size: int = 10_000
) -> Iterator[tf.data.Dataset]:
    """Yields, without end, datasets of examples drawn from all clients. The spelling is TFF's."""
    examples = client_data.create_tf_dataset_from_all_clients().shuffle(shuffle_buffer_size).repeat()
    return map(tf.data.Dataset.from_tensor_slices, examples.batch(client_dataset_size))
