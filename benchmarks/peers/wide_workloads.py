"""Eight further kinds of work, on generated data. Keras 2 and Keras 3 build the same models from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from workloads import Examples, Workload

CLASSES = 10
IMAGE = (32, 32, 3)
TOKENS, ROWS, LENGTH = 1_000, 100_000, 32


def resnet(keras: Any) -> Any:
    """ResNet-8."""
    nn = keras.layers

    def convolved(x: Any, filters: int, size: int = 3, stride: int = 1) -> Any:
        return nn.BatchNormalization()(nn.Conv2D(filters, size, stride, "same", use_bias=False)(x))

    images = keras.Input(IMAGE)
    x = nn.ReLU()(convolved(images, 16))
    for filters, stride in (16, 1), (32, 2), (64, 2):
        shortcut = x if stride == 1 else convolved(x, filters, 1, stride)
        x = convolved(nn.ReLU()(convolved(x, filters, 3, stride)), filters)
        x = nn.ReLU()(nn.Add()([x, shortcut]))
    return keras.Model(images, nn.Dense(CLASSES)(nn.GlobalAveragePooling2D()(x)))


def transformer(keras: Any) -> Any:
    nn = keras.layers
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = nn.Embedding(TOKENS, 64)(tokens)
    for _ in range(2):
        attended = nn.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True)
        x = nn.LayerNormalization()(nn.Add()([x, nn.Dropout(0.1)(attended)]))
        x = nn.LayerNormalization()(nn.Add()([x, nn.Dense(64)(nn.Dense(256, "relu")(x))]))
    return keras.Model(tokens, nn.Dense(CLASSES)(nn.GlobalAveragePooling1D()(x)))


def gru(keras: Any) -> Any:
    nn = keras.layers
    tokens = keras.Input((LENGTH,), dtype="int32")
    return keras.Sequential([tokens, nn.Embedding(TOKENS, 32), nn.GRU(128), nn.Dense(CLASSES)])


def embedding(keras: Any) -> Any:
    nn = keras.layers
    bag = keras.Input((LENGTH,), dtype="int32"), nn.Embedding(ROWS, 64), nn.GlobalAveragePooling1D()
    return keras.Sequential([*bag, nn.Dense(64, "relu"), nn.Dense(CLASSES)])


def frozen(keras: Any) -> Any:
    nn = keras.layers
    backbone = keras.Sequential([keras.Input(IMAGE)])
    for filters in 32, 64, 128, 256:
        for layer in nn.Conv2D(filters, 3, padding="same"), nn.BatchNormalization(), nn.ReLU():
            backbone.add(layer)
        backbone.add(nn.MaxPooling2D())
    backbone.trainable = False
    return keras.Sequential([keras.Input(IMAGE), backbone, nn.Flatten(), nn.Dense(CLASSES)])


def dense(features: int, *widths: int) -> Any:
    def build(keras: Any) -> Any:
        hidden = [keras.layers.Dense(width, "relu") for width in widths]
        return keras.Sequential([keras.Input((features,)), *hidden, keras.layers.Dense(CLASSES)])

    return build


def generated(sizes: Sequence[int], shape: Sequence[int], tokens: int) -> tuple[list[Examples], Examples]:
    """Numbers, or ids below `tokens`, that depend on the label. The last client is the test set."""
    rng = np.random.default_rng(0)
    total = sum(sizes) + 64
    y = rng.integers(CLASSES, size=total, dtype=np.int32)
    if tokens:
        x = rng.integers(tokens // CLASSES, size=(total, *shape), dtype=np.int32) * CLASSES + y[:, None]
    else:
        x = rng.standard_normal((total, *shape), np.float32)
        x += rng.standard_normal((CLASSES, shape[-1]), np.float32)[y].reshape(
            total, *[1] * len(shape[1:]), -1
        )
    cuts = np.cumsum(sizes)
    *clients, test = zip(np.split(x, cuts), np.split(y, cuts), strict=True)
    return clients, test


def at_scale(scale: int) -> dict[str, Workload]:
    """Every client takes part in every round; `scale` multiplies their number."""

    def workload(model: Any, sizes: list[int], shape: Any, tokens: int = 0, rounds: int = 5) -> Workload:
        sizes = sizes * scale
        return Workload(
            model,
            lambda: generated(sizes, shape, tokens),
            cohort=len(sizes),
            batch=16,
            learning_rate=0.05,
            rounds=rounds if scale == 1 else 3,
            evaluations=0 if scale > 1 else 1 if len(sizes) > 10 else 3,
        )

    return {
        "resnet": workload(resnet, [48] * 8, IMAGE),
        "transformer": workload(transformer, [96] * 8, [LENGTH], TOKENS),
        "gru": workload(gru, [128] * 8, [LENGTH], TOKENS),
        "embedding": workload(embedding, [64] * 8, [LENGTH], ROWS),
        "frozen": workload(frozen, [96] * 8, IMAGE),
        "skewed": workload(dense(128, 128), np.geomspace(10, 10_000, 20).round().astype(int).tolist(), [128]),
        "myriad": workload(dense(32), [8] * 10_000, [32], rounds=3),
        "large": workload(dense(2048, 4096, 4096), [32] * 4, [2048], rounds=4),
    }
