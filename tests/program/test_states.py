import errno
import os
import zipfile
from asyncio import run
from collections import OrderedDict

import numpy as np
import pytest

from tff_lite import program, types
from tff_lite.learning.models import ModelWeights
from tff_lite.program import checkpoint_files


def test_a_state_comes_back_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "_TABLE_PART_BYTES", 16)
    kind = types.ClientStatesType(types.TensorType(np.float32, [2]))
    table = types.ClientStates(kind, {str(i): [np.float32([i, -i])] for i in range(5)})
    plain = OrderedDict(tenth=0.1, big=2**40, flag=True, name="é", nothing=None, empty=(), raw=b"\0\xff\0")
    state = {"weights": ModelWeights((np.eye(2, dtype=np.float16),), ()), "table": table, "plain": plain}
    manager = program.FileProgramStateManager(tmp_path)

    run(manager.save(state, 3))
    loaded, version = run(manager.load_latest(state | {"table": types.ClientStates(kind)}))

    assert version == 3 and repr(loaded["plain"]) == repr(plain)
    assert repr(loaded["weights"]) == repr(state["weights"])
    assert {key: list(loaded["table"][key]) for key in loaded["table"]} == {str(i): [i, -i] for i in range(5)}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep_total": 3}, [0, 7, 8]),
        ({"keep_total": 2, "keep_first": False}, [7, 8]),
        ({"keep_total": 1}, [0, 8]),
        ({"keep_total": 2, "keep_every_k": 3}, [0, 3, 6, 8]),
        ({"keep_total": 0}, list(range(9))),
    ],
)
def test_old_versions_are_removed(tmp_path, options, kept):
    manager = program.FileProgramStateManager(tmp_path, **options)
    for version in range(9):
        run(manager.save(version, version))
    assert run(manager.get_versions()) == kept


def test_misuse_is_named(tmp_path):
    manager = program.FileProgramStateManager(tmp_path)
    assert run(manager.load_latest(0)) == (None, 0)
    run(manager.save({"a": 1}, 1))

    with pytest.raises(program.ProgramStateExistsError):
        run(manager.save({"a": 2}, 1))
    with pytest.raises(program.ProgramStateNotFoundError):
        run(manager.load(2, {"a": 0}))
    with pytest.raises(ValueError, match="only one of them has 'b'"):
        run(manager.load_latest({"a": 0, "b": 0}))
    with zipfile.ZipFile(tmp_path / "program_state_2", "w") as archive:
        archive.writestr("index.json", '{"version": 2}')
    with pytest.raises(ValueError, match="has format 2; this tff_lite reads 1"):
        run(manager.load_latest({"a": 0}))


def test_no_damage_to_a_byte_gives_a_wrong_state(tmp_path):
    state, path = {"w": np.arange(4.0)}, tmp_path / "checkpoint"
    checkpoint_files.write_checkpoint(path, state)
    whole, noticed = path.read_bytes(), 0

    for position, byte in enumerate(whole):
        for content in whole[:position], whole[:position] + bytes([byte ^ 0x8C]) + whole[position + 1 :]:
            path.write_bytes(content)
            try:
                np.testing.assert_array_equal(checkpoint_files.read_checkpoint(path, state)["w"], state["w"])
            except checkpoint_files.DamagedCheckpointError:
                noticed += 1

    assert noticed > 1.5 * len(whole)


def test_with_no_whole_checkpoint_nothing_is_touched(tmp_path):
    (tmp_path / "program_state_1").write_bytes(b"torn")

    with pytest.raises(ValueError, match="program_state_1 is damaged .* No earlier one is whole"):
        run(program.FileProgramStateManager(tmp_path).load_latest(0))

    assert (tmp_path / "program_state_1").exists()


def test_a_full_disk_keeps_the_versions_so_far(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    manager = program.FileProgramStateManager(tmp_path, keep_total=1, keep_first=False)
    run(manager.save(1, 1))
    monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(OSError, match="No space left on device: .*program_state_2"):
        run(manager.save(2, 2))

    assert [path.name for path in tmp_path.iterdir()] == ["program_state_1"]
