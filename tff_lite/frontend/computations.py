"""Computations: Python functions traced into the IR, and what happens when one is called."""

import abc
import functools
import inspect
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import tensorflow as tf

from tff_lite import ir, types
from tff_lite.compiler import Plan, compile_plan
from tff_lite.compiler.fusion import Scope
from tff_lite.frontend.contexts import current_context
from tff_lite.frontend.values import Value, bind, open_block, pointing_at_user, to_value
from tff_lite.local.graph_sequences import from_user_value, to_user_value
from tff_lite.types import FunctionType, Struct, StructType, Type, structure

# Takes a function of one argument (or none), that argument's type, and a name.
Tracer = Callable[[Callable[..., Any], Type | None, str], ir.Node]


class Computation(abc.ABC):
    """A typed program. Calling it runs it, or adds it to the computation or graph being traced."""

    @abc.abstractmethod
    def specialized(self, parameter: Type | None) -> "ConcreteComputation":
        """This computation for an argument of type `parameter`."""

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class ConcreteComputation(Computation):
    """A computation whose types are known. `node` is its IR."""

    def __init__(self, node: ir.Node, name: str = "computation", python_name: str | None = None) -> None:
        if not isinstance(node.type_signature, FunctionType):
            raise TypeError(f"A computation is a function, but this is {node.type_signature}.")
        self.node, self.__name__, self._python_name = node, name, python_name

    @classmethod
    def from_building_block(cls, node: ir.Node) -> "ConcreteComputation":
        return cls(node)

    def to_building_block(self) -> ir.Node:
        return self.node

    @property
    def type_signature(self) -> Any:
        return self.node.type_signature

    @cached_property
    def plan(self) -> Plan:
        if self.node.free:
            raise TypeError(
                f"{self.__name__} uses values of the federated computation around it, so it can be called "
                "only there."
            )
        return compile_plan(self.node)

    def specialized(self, parameter: Type | None) -> "ConcreteComputation":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.type_signature
        argument = self._argument(args, kwargs)
        if open_block.get() is not None:
            with pointing_at_user(self.__name__):
                return bind(
                    ir.Call(
                        self.node,
                        None if signature.parameter is None else to_value(argument, signature.parameter).node,
                    )
                )
        try:
            if tf.executing_eagerly():
                return current_context().invoke(self, argument)
            tensors = [] if signature.parameter is None else from_user_value(argument, signature.parameter)
        except types.MismatchError as error:
            if self._python_name:
                error.within(self._python_name)
            raise error.with_traceback(None) from None
        return to_user_value(Scope({}).call_on_tensors(self.plan.program, tensors), signature.result)

    def _argument(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Packs a call's arguments into the one value that the computation takes."""
        parameter = self.type_signature.parameter
        if parameter is None and not args and not kwargs:
            return None
        if parameter is not None and len(args) + len(kwargs) == 1 and kwargs.keys() <= {self._python_name}:
            return next(iter(args or kwargs.values()))
        if isinstance(parameter, StructType) and len(args) + len(kwargs) == len(parameter):
            names = structure.name_list_with_nones(parameter)
            if kwargs.keys() == set(names[len(args) :]):
                return Struct(
                    zip(names, [*args, *(kwargs[str(name)] for name in names[len(args) :])], strict=True)
                )
        given = f"{len(args)} positional arguments" + (f" and {', '.join(kwargs)}" if kwargs else "")
        raise TypeError(
            f"{self.__name__} takes {'nothing' if parameter is None else parameter}, but got {given}."
        )

    def __repr__(self) -> str:
        return f"<computation {self.__name__}: {self.type_signature}>"


class PolymorphicComputation(Computation):
    """A function that is traced again for each type of argument that it meets."""

    def __init__(self, fn: Callable[..., Any], tracer: Tracer) -> None:
        self._fn, self._tracer = fn, tracer
        self._traced: dict[Type | None, ConcreteComputation] = {}
        self._lock = threading.RLock()
        self.__name__ = _name_of(fn)

    def specialized(self, parameter: Type | None) -> ConcreteComputation:
        with self._lock:
            computation = self._traced.get(parameter) or _trace(self._fn, self._tracer, parameter)
            if not computation.node.free:  # What it captured belongs to one trace of its surroundings.
                self._traced[parameter] = computation
            return computation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        argument: Any = args[0] if len(args) == 1 and not kwargs else None
        if argument is None:
            bound = inspect.signature(self._fn).bind(*args, **kwargs)
            values = [*bound.args, *bound.kwargs.values()]
            argument = (
                values[0]
                if len(values) == 1
                else Struct([*((None, arg) for arg in bound.args), *bound.kwargs.items()])
            )
        with pointing_at_user(self.__name__):
            if open_block.get() is not None:
                argument = to_value(argument)
            computation = self.specialized(types.infer_type(argument))
        return computation(argument)

    def __repr__(self) -> str:
        return f"<polymorphic computation {self.__name__}>"


def _name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn.func if isinstance(fn, functools.partial) else fn, "__name__", type(fn).__name__).strip(
        "<>"
    )


def _parameter_names(fn: Callable[..., Any]) -> tuple[list[str], int, bool]:
    """The positional parameters, how many of them have no default, and whether there is a *args."""
    parameters = inspect.signature(fn).parameters.values()
    positional = [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    required = sum(parameter.default is parameter.empty for parameter in positional)
    return (
        [parameter.name for parameter in positional],
        required,
        any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters),
    )


def _trace(
    fn: Callable[..., Any], tracer: Tracer, parameter: Type | None, spread: bool = False
) -> ConcreteComputation:
    """A struct is spread over the function's parameters, and named after them, unless it takes just one."""
    name, (names, required, has_rest) = _name_of(fn), _parameter_names(fn)
    with pointing_at_user(name):
        if parameter is None and not required:
            return ConcreteComputation(tracer(fn, None, name), name)
        count = len(parameter) if isinstance(parameter, StructType) else int(parameter is not None)
        fits = isinstance(parameter, StructType) and required <= count and (has_rest or count <= len(names))
        if (
            parameter is not None
            and required <= 1
            and (names or has_rest)
            and not spread
            and not (fits and count > 1)
        ):
            return ConcreteComputation(tracer(fn, parameter, name), name, names[0] if names else None)
        if not fits:
            raise TypeError(
                f"{name} takes ({', '.join(names)}), which does not fit the argument type {parameter}."
            )
        assert isinstance(parameter, StructType)
        given = structure.name_list_with_nones(parameter)
        by_name = all(given) and set(given) <= set(names)
        labels = [own or (names[index] if index < len(names) else None) for index, own in enumerate(given)]

        def call(argument: Any) -> Any:
            return fn(**dict(zip(map(str, given), argument, strict=True))) if by_name else fn(*argument)

        return ConcreteComputation(
            tracer(call, types.struct_type(zip(labels, parameter, strict=True)), name), name
        )


def decorator_for(tracer: Tracer, arguments: tuple[Any, ...]) -> Any:
    """Serves `@decorator`, `@decorator(*types)` and `decorator(fn, *types)`."""
    first = next(iter(arguments), None)
    if not callable(first) or isinstance(first, type | Value):
        return lambda fn: decorator_for(tracer, (fn, *arguments))
    fn, *specs = arguments
    if not any(spec is not None for spec in specs):
        names, _, has_rest = _parameter_names(fn)
        computation = PolymorphicComputation(fn, tracer) if names or has_rest else _trace(fn, tracer, None)
    else:
        with pointing_at_user(_name_of(fn)):
            parameter = (
                types.to_type(specs[0]) if len(specs) == 1 else StructType([(None, spec) for spec in specs])
            )
        computation = _trace(fn, tracer, parameter, spread=len(specs) > 1)
    computation.__doc__ = fn.__doc__
    return computation
