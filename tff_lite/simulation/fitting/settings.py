"""Describing a run's settings in JSON's types, to tell whether a resumed run is the same one."""

import enum
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tff_lite.frontend import ConcreteComputation
from tff_lite.ir.nodes import CompiledComputation
from tff_lite.ir.traversal import walk
from tff_lite.types import Type

_DEEPEST = 24
_SETTINGS_MODULES = ("tff_lite.aggregators", "tensorflow_model_optimization")
_UNSTABLE_KEYS = ("name", "shared_object_id", "function", "jit_compile")  # They differ from build to build.


def describe_model(model: keras.Model) -> dict[str, Any]:
    """Layers, weights' shapes and what `compile` was given; not the weights, which a checkpoint replaces."""
    layers = [layer for layer in model._flatten_layers() if not isinstance(layer, keras.Model)]
    compiled = model._compile_config.config
    return {
        "model": {
            "weights": [
                f"{weight.shape} {'trainable' if weight.trainable else 'frozen'}" for weight in model.weights
            ],
            "layers": layers,
            "dtypes": [layer.dtype_policy.name for layer in layers],
        },
        "optimizer": model.optimizer,
        **{name: compiled.get(name) for name in ("loss", "loss_weights", "metrics", "weighted_metrics")},
    }


def describe(value: Any, within: tuple[Any, ...] = ()) -> Any:
    """An object is its class and configuration. A function is its name, constants and closure."""
    inner = functools.partial(describe, within=(*within, value))
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | np.number):
        return float(value) if np.isfinite(value) else str(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()[:16]
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, type) or inspect.ismodule(value):
        return value.__name__
    if len(within) > _DEEPEST or any(value is outer for outer in within):
        return type(value).__name__
    if isinstance(value, Mapping):
        return _fields(value, inner)
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.isfunction(value):
        closed = [*value.__code__.co_consts, *inspect.getclosurevars(value).nonlocals.values()]
        return {"kind": value.__qualname__, "uses": [inner(item) for item in closed if _is_setting(item)]}
    if isinstance(value, ConcreteComputation):
        return _constants(value)
    if isinstance(value, Type):
        return str(value)
    return {"kind": type(value).__name__, **_fields(_configuration(value), inner)}


def _fields(fields: Mapping[Any, Any], inner: Callable[[Any], Any]) -> dict[str, Any]:
    return {str(key).lstrip("_"): inner(item) for key, item in fields.items() if key not in _UNSTABLE_KEYS}


def _is_setting(item: Any) -> bool:
    """Of the rest of a closure, much is data or changes as a run goes."""
    parts = item if isinstance(item, list | tuple) else [item]
    is_ours = any(type(part).__module__.startswith(_SETTINGS_MODULES) for part in parts)
    return is_ours or isinstance(item, int | float) or inspect.isfunction(item)


def _constants(computation: ConcreteComputation) -> list[str]:
    """Tracing has left its settings, such as a target quantile, among the graphs' constants."""
    graphs: list[Any] = [
        node.graph for node in walk(computation.node) if isinstance(node, CompiledComputation)
    ]
    operations = (op for graph in graphs for op in graph.function.graph.get_operations())
    tensors = (op.get_attr("value") for op in operations if op.type == "Const")
    return sorted(
        {f"{number:.6g}" for tensor in tensors for number in (*tensor.float_val, *tensor.double_val)}
    )


def _configuration(value: Any) -> Mapping[str, Any]:
    if not hasattr(value, "get_config"):
        return getattr(value, "__dict__", {})
    try:
        return value.get_config()
    except NotImplementedError:  # A user's layer or schedule need not be serializable.
        return {
            name: item
            for name, item in vars(value).items()
            if isinstance(item, int | float) and name[0] != "_"
        }


def first_difference(old: Any, new: Any, name: str = "") -> tuple[str, Any, Any] | None:
    """The name of a setting that differs, with its old and new values."""
    if isinstance(old, dict) and isinstance(new, dict):
        parts = [(old.get(key), new.get(key), f"{name}.{key}".lstrip(".")) for key in new | old]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        parts = [(a, b, f"{name}[{i}]") for i, (a, b) in enumerate(zip(old, new, strict=True))]
    else:
        return None if old == new else (name, old, new)
    return next(filter(None, (first_difference(*part) for part in parts)), None)
