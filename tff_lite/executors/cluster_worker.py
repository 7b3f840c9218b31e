"""What a Dask cluster runs. The scheduler imports this too, so TensorFlow waits for the first task."""

import collections
import ctypes
import functools
import importlib.metadata
import os
import pickle
import platform
import sys
import threading
from typing import Any

import distributed

import tff_lite

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_loading = threading.RLock()
_running: dict[Any, str] = {}  # Each task's invocation, and the run of a pass that it belongs to.
_stopped: collections.deque[str] = collections.deque(maxlen=16)  # For their tasks that are yet to start.


class Parcel(distributed.WorkerPlugin):
    """An object that the scheduler gives to each worker once, also to one that joins later."""

    def __init__(self, pickled: bytes, driver: dict[str, Any]) -> None:
        self._pickled, self._driver = pickled, driver

    @functools.cached_property
    def content(self) -> Any:
        if complaint := version_complaint("A worker", setup(), self._driver):
            raise ConnectionError(complaint)
        if "tensorflow" not in sys.modules:  # Other kernels would round differently.
            os.environ[_ONEDNN] = self._driver["onednn"]
            if not self._driver["onednn"]:
                del os.environ[_ONEDNN]
        content, self._pickled = pickle.loads(self._pickled), b""
        return content


class Janitor(distributed.SchedulerPlugin):
    """Frees the parcels of a driver that has gone, however it ended. Their names start with its id."""

    name, idempotent = "tff_lite", True

    def remove_client(self, scheduler: Any, client: str) -> None:
        for name in list(scheduler.worker_plugins):
            if name.startswith(f"{client}/"):
                # A cluster often closes with its driver, and closing workers log errors if asked too.
                scheduler.loop.call_later(2, scheduler.unregister_worker_plugin, None, name)


def fetch(name: str) -> Any:
    worker = distributed.get_worker()
    parcel = worker.plugins.get(name)
    if parcel is None and worker.status is distributed.Status.closing:  # It has dropped its plugins.
        raise distributed.Reschedule
    if parcel is None:
        raise ConnectionError(
            "The cluster lost touch with this Dask client, and dropped its data. Make a new one."
        )
    with _loading:
        return parcel.content


def setup() -> dict[str, Any]:
    """This process's versions and, if TensorFlow has started, its setting for oneDNN's kernels."""
    versions = {"Python": "{}.{}".format(*sys.version_info), "tff_lite": tff_lite.__version__}
    versions |= {name: importlib.metadata.version(name) for name in ("tensorflow", "distributed")}
    return {"versions": versions, "onednn": _onednn_setting() if "tensorflow" in sys.modules else None}


def _onednn_setting() -> str:
    """What gives another process our kernels. The variable itself may have been set too late to count."""
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    from tff_lite.local import onednn

    return "1" if IsMklEnabled() else "" if onednn.is_available() else "0"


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


def fold(pass_name: str, run: str, broadcast: list[Any], pickled_shards: list[bytes]) -> Any:
    """Folds one subtree's shards in turn, and merges them as any other executor would."""
    client_pass = fetch(pass_name)
    from tff_lite.executors import invocation, shards, shipping

    executor, merged = _executor(), dict[shards.Span, shards.Folded]()
    shared, zero = map(executor.to_device, shipping.read_broadcast(client_pass, broadcast))

    def result(span: shards.Span) -> shards.Folded:
        if span in merged:
            return merged.pop(span)
        return executor.fold_shard(client_pass, shared, zero, pickle.loads(pickled_shards[span[0]]))

    with invocation.Invocation().active() as current:
        _running[current] = run
        try:
            if run in _stopped:
                stop(run)
            for left, right in shards.merge_tree(0, len(pickled_shards)):
                merged[left[0], right[1]] = executor.merge(client_pass, shared, result(left), result(right))
            folded = result((0, len(pickled_shards)))
        except Exception as error:
            if hasattr(error, "client"):
                raise ShardError(error, error.client) from error
            raise
        finally:
            del _running[current]
    return _sendable(client_pass, folded)


def merge(pass_name: str, broadcast: list[Any], left: Any, right: Any) -> Any:
    client_pass = fetch(pass_name)
    from tff_lite.executors import shipping

    shared, _ = shipping.read_broadcast(client_pass, broadcast)
    return _sendable(client_pass, _executor().merge(client_pass, shared, left, right))


def stop(run: str) -> None:
    """Dask cannot interrupt a task that has started, but our graphs watch a flag."""
    _stopped.append(run)
    for current, its_run in _running.copy().items():
        if its_run == run:
            current.running[...] = False


def _sendable(client_pass: Any, folded: Any) -> Any:
    from tff_lite.executors import shipping

    return shipping.portable_result(client_pass, folded._replace(partial=_executor().to_host(folded.partial)))


@functools.cache
def _executor() -> Any:
    from tff_lite.executors import devices

    # Under Dask's default, glibc maps fresh pages for every tensor, which slows training by a fifth.
    # These are the limits that glibc would reach if it were left alone.
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
    return devices.client_executors(devices.default_devices())[0]
