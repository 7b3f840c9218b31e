"""Turns a table's raw columns into a model's input, with Keras layers that a saved model can carry."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Literal, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tff_lite.simulation.datasets import statistics, tables
from tff_lite.simulation.datasets.cells import TableError
from tff_lite.simulation.datasets.client_data import ClientData
from tff_lite.simulation.datasets.readers import DropsCaches, trace
from tff_lite.simulation.datasets.splits import is_missing

_CONFIG_VERSION = 1
_MOST_CLASSES = 1000
_FLOAT32_NOISE, _FLOAT64_NOISE = 1e-6, 1e-12  # Spreads, relative to the mean, that rounding drowns.

Scales = Mapping[str, Sequence[float]]


@dataclasses.dataclass(frozen=True)
class TablePreprocessing(DropsCaches):
    """Scaling, imputation and one-hot encoding. Get one from `fit`, or state public statistics yourself.

    The features are the numeric columns as z-scores, then one indicator for each category. A missing
    number becomes the mean; a missing or unknown category sets no indicator.

    Attributes:
        label: The column to predict.
        numeric: Each numeric column's mean and standard deviation.
        categories: Each categorical column's values: all text or all numbers.
        classes: A text label's values, which become 0, 1, 2 and so on. A numeric label stays as it is;
            if it is made of small whole numbers, `fit` lists those from 0 to the largest here.
        by_site: For per-site scaling, `numeric` by client id. Other clients use `numeric`.
        client: With `by_site`, the name of the saved model's input for the client's id.
        is_exact: Whether `fit` computed the statistics from data, so that a private run must refuse them.
    """

    label: str
    numeric: Scales = dataclasses.field(default_factory=dict)
    categories: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    classes: Sequence[Any] | None = None
    by_site: Mapping[str, Scales] = dataclasses.field(default_factory=dict)
    client: str = "client"
    is_exact: bool = False

    def __post_init__(self) -> None:
        if not self.num_features:
            raise TableError(f"There is no column to predict {self.label!r} from.")
        if self.label in self.numeric or self.label in self.categories:
            raise ValueError(f"The label {self.label!r} cannot also be a feature.")
        for scales in self.numeric, *self.by_site.values():
            for name, pair in scales.items():
                if np.shape(pair) != (2,) or not np.isfinite(pair).all() or pair[1] <= 0:
                    raise ValueError(f"{name!r} needs a mean and a positive standard deviation, not {pair}.")
        for name, values in self.categories.items():
            is_text = [isinstance(value, str) for value in values]
            distinct = set(values) if any(is_text) else set(np.array(values, np.float32).tolist())
            if isinstance(values, str) or len(set(is_text)) > 1 or len(distinct) < len(values):
                raise ValueError(
                    f"The categories of {name!r} must be different texts, or numbers that differ in float32 "
                    f"(read long codes as `text`), not {values!r:.200}."
                )

    @classmethod
    def fit(
        cls,
        train: ClientData,
        label: str,
        *,
        categorical: Collection[str] = (),
        exclude: Collection[str] = (),
        scaling: Literal["global", "per_site"] = "global",
        client: str = "client",
        max_categories: int = 100,
        classes_of: ClientData | None = None,
    ) -> Self:
        """Computes the statistics of `train` with federated operators. They are exact, and so not private.

        Args:
            train: The training rows alone, as a dict of columns for each client.
            label: The column to predict.
            categorical: Numeric columns to treat as categories. Text columns always are.
            exclude: Columns that are no features.
            scaling: Whether all clients share means and deviations, or each has its own.
            client: See the class.
            max_categories: A column with more values is refused: it probably holds names or dates.
            classes_of: The data whose labels make `classes`, if `train` may lack a rare one.
        """
        if scaling not in ("global", "per_site"):
            raise ValueError(f"`scaling` must be 'global' or 'per_site', but is {scaling!r}.")
        categorical, exclude = tables.as_names(categorical), tables.as_names(exclude)
        spec = _require_table(train, [label, *categorical, *exclude])
        features = [name for name in spec if name != label and name not in exclude]
        coded = [name for name in features if name in categorical or spec[name].dtype == tf.string]
        numeric = [name for name in features if name not in coded]
        total, sites = statistics.summarize(
            train,
            numeric,
            coded,
            most_values=max_categories + 1,
            by_client=scaling == "per_site",
        )
        categories = dict(zip(coded, total.sorted_values(), strict=True))
        for name, values in categories.items():
            if len(values) > max_categories:
                raise TableError(
                    f"Column {name!r} has over {max_categories} different values, such as {values[0]!r}. "
                    "List it in `exclude` if it holds ids, names or dates, or raise `max_categories`."
                )
        for name, mean, deviation in zip(numeric, total.mean, total.deviations(), strict=True):
            if _FLOAT64_NOISE * abs(mean) < deviation <= _FLOAT32_NOISE * abs(mean):
                raise TableError(
                    f"Column {name!r} varies by only {deviation:.3g} around {mean:.10g}, which float32 "
                    "cannot tell apart. Subtract a constant from it, or list it in `exclude`."
                )
        shared = _scales(total, dict.fromkeys(numeric, (0.0, 1.0)))
        by_site = {str(site): _scales(summary, shared) for site, summary in zip(train, sites, strict=False)}
        return cls(
            label, shared, categories, _classes(classes_of or train, label), by_site, client, is_exact=True
        )

    @property
    def num_features(self) -> int:
        return len(self.numeric) + sum(map(len, self.categories.values()))

    @property
    def text_columns(self) -> list[str]:
        """The columns to read as text, though a small file may hold only digits or nothing in them."""
        known = {**self.categories, self.label: self.classes}
        return [name for name, values in known.items() if values and isinstance(values[0], str)]

    def apply(self, data: ClientData, *, raw: bool = False) -> ClientData:
        """Gives `(x, y)`, where `x` is the features or, if `raw`, the columns that `attach`'s model takes."""
        spec = _require_table(data, [self.label, *self.numeric, *self.categories])
        for name, expected in self._input_specs.items():
            if name in spec and (spec[name].dtype == tf.string) != (expected.dtype == tf.string):
                kind = "text (list it in `text`)" if expected.dtype == tf.string else "numbers"
                raise TableError(f"Column {name!r} must hold {kind}, as the preprocessing expects.")
        examples = data.map_arrays(functools.partial(self._examples, raw), with_id=True)
        examples._pipeline.reader.uses_exact_statistics |= self.is_exact
        return examples

    def to_keras(self) -> keras.Model:
        """Standard layers from a dict of raw columns (NaN or "" where missing) to the features."""
        return self._on_named_columns([], "table_features")

    def attach(self, model: keras.Model) -> keras.Model:
        """`model` behind the preprocessing. Saved, it takes raw columns and loads without tff_lite."""
        return self._on_named_columns([model], f"{model.name}_on_raw_columns")

    def get_config(self) -> dict[str, Any]:
        """The fields and a format version, ready for JSON."""
        return {"version": _CONFIG_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Reads `get_config`'s result, or the same fields written by hand."""
        fields = dict(config)
        if (version := fields.pop("version", _CONFIG_VERSION)) != _CONFIG_VERSION:
            raise ValueError(
                f"The preprocessing has format {version}; this tff_lite reads {_CONFIG_VERSION}."
            )
        try:
            return cls(**fields)
        except (TypeError, AttributeError) as error:
            raise ValueError(f"These are not the fields of a TablePreprocessing: {error}.") from None

    @functools.cached_property
    def _input_specs(self) -> dict[str, tf.TensorSpec]:
        is_text = dict.fromkeys(self.numeric, False)
        is_text |= {name: name in self.text_columns for name, values in self.categories.items() if values}
        if self.by_site and self.numeric:
            is_text[self.client] = True
        return {
            name: tf.TensorSpec([None], tf.string if text else tf.float32) for name, text in is_text.items()
        }

    def _on_named_columns(self, then: list[keras.Model], name: str) -> keras.Model:
        inputs = {
            column: keras.Input((), dtype=spec.dtype.name, name=column.replace("/", "_"))
            for column, spec in self._input_specs.items()
        }
        outputs = list(inputs.values())
        for stage in self._layers(), *then:
            outputs = stage(outputs)
        return keras.Model(inputs, outputs, name=name)

    def _layers(self) -> keras.Model:
        """A model of its own with unnamed inputs, since a column may be called "stack" or "cast"."""
        inputs = {name: keras.Input((), dtype=spec.dtype.name) for name, spec in self._input_specs.items()}
        parts = []
        if self.numeric:
            rows = [self.numeric, *self.by_site.values()]
            table = [[row.get(name, pair) for name, pair in self.numeric.items()] for row in rows]
            mean, deviation = np.moveaxis(np.array(table, np.float32), -1, 0)
            if self.by_site:
                site = keras.layers.StringLookup(vocabulary=list(map(str, self.by_site)))(inputs[self.client])
                mean, deviation = (keras.ops.take(values, site, axis=0) for values in (mean, deviation))
            scaled = (keras.ops.stack([inputs[name] for name in self.numeric], axis=-1) - mean) / deviation
            parts.append(keras.ops.where(keras.ops.isnan(scaled), 0.0, scaled))
        for name, values in self.categories.items():
            if name in self.text_columns:
                codes = keras.layers.StringLookup(vocabulary=list(values))(inputs[name])
                parts.append(keras.ops.one_hot(codes, len(values) + 1)[:, 1:])
            elif values:
                matches = keras.ops.equal(inputs[name][:, None], np.array(values, np.float32))
                parts.append(keras.ops.cast(matches, "float32"))
        features = keras.ops.concatenate(parts, axis=-1)
        return keras.Model(list(inputs.values()), features, name="table_preprocessing")

    @functools.cached_property
    def _features(self) -> Any:
        """Training runs the very layers that are saved, so the two cannot drift apart."""
        layers = self._layers()
        return trace(lambda *columns: layers(list(columns)), *self._input_specs.values())

    def _examples(self, raw: bool, client: Hashable, table: dict[str, np.ndarray]) -> tuple[Any, np.ndarray]:
        labels = self._labels(client, table[self.label])
        table = {**table, self.client: np.full(len(labels), str(client), object)} if self.by_site else table
        specs = self._input_specs.items()
        columns = {name: table[name].astype(spec.dtype.as_numpy_dtype, copy=False) for name, spec in specs}
        if raw:
            return columns, labels
        return self._features(
            *(tf.constant(columns[name], spec.dtype) for name, spec in specs)
        ).numpy(), labels

    def _labels(self, client: Hashable, labels: np.ndarray) -> np.ndarray:
        if missing := is_missing(labels).sum():
            raise TableError(
                f"Client {client!r} has {missing} rows with no {self.label!r}. Fill or drop them."
            )
        if labels.dtype != object:
            if self.label in self.text_columns:
                raise TableError(f"{self.label!r} holds numbers, but its classes are {self.classes}.")
            return labels.astype(np.float32)
        codes = pd.Index([str(name).encode() for name in self.classes or ()], object).get_indexer(labels)
        if (codes < 0).any():
            raise TableError(
                f"Client {client!r} has the {self.label!r} {labels[codes.argmin()].decode()!r}, "
                f"which is not among the known classes: {self.classes}."
            )
        return codes.astype(np.int32)


def _require_table(data: ClientData, columns: Sequence[str]) -> Mapping[str, tf.TensorSpec]:
    spec = data.element_spec
    if not isinstance(spec, Mapping) or any(getattr(leaf, "shape", None) != () for leaf in spec.values()):
        raise TypeError(f"Expected a dict of columns for each client, not yet batched, but got {data}.")
    tables.require_columns("The data", spec, columns)
    return spec


def _scales(summary: statistics.Summary, fallback: Scales) -> Scales:
    """A column without values, or without spread, takes what it lacks from `fallback`."""
    scales = {}
    moments = zip(summary.count, summary.mean, summary.deviations().tolist(), strict=True)
    for (name, default), (count, mean, deviation) in zip(fallback.items(), moments, strict=True):
        is_constant = deviation <= _FLOAT32_NOISE * abs(mean)
        scales[name] = [float(mean) if count else default[0], default[1] if is_constant else deviation]
    return scales


def _classes(data: ClientData, label: str) -> list[Any] | None:
    total, _ = statistics.summarize(data, [], [label], most_values=_MOST_CLASSES + 1, by_client=False)
    [values] = total.sorted_values()
    if not values:
        raise TableError(f"No row has a {label!r}.")
    if not isinstance(values[0], str):
        is_class = all(value % 1 == 0 and 0 <= value < _MOST_CLASSES for value in values)
        return list(range(int(values[-1]) + 1)) if is_class else None
    if len(values) > _MOST_CLASSES:
        raise TableError(f"The label {label!r} is text with over {_MOST_CLASSES:,} different values.")
    return values
