"""Starts a runner in its framework's own environment, which `uv` builds on first use."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = Path(os.environ.get("PEER_ENVIRONMENTS", "~/.cache/fl-peers")).expanduser()
REQUIREMENTS = {
    # TFF pins jaxlib 0.4.14, which PyPI no longer serves; tff-overrides.txt picks the nearest.
    "tff": ["--override", str(HERE / "tff-overrides.txt"), "tensorflow-federated==0.87.0", "setuptools<80"],
    "pfl": ["pfl[tf]==0.6.0"],
    "fedjax": ["fedjax==0.0.17", "jax==0.10.2", "tensorflow", "setuptools<80"],
    "flower": ["flwr[simulation]==1.42.0", "ray==2.55.1", "tensorflow"],
}
# Ray runs in a network namespace of its own that has nothing but loopback (needs root and iproute2).
WRAPPERS = {"flower": ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]}


def can_run(peer: str) -> bool:
    """A peer that needs isolation never runs without it."""
    if not (wrapper := WRAPPERS.get(peer)):
        return True
    if not shutil.which(wrapper[0]):
        return False
    return subprocess.run([*wrapper, "true"], capture_output=True).returncode == 0


def peer_command(peer: str) -> list[str]:
    python, ready = ENVIRONMENTS / peer / "bin" / "python", ENVIRONMENTS / peer / "ready"
    if not ready.exists():
        subprocess.run(["uv", "venv", "-q", "--clear", "--python", "3.11", ready.parent], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "--python", python, *REQUIREMENTS[peer]], check=True)
        ready.touch()
    # Peers get their best setting: TensorFlow leaves oneDNN off on many CPUs where it is faster.
    settings = ["TF_ENABLE_ONEDNN_OPTS=1", f"PYTHONPYCACHEPREFIX={ENVIRONMENTS / 'bytecode'}"]
    runner = [str(python), str(HERE / f"run_{peer}.py")]
    return [*WRAPPERS.get(peer, []), "env", "-u", "PYTHONDONTWRITEBYTECODE", *settings, *runner]


def own_command(runner: str = "tff_lite") -> list[str]:
    return [sys.executable, str(HERE / f"run_{runner}.py")]


def measure(command: list[str], workload: str, **settings: str) -> dict[str, Any]:
    """Runs one runner; the result has `error` instead of figures if it printed none."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the runner is ended too.
    env = {**os.environ, "PYTHONPATH": str(HERE), "TF_CPP_MIN_LOG_LEVEL": "3", **settings}
    with tempfile.TemporaryFile("w+") as log:
        run = subprocess.Popen([*command, workload], stdout=log, stderr=log, env=env, start_new_session=True)
        peak = 0
        try:
            while run.poll() is None:
                peak = max(peak, _session_mib(run.pid))
                time.sleep(0.5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)  # TFF leaves its worker process behind.
        log.seek(0)
        lines = log.read().splitlines() or ["no output"]
    results = [json.loads(line) for line in lines if line.startswith('{"framework"')]
    if not results:
        return {"error": lines[-1][:120]}
    return {**results[-1], "peak_mib": max(peak, results[-1]["peak_mib"])}


def _session_mib(session: int) -> int:
    """Resident memory of a runner together with the workers that it started."""
    sizes = subprocess.run(["ps", "-o", "rss=", "-s", str(session)], capture_output=True, text=True)
    return sum(map(int, sizes.stdout.split())) // 1024
