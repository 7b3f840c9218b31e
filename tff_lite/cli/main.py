"""The command's entry point. It imports TensorFlow only once the arguments are understood."""

import argparse
import contextlib
import functools
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from tff_lite.cli.arguments import build_parser

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 after an error, which is printed as one message."""
    arguments = build_parser().parse_args(argv)
    say = functools.partial(_say, arguments)
    expected: tuple[type[Exception], ...] = (ValueError, TypeError, OSError, ImportError, MemoryError)
    try:
        expected += (_start_tensorflow().errors.OpError,)
        with warnings.catch_warnings(), _context(arguments):
            warnings.showwarning = lambda message, *_: say("warning", message)
            importlib.import_module(f"tff_lite.cli.{arguments.command}").run(arguments)
    except expected as error:
        if arguments.traceback:
            raise
        if isinstance(error, OSError) and error.strerror:
            say("error", f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
        else:
            say("error", error)
        return 1
    except KeyboardInterrupt as interruption:
        print("\nInterrupted.", *getattr(interruption, "__notes__", ()), file=sys.stderr)
        return _INTERRUPTED
    return 0


def _say(arguments: argparse.Namespace, kind: str, message: Any) -> None:
    """The library names its arguments in backticks. Here they are flags."""

    def as_flag(match: re.Match[str]) -> str:
        name = "image_size" if match[1] == "size" else match[1]
        return f"--{name.replace('_', '-')}" if name in arguments and name != "data" else match[0]

    text = re.sub(r"`(?:privacy\.|optimizer\.|algorithm_options\.)?(\w+)`", as_flag, str(message))
    print(f"tff-lite: {kind}: {text}", file=sys.stderr)


def _start_tensorflow() -> Any:
    """Its first lines of log ignore the level. A user who sets the level sees them all."""
    is_noise_wanted = "TF_CPP_MIN_LOG_LEVEL" in os.environ
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["MPLBACKEND"], os.environ["KERAS_BACKEND"] = "agg", "tensorflow"
    with contextlib.nullcontext() if is_noise_wanted else _stderr_discarded():
        import tensorflow as tf

        tf.config.list_physical_devices()
    return tf


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    original, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
        os.close(sink)


def _context(arguments: argparse.Namespace) -> Any:
    from tff_lite.frontend import contexts

    if arguments.scheduler:
        return contexts.dask_execution_context(arguments.scheduler)
    return contexts.local_execution_context(workers=arguments.workers)
