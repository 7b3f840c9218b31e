"""What a Dask cluster runs. The scheduler imports this too, so TensorFlow waits for the first task."""

import functools
import importlib.metadata
import os
import pickle
import sys
import threading
import weakref
from typing import Any

import distributed

import tff_lite

_loading = threading.RLock()
_running: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # Invocations, and their pass.


class Parcel(distributed.WorkerPlugin):
    """An object that the scheduler gives to each worker once, also to one that joins later."""

    def __init__(self, pickled: bytes, driver: dict[str, Any]) -> None:
        self._pickled, self._driver = pickled, driver

    @functools.cached_property
    def content(self) -> Any:
        if complaint := version_complaint("A worker", setup(), self._driver):
            raise ConnectionError(complaint)
        if "tensorflow" not in sys.modules:  # Other kernels would round differently.
            os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(self._driver["onednn"]))
        content, self._pickled = pickle.loads(self._pickled), b""
        return content


class Janitor(distributed.SchedulerPlugin):
    """Frees the parcels of a driver that has gone, however it ended. Their names start with its id."""

    name, idempotent = "tff_lite", True

    def remove_client(self, scheduler: Any, client: str) -> None:
        for name in list(scheduler.worker_plugins):
            if name.startswith(f"{client}/"):
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)


def fetch(name: str) -> Any:
    with _loading:
        return distributed.get_worker().plugins[name].content


def setup() -> dict[str, Any]:
    """This process's versions and, if TensorFlow has started, whether it uses oneDNN's kernels."""
    versions = {"Python": "{}.{}".format(*sys.version_info), "tff_lite": tff_lite.__version__}
    versions |= {name: importlib.metadata.version(name) for name in ("tensorflow", "distributed")}
    port = sys.modules.get("tensorflow.python.util._pywrap_util_port")
    return {"versions": versions, "onednn": port and port.IsMklEnabled()}


def version_complaint(who: str, found: dict[str, Any], driver: dict[str, Any]) -> str | None:
    for name, version in driver["versions"].items():
        if found["versions"].get(name) != version:
            return (
                f"{who} has {name} {found['versions'].get(name)}, but this process has {version}. "
                "Install the same versions everywhere."
            )
    return None


class ShardError(Exception):
    """Carries an error and its `client` home; TensorFlow's errors drop their attributes when pickled."""


def fold_shard(pass_name: str, run: str, broadcast: list[Any], pickled_shard: bytes) -> Any:
    client_pass = fetch(pass_name)
    from tff_lite.executors import invocation, shipping

    shared, zero = shipping.read_broadcast(client_pass, broadcast)
    executor = _executor()
    with invocation.Invocation().active() as current:
        _running[current] = run
        try:
            placed = executor.to_device(shared), executor.to_device(zero)
            folded = executor.fold_shard(client_pass, *placed, pickle.loads(pickled_shard))
        except Exception as error:
            if hasattr(error, "client"):
                raise ShardError(error, error.client) from error
            raise
    return shipping.portable_result(client_pass, folded._replace(partial=executor.to_host(folded.partial)))


def merge(pass_name: str, broadcast: list[Any], left: Any, right: Any) -> Any:
    client_pass = fetch(pass_name)
    from tff_lite.executors import eager, shipping

    shared, _ = shipping.read_broadcast(client_pass, broadcast)
    return shipping.portable_result(
        client_pass, eager.EagerExecutor().merge(client_pass, shared, left, right)
    )


def stop(run: str) -> None:
    """Dask cannot interrupt a task that has started, but our graphs watch a flag."""
    for reference in _running.keyrefs():
        if (current := reference()) is not None and _running[current] == run:
            current.running[...] = False


@functools.cache
def _executor() -> Any:
    from tff_lite.executors import devices

    return devices.client_executors(devices.default_devices())[0]
