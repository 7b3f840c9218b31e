"""Federated learning on TensorFlow and Keras 3. `__init__.pyi` lists the public names."""

import os
import pathlib

import lazy_loader

from tff_lite.missing_names import advise_in_module

__version__ = "0.1.0"

# TensorFlow reads these once, as it starts. The first lets each of our sessions have a thread pool
# of its own size, so that the user's pools stay as they are.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# oneDNN brings an allocator that reuses large blocks. But without AVX-512 it would make the user's own
# convolutions of a single image 50 times slower.
if (_processors := pathlib.Path("/proc/cpuinfo")).exists() and "avx512bw" in _processors.read_text():
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Names load on first use, so the command's --help does not wait for TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
advise_in_module(__name__)
