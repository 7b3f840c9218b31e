"""TensorFlow fixes its devices as it starts, so the tests on four of them need a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import tff_lite as tff

local = tff.backends.native.local_execution_context


def test_on_four_logical_devices():
    tests = Path(__file__).with_name("on_four_devices.py")
    run = subprocess.run([sys.executable, "-m", "pytest", tests], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_default_is_every_gpu_or_else_the_cpu(monkeypatch):
    def find(*names):
        found = [tf.config.LogicalDevice(f"/device:{name}", name[:3]) for name in names]
        monkeypatch.setattr(
            tf.config, "list_logical_devices", lambda kind=None: [d for d in found if kind in (None, d[1])]
        )

    find("CPU:0")
    assert local(workers=3).describe() == "3 threads on the CPU"
    find("CPU:0", "GPU:0", "GPU:1")
    assert local().describe() == "4 threads on GPU:0, GPU:1 (XLA, stacks of 32); server on GPU:0"
    plain = local(client_devices=["/gpu:1"], server_device="CPU:0", xla=False, stack_clients=1)
    assert plain.describe() == "2 threads on GPU:1; server on CPU:0"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"client_devices": ["GPU:99"]}, "`client_devices` names 'GPU:99', but .*CPU:0"),
        ({"client_devices": "CPU:0"}, r"must be a list of devices, such as \['CPU:0'\]"),
        ({"server_device": "cuda"}, "`server_device` names 'cuda'"),
        ({"stack_clients": 0}, "`stack_clients` must be a whole number"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        local(**options)
