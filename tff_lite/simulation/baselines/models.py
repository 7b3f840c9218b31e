"""The models of McMahan et al. (2017) and Reddi et al. (2021). Classifiers of images end in a softmax."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

_BLOCKS_BY_DEPTH = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def two_layer_network(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    hidden = [layers.Flatten(), layers.Dense(200, "relu"), layers.Dense(200, "relu")]
    return _classifier("two_layer_network", input_shape, hidden, num_classes)


def cnn(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    hidden = []
    for filters in 32, 64:
        hidden += [layers.Conv2D(filters, 5, padding="same", activation="relu"), layers.MaxPooling2D()]
    return _classifier(
        "cnn", input_shape, [*hidden, layers.Flatten(), layers.Dense(512, "relu")], num_classes
    )


def cnn_with_dropout(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    hidden = [layers.Conv2D(filters, 3, activation="relu") for filters in (32, 64)]
    hidden += [layers.MaxPooling2D(), layers.Dropout(0.25), layers.Flatten()]
    hidden += [layers.Dense(128, "relu"), layers.Dropout(0.5)]
    return _classifier("cnn_with_dropout", input_shape, hidden, num_classes)


def autoencoder(width: int = 784) -> keras.Model:
    encoder = [*(layers.Dense(units, "sigmoid") for units in (1000, 500, 250)), layers.Dense(30)]
    decoder = [layers.Dense(units, "sigmoid") for units in (250, 500, 1000, width)]
    return keras.Sequential([keras.Input((width,)), *encoder, *decoder], name="autoencoder")


def character_lstm(vocabulary_size: int, sequence_length: int) -> keras.Model:
    """Gives the logits of the next token at every position."""
    tokens = keras.Input((sequence_length,), dtype="int32")
    recurrent = [layers.LSTM(256, return_sequences=True, kernel_initializer="he_normal") for _ in range(2)]
    stack = [tokens, layers.Embedding(vocabulary_size, 8), *recurrent, layers.Dense(vocabulary_size)]
    return keras.Sequential(stack, name="character_lstm")


def resnet(input_shape: Sequence[int], num_classes: int, depth: int = 18) -> keras.Model:
    """A pre-activation ResNet. It normalizes in groups, as batch statistics differ between clients."""
    if depth not in _BLOCKS_BY_DEPTH:
        raise ValueError(f"`depth` must be one of {list(_BLOCKS_BY_DEPTH)}, but is {depth}.")
    images = keras.Input(tuple(input_shape))
    x = layers.MaxPooling2D(3, 2, "same")(_normalize(_convolve(images, 64, 7, 2)))
    for stage, blocks in enumerate(_BLOCKS_BY_DEPTH[depth]):
        width = 64 * 2**stage
        shapes = [(width, 3), (width, 3)] if depth < 50 else [(width, 1), (width, 3), (4 * width, 1)]
        for block in range(blocks):
            stride, residual = 2 if stage and not block else 1, x
            for position, (filters, size) in enumerate(shapes):
                residual = _normalize(residual) if stage or block or position else residual
                residual = _convolve(residual, filters, size, 1 if position else stride)
            x = residual + (x if x.shape == residual.shape else _convolve(x, residual.shape[-1], 1, stride))
    pooled = layers.GlobalAveragePooling2D()(_normalize(x))
    return keras.Model(images, layers.Dense(num_classes, "softmax")(pooled), name=f"resnet{depth}")


def _convolve(x: Any, filters: int, size: int, stride: int) -> Any:
    options = {"kernel_initializer": "he_normal", "kernel_regularizer": keras.regularizers.L2(1e-4)}
    return layers.Conv2D(filters, size, stride, "same", use_bias=False, **options)(x)


def _normalize(x: Any) -> Any:
    return layers.ReLU()(layers.GroupNormalization(groups=2)(x))


def _classifier(name: str, input_shape: Sequence[int], hidden: list[Any], num_classes: int) -> keras.Model:
    return keras.Sequential(
        [keras.Input(tuple(input_shape)), *hidden, layers.Dense(num_classes, "softmax")], name=name
    )
