"""Next-character prediction on Shakespeare's plays."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tff_lite.program.files import PathLike
from tff_lite.simulation.baselines import models
from tff_lite.simulation.baselines.tasks import BaselineTask, ClientSpec, Preprocessing, build_task
from tff_lite.simulation.datasets import shakespeare
from tff_lite.simulation.datasets.client_data import whole_number

DEFAULT_SEQUENCE_LENGTH = 80
# In TFF's order, so that tokens and weights carry over. They are numbered from 1; 0 is padding.
CHARACTERS = b"dhlptx@DHLPTX $(,048cgkoswCGKOSW[_#'/37;?bfjnrvzBFJNRVZ\"&*.26:\naeimquyAEIMQUY]!%)-159\r"
UNKNOWN, START, END, VOCAB_LENGTH = range(len(CHARACTERS) + 1, len(CHARACTERS) + 5)

_TOKEN_OF_BYTE = np.array([CHARACTERS.find(byte) + 1 or UNKNOWN for byte in range(256)], np.int32)


class CharacterAccuracy(keras.metrics.Mean):
    """Accuracy on real characters: padding, marks and unknown characters do not count."""

    def __init__(self, name: str = "accuracy", dtype: Any = None) -> None:
        super().__init__(name, dtype)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        tokens = tf.cast(y_true, tf.int64)
        weights = tf.cast((tokens > 0) & (tokens < UNKNOWN), self.dtype)
        if sample_weight is not None:
            weights *= tf.reshape(tf.cast(sample_weight, self.dtype), (tf.shape(tokens)[0], -1))
        super().update_state(tf.cast(tf.argmax(y_pred, -1) == tokens, self.dtype), weights)


def create_character_prediction_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    sequence_length: int = DEFAULT_SEQUENCE_LENGTH,
    cache_dir: PathLike | None = None,
    use_synthetic_data: bool = False,
) -> BaselineTask:
    """A two-layer LSTM on snippets, which are marked at both ends, padded and cut into sequences."""
    tokenize = functools.partial(_tokenize, whole_number("sequence_length", sequence_length, 1) + 1)
    stand_in = shakespeare.get_synthetic()
    return build_task(
        (stand_in, stand_in) if use_synthetic_data else shakespeare.load_data(cache_dir),
        Preprocessing(train_client_spec, tokenize),
        eval_client_spec,
        model=lambda: models.character_lstm(VOCAB_LENGTH, sequence_length),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
        metric=CharacterAccuracy,
        learning_rate=1.0,
    )


def _tokenize(width: int, examples: Any) -> tuple[tf.Tensor, tf.Tensor]:
    snippets = tf.convert_to_tensor(examples["snippets"], tf.string)
    text = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(snippets), tf.uint8), tf.int32)
    lengths = tf.strings.length(snippets)
    padded = (lengths + 2 + width - 1) // width * width
    starts = tf.cumsum(padded, exclusive=True)
    places = tf.range(tf.size(text)) + tf.repeat(starts + 1 - tf.cumsum(lengths, exclusive=True), lengths)
    marks = tf.ones_like(starts)
    tokens = tf.math.unsorted_segment_sum(
        tf.concat([tf.gather(_TOKEN_OF_BYTE, text), START * marks, END * marks], 0),
        tf.concat([places, starts, starts + 1 + lengths], 0),
        tf.reduce_sum(padded),
    )
    sequences = tf.reshape(tokens, (-1, width))
    return sequences[:, :-1], sequences[:, 1:]
