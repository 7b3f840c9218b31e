"""Where computations run: a stack of executors, and which one is current."""

import contextvars
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

from tff_lite.executors import devices
from tff_lite.executors.caching import CachingExecutor
from tff_lite.executors.debug import DebugExecutor
from tff_lite.executors.eager import EagerExecutor
from tff_lite.executors.federating import FederatingExecutor
from tff_lite.executors.invocation import Invocation
from tff_lite.executors.protocol import Executor
from tff_lite.executors.reference_resolving import ReferenceResolvingExecutor
from tff_lite.executors.shards import CORES
from tff_lite.executors.thread_pool import ThreadPoolExecutor
from tff_lite.executors.tracing import TracingExecutor


class ExecutionContext:
    """Runs computations on `bottom` and the executors that it stacks on that. Any thread may use it.

    In a `with` statement it is the context of that thread alone.

    Attributes:
        tracer: The tracing executor, if `trace` was asked for.
    """

    def __init__(
        self,
        bottom: Executor,
        *,
        default_num_clients: int | None = None,
        compile: bool = True,
        cache: bool = False,
        trace: bool = False,
    ) -> None:
        if default_num_clients is not None:
            _check_count("default_num_clients", default_num_clients, least=0)
        self.bottom, self._default_num_clients, self._compile = bottom, default_num_clients, compile
        stack: Executor = ReferenceResolvingExecutor(FederatingExecutor(bottom))
        if cache:
            stack = CachingExecutor(stack)
        self.tracer = TracingExecutor(stack) if trace else None
        self.executor = self.tracer or stack

    def describe(self) -> str:
        """The devices or cluster that it runs on, in one line."""
        return self.bottom.describe()

    def invoke(self, computation: Any, argument: Any) -> Any:
        parameter = computation.type_signature.parameter
        value = None if parameter is None else self.executor.create_value(argument, parameter)
        invocation = Invocation(parameter, value.leaves if value else [], self._default_num_clients)
        function = self.executor.create_value(computation.plan if self._compile else computation.node)
        with invocation.active():
            return self.executor.create_call(function, value).compute()

    def __enter__(self) -> "ExecutionContext":
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])


_entered: contextvars.ContextVar[tuple[ExecutionContext, ...]] = contextvars.ContextVar(
    "contexts", default=()
)
_default: list[ExecutionContext] = []


def current_context() -> ExecutionContext:
    return (_entered.get() or _default or [_standard_context()])[-1]


def set_default_context(context: ExecutionContext | None) -> None:
    """Sets the context of every thread that is not in a `with`; None restores the standard one."""
    _default[:] = [context] if context else []


@functools.cache
def _standard_context() -> ExecutionContext:
    return local_execution_context()


def local_execution_context(
    *,
    workers: int | None = None,
    client_devices: Sequence[Any] | None = None,
    server_device: Any = None,
    xla: bool | None = None,
    stack_clients: int | None = None,
    debug: bool = False,
    **options: Any,
) -> ExecutionContext:
    """A context on this machine, for a `with` statement.

    Args:
        workers: How many shards of clients run at once; by default, one for each core, or two for each GPU.
        client_devices: The TensorFlow devices that shards are spread over; by default, every GPU or the CPU.
        server_device: The TensorFlow device for the server's work; by default, the first of those.
        xla: Whether to compile clients' steps with XLA where it can be done; by default, on GPUs.
        stack_clients: How many small clients may take a step as one; by default 32 on GPUs, and 1 on CPUs.
        debug: Runs one client at a time and eagerly, so that `print` and breakpoints work.
        **options: `default_num_clients`, for calls with no argument at CLIENTS; `trace` and `cache`,
            which add those executors; `compile=False`, which runs operator by operator.
    """
    if debug:
        return ExecutionContext(DebugExecutor(), **options | {"compile": False})
    if isinstance(client_devices, str):
        raise TypeError(f"`client_devices` must be a list of devices, such as [{client_devices!r}].")
    if stack_clients is not None:
        _check_count("stack_clients", stack_clients, least=1)
    names = [devices.device_name(device, "client_devices") for device in client_devices or ()]
    names = names or devices.default_devices()
    server = names[0] if server_device is None else devices.device_name(server_device, "server_device")
    if workers is None:  # A GPU's second thread prepares data while its first waits for results.
        workers = 2 * len(names) if devices.has_gpu(names) else CORES
    _check_count("workers", workers, least=1)
    clients = devices.client_executors(names, xla, stack_clients)
    return ExecutionContext(ThreadPoolExecutor(EagerExecutor(server), clients, workers), **options)


def set_local_execution_context(**options: Any) -> ExecutionContext:
    """Makes `local_execution_context(**options)` the default for every thread, and returns it."""
    set_default_context(context := local_execution_context(**options))
    return context


def dask_execution_context(client: Any, *, timeout: float = 30, **options: Any) -> ExecutionContext:
    """A context whose clients run on a Dask cluster, for a `with` statement. The server runs here.

    Args:
        client: A `distributed.Client`, or a scheduler's address.
        timeout: How many seconds to wait for the scheduler, and for a worker whenever there is none.
        **options: `default_num_clients`, `trace` and `cache`, as for `local_execution_context`.

    Raises:
        ConnectionError: The scheduler does not answer, has no workers, or has other versions than we do.
    """
    if not options.get("compile", True):
        raise ValueError("A cluster runs only compiled passes. For `compile=False`, use a local context.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"`timeout` must be a positive number of seconds, but got {timeout!r}.")
    if importlib.util.find_spec("distributed") is None:
        raise ImportError("A cluster needs Dask. Install it with: pip install 'tff-lite[dask]'")
    from tff_lite.executors.cluster import DaskExecutor

    return ExecutionContext(DaskExecutor(client, local_execution_context().bottom, timeout), **options)


def set_dask_execution_context(client: Any, **options: Any) -> ExecutionContext:
    """Makes `dask_execution_context(client, **options)` the default for every thread, and returns it."""
    set_default_context(context := dask_execution_context(client, **options))
    return context


def _check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"`{name}` must be a whole number, {least} or more, but got {value!r}.")
