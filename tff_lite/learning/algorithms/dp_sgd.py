"""DP-SGD (Abadi et al. 2016) inside each client, which protects single records and not whole clients."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import tensorflow as tf

from tff_lite.aggregators.checks import checked_integer, checked_number
from tff_lite.aggregators.privacy.accounting import PrivacyAccounting, noise_multiplier_for
from tff_lite.aggregators.randomness import Keys, client_keys, first_key, subkey
from tff_lite.frontend import Value, tf_computation
from tff_lite.learning.algorithms.assembly import assemble, mean_or
from tff_lite.learning.templates import (
    LearningProcess,
    LocalTraining,
    Outcome,
    Progress,
    TrainingOptions,
    Visit,
)
from tff_lite.learning.templates.local_training import Tensors, step_seed
from tff_lite.learning.templates.per_example import clipped_sum
from tff_lite.learning.templates.records import all_records, refuse_repeats
from tff_lite.types import ClientStates

_NO_RECORDS_YET = np.int64(2**62)
_RECORD_STRIDE = (0, 1_000_003)  # Keeps records' dropout seeds apart from those of later rounds.


class PrivateTraining(LocalTraining):
    """`shared` gives each round's noise key. A client's `memory` is what its epsilon is computed from."""

    releases_metrics = False  # A loss or an accuracy would leave the client with no noise.
    remembers_when_left_out = True

    def __init__(
        self,
        model_fn: Any,
        optimizer_fn: Any,
        *,
        noise_multiplier: float,
        clip: float,
        batch_size: int,
        epochs: float,
        noise_seed: int | None,
        allow_duplicates: bool,
        **options: Any,
    ) -> None:
        super().__init__(model_fn, optimizer_fn, **options)
        self._noise = checked_number(noise_multiplier, "noise_multiplier", low_allowed=True)
        self._clip, self._epochs = checked_number(clip, "clip", 1e-15, 1e15), checked_number(epochs, "epochs")
        self._batch_size = checked_integer(batch_size, "batch_size", 1)
        self._noise_key = None if noise_seed is None else first_key(noise_seed, "record noise")
        self._keys, self._allow_duplicates = Keys(noise_seed, "record noise"), allow_duplicates
        if statistics := [self.model.weight_paths.non_trainable[i] for i in self.model.statistics]:
            raise ValueError(
                f"Training would compute {statistics} from the records, with no noise. Replace "
                "BatchNormalization with GroupNormalization, or freeze it with `trainable = False`."
            )

    def first_memory(self) -> Any:
        return OrderedDict(
            steps=np.int64(0),
            fewest_records=_NO_RECORDS_YET,
            largest_batch=np.int64(0),
            noise=np.float64("inf"),
        )

    def first_shared(self) -> Any:
        return () if self._noise_key is None else self._noise_key

    def send(self, shared: Value) -> tuple[Value, Value]:
        shared, key = self._keys.next(shared)
        return shared, client_keys(key)

    def run(self, visit: Value, data: Value) -> Value:
        return tf_computation(self._train)(visit, all_records(data))

    def _train(self, visit: Visit, records: Any) -> Progress:
        if not self._allow_duplicates:
            records = refuse_repeats(records)
        size = tf.shape(tf.nest.flatten(records)[0], tf.int64)[0]
        expected = tf.cast(tf.minimum(size, self._batch_size), tf.float64)
        rate = expected / tf.cast(size, tf.float64)
        steps = tf.cast(
            tf.math.ceil(self._epochs * tf.math.divide_no_nan(tf.cast(size, tf.float64), expected)), tf.int64
        )

        def step(progress: Progress) -> tuple[Progress]:
            key = step_seed(visit.shared, progress.num_steps)
            draws = tf.random.stateless_uniform([size], subkey(key, "sample"), dtype=tf.float64)
            chosen = tf.reshape(tf.where(draws < rate), [-1])
            # Few models can take an empty batch, so that has one record, whose share is 0.
            count = tf.size(chosen)
            chosen = tf.pad(chosen, [[0, tf.maximum(1 - count, 0)]])
            shares = tf.fill(tf.shape(chosen), tf.cast(count > 0, tf.float32) / tf.cast(expected, tf.float32))
            gradients = self._noisy_gradients(progress, records, chosen, shares, expected, key)
            stepped = self.descend(progress, gradients, expected, ())
            return (stepped._replace(num_steps=progress.num_steps + 1),)

        start = tf.nest.map_structure(tf.convert_to_tensor, self.start(visit)[0]._replace(num_examples=size))
        return tf.while_loop(
            lambda progress: progress.num_steps < steps, step, (start,), parallel_iterations=1
        )[0]

    def _noisy_gradients(
        self, progress: Progress, records: Any, chosen: Any, shares: Any, expected: Any, key: tf.Tensor
    ) -> Tensors:
        weights = progress.weights
        sums, fixed = clipped_sum(
            lambda trainable, *example: self.gradients(weights._replace(trainable=trainable), *example)[0],
            weights.trainable,
            tf.nest.map_structure(lambda column: tf.gather(column, chosen), records),
            subkey(key, "layers") + tf.expand_dims(chosen, 1) * _RECORD_STRIDE,
            shares,
            self._clip,
        )
        stddev = self._noise * self._clip / tf.cast(expected, tf.float32)
        return tuple(
            unclipped
            if total is None
            else tf.add_n(
                [total, _gaussian(total, stddev, subkey(key, i)), *([] if unclipped is None else [unclipped])]
            )
            for i, (total, unclipped) in enumerate(zip(sums, fixed, strict=True))
        )

    def finish(self, visit: Visit, end: Progress) -> Outcome:
        """If a client's size or the noise changes between rounds, all its steps count as the worst."""
        spent, size = visit.memory, end.num_examples
        memory = OrderedDict(
            steps=spent["steps"] + end.num_steps,
            fewest_records=tf.minimum(spent["fewest_records"], tf.where(size > 0, size, _NO_RECORDS_YET)),
            largest_batch=tf.maximum(spent["largest_batch"], self._batch_size),
            noise=tf.minimum(spent["noise"], self._noise),
        )
        return super().finish(visit, end)._replace(memory=memory)


def _gaussian(like: tf.Tensor, stddev: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Box-Muller on whole tensors: twice as fast as TensorFlow's, and out to 6.6 deviations, not 5.7."""
    size = like.shape.num_elements()
    bits = tf.random.stateless_uniform([2, math.ceil(size / 2)], key, None, None, tf.int32)
    first, second = (tf.cast(half, tf.float32) for half in tf.unstack(bits))
    radius = tf.sqrt(tf.abs(tf.math.log((tf.abs(first) + 0.5) * 2.0**-31))) * (stddev * math.sqrt(2))
    angle = second * (math.pi * 2.0**-31)
    noise = tf.concat([radius * tf.sin(angle), radius * tf.cos(angle)], 0)
    return tf.cast(tf.reshape(tf.slice(noise, [0], [size]), like.shape), like.dtype)


def build_dp_sgd(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    noise_multiplier: float,
    clip: float,
    batch_size: int,
    epochs: float = 1,
    noise_seed: int | None = None,
    allow_duplicates: bool = False,
    model_distributor: Any = None,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
    **options: Unpack[TrainingOptions],
) -> LearningProcess:
    """FedAvg in which all that leaves a client, but its number of records, is private for each record.

    A client draws its own batches, by the Poisson sampling that the accounting assumes. So give it each
    record once, batched in any way. Read what each has spent with `dp_sgd_epsilons`. Clients need ids,
    and count by their records, or equally if `model_aggregator` is unweighted.

    Args:
        noise_multiplier: The noise on a batch's sum of gradients has a deviation of this times `clip`.
        clip: The L2 norm to which each record's gradient is cut.
        batch_size: Each record joins each batch with probability `batch_size / records`.
        epochs: A client takes `ceil(epochs * records / batch_size)` steps each round.
        noise_seed: Makes the noise and the batches repeat, and so not private against anyone who knows it.
        allow_duplicates: Accepts data in which many rows are equal, because they are different people's.
        metrics_aggregator: Refused: the training metrics are only `num_examples` and `num_batches`.
    """
    if metrics_aggregator is not None:
        raise ValueError("DP-SGD releases no training metrics, so it takes no `metrics_aggregator`.")
    training = PrivateTraining(
        model_fn,
        client_optimizer_fn,
        noise_multiplier=noise_multiplier,
        clip=clip,
        batch_size=batch_size,
        epochs=epochs,
        noise_seed=noise_seed,
        allow_duplicates=allow_duplicates,
        **options,
    )
    return assemble(training, server_optimizer_fn, model_distributor, mean_or(model_aggregator), None)


def dp_sgd_epsilons(state: Any, delta: float = 1e-5) -> dict[str, float]:
    """The epsilon that each client's records have spent so far, by id, from `build_dp_sgd`'s state."""
    work = getattr(state, "client_work", None)
    table = work.get("memory") if isinstance(work, Mapping) else None
    if not isinstance(table, ClientStates) or not hasattr(table.type_signature.member, "fewest_records"):
        raise TypeError("`state` must be the state of a process from build_dp_sgd.")
    return {client_id: _epsilon(delta=delta, **table[client_id]) for client_id in table}


def _epsilon(steps: int, fewest_records: int, largest_batch: int, noise: float, delta: float) -> float:
    accounting = PrivacyAccounting(float(noise), int(min(largest_batch, fewest_records)))
    return accounting.epsilon(rounds=int(steps), population=int(fewest_records), delta=delta)


def dp_sgd_noise_multiplier(
    epsilon: float,
    *,
    delta: float,
    rounds: int,
    num_records: Iterable[int],
    batch_size: int,
    epochs: float = 1,
) -> float:
    """The least noise that keeps clients of the sizes `num_records` within budget if they miss no round."""
    checked_integer(batch_size, "batch_size", 1)
    sizes = sorted({checked_integer(size, "num_records", 0) for size in num_records} - {0})
    if not sizes:
        raise ValueError("`num_records` must hold the size of at least one client that has records.")
    noise = 0.0
    for size in sizes:  # The smallest nearly always needs the most.
        expected = min(size, batch_size)
        run: dict[str, Any] = {
            "rounds": rounds * math.ceil(epochs * (size / expected)),
            "population": size,
            "delta": delta,
        }
        if PrivacyAccounting(noise, expected).epsilon(**run) > epsilon:
            noise = noise_multiplier_for(epsilon, clients_per_round=expected, **run)
    return noise
