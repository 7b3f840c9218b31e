"""Which weights the clients share, and which each keeps for itself."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tff_lite.aggregators.factory import mapped
from tff_lite.aggregators.tensors import cast_to, zeros_of
from tff_lite.frontend import Value, federated_eval, federated_load, tf_computation
from tff_lite.learning.models import Model, ModelWeights
from tff_lite.learning.templates.finalizers import either
from tff_lite.types import SERVER, infer_type


class WeightSplit:
    """Splits a model's weights at `local_layers`.

    Attributes:
        local: The positions of the weights that stay at the client.
        trainable: The positions of the trainable weights that are aggregated.
        statistics: The positions, among the non-trainable weights, of the statistics that are aggregated.
    """

    def __init__(self, model: Model, local_layers: Any) -> None:
        weights = model.initial_weights
        self.type, self._paths = infer_type(weights), model.weight_paths
        self.specs = weights.map(lambda weight: tf.TensorSpec(weight.shape, weight.dtype))
        self.local = model.select_weights(() if local_layers is None else local_layers)
        self.trainable = tuple(i for i in range(len(weights.trainable)) if i not in self.local.trainable)
        self.statistics = tuple(i for i in model.statistics if i not in self.local.non_trainable)
        if self.local.trainable and not self.trainable:
            raise ValueError("`local_layers` covers every trainable weight, which leaves nothing to share.")

    def sent(self, per_trainable: Sequence[Any]) -> tuple[Any, ...]:
        """Leaves out the entries of local weights."""
        return tuple(per_trainable[i] for i in self.trainable)

    def kept(self, weights: ModelWeights) -> Any:
        """A client's row in the table of local layers. Its keys say where each weight belongs."""
        if not self.local.flat:
            return ()
        pairs = ((kind, i) for kind, positions in self.local._asdict().items() for i in positions)
        own = {f"{kind}_{i}": getattr(weights, kind)[i] for kind, i in pairs}
        return OrderedDict(stored=tf.constant(True), **own)

    def statistics_update(self, start: ModelWeights, end: ModelWeights) -> tuple[tf.Tensor, ...]:
        moved = (start.non_trainable[i] - end.non_trainable[i] for i in self.statistics)
        return tuple(delta if delta.dtype.is_floating else tf.cast(delta, tf.float32) for delta in moved)

    def moved(self, non_trainable: Sequence[tf.Tensor], update: Sequence[tf.Tensor]) -> tuple[Any, ...]:
        """Applies an aggregate of `statistics_update`."""
        result = list(non_trainable)
        for i, delta in zip(self.statistics, update, strict=True):
            result[i] -= cast_to(delta, result[i].dtype)
            if "variance" in self._paths.non_trainable[i].rpartition("/")[2]:
                result[i] = tf.maximum(result[i], 0)  # Noise can make it negative, and every prediction NaN.
        return tuple(result)


def with_row(weights: ModelWeights, row: Mapping[str, Any]) -> ModelWeights:
    """Puts a client's local layers in their places."""
    return ModelWeights(
        *(
            tuple(row.get(f"{kind}_{i}", weight) for i, weight in enumerate(group))
            for kind, group in zip(ModelWeights._fields, weights, strict=True)
        )
    )


def with_local_layers(weights: Value, table: Value) -> Value:
    """Each client's own model. One that is not in the table, which may be `()`, has the server's."""
    if not is_table(table):
        return weights
    row_type = table.type_signature.member.member  # type: ignore[attr-defined]
    rows = federated_load(table, federated_eval(tf_computation(lambda: zeros_of(row_type)), SERVER))
    return mapped(lambda sent, row: either(row["stored"], with_row(sent, row), sent), weights, rows)


def is_table(value: Value) -> bool:
    return bool(value.type_signature.leaf_types)
