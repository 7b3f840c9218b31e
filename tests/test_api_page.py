"""docs/api.md lists every public name, and nothing else."""

import functools
import inspect
import pathlib
import re
import sys

import pytest

import tff_lite as tff
from tff_lite.missing_names import advise_in_module

PAGE = (pathlib.Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
LISTED = {
    section.split()[0]: re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE)))
    for section in PAGE.split("\n## ")[1:]
}
# These hold their own code, so what they import is not theirs to list.
DEFINING = ("tff.test", "tff.backends.mapreduce")


def resolve(path):
    return functools.reduce(getattr, path.split(".")[1:], tff)


def public_names(namespace):
    module = resolve(namespace)
    if hasattr(module, "__all__"):
        return set(module.__all__)
    return {
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and value is not advise_in_module
        and (not inspect.ismodule(value) or f"{namespace}.{name}" in LISTED)
        and (namespace not in DEFINING or sys.modules.get(getattr(value, "__module__", "")) is module)
    }


@pytest.mark.parametrize("namespace", LISTED)
def test_a_section_lists_its_namespace(namespace):
    for name in LISTED[namespace]:
        resolve(f"{namespace}.{name}")
    listed = {name.split(".")[0] for name in LISTED[namespace]}
    sections = {path.removeprefix(f"{namespace}.").split(".")[0] for path in LISTED}

    assert public_names(namespace) - listed - sections == set()
