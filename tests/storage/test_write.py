import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnx_helpers import oh
from onnx_helpers.storage import atomic, files, write
from onnx_helpers.storage.model import StoredModel
from tests.support import copy

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions and limits")


@pytest.fixture
def changed(model):
    other = copy(model)
    other.graph.initializer.reverse()
    other.graph.initializer[1].raw_data = np.zeros((64, 8), np.float32).tobytes()
    return other


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("like_windows", [False, True])
@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False), (True, True)])
def test_saving_over_the_source(model, tmp_path, monkeypatch, first, second, like_windows):
    if like_windows:
        monkeypatch.setattr(files, "_CAN_REPLACE_OPEN_FILES", False)
        monkeypatch.delattr(os, "pread", raising=False)
    oh.save(model, path := tmp_path / "m.onnx", external_data=first)
    graph, bystander = oh.load(path), oh.load(path)
    graph.rename("a", "a longer name, which moves every offset")
    for _ in range(2):
        oh.save(graph, path, external_data=second)
    assert oh.load(path).model == graph.model
    assert bystander.model == model
    assert sorted(contents(tmp_path)) == ["m.onnx", "m.onnx.data"][: 1 + (first or second)]
    onnx.checker.check_model(path)


def test_data_that_another_model_reads_is_left_alone(model, changed, tmp_path):
    oh.save(model, path := tmp_path / "m.onnx", external_data=True)
    shutil.copy(path, tmp_path / "backup.onnx")
    for _ in range(3):
        assert oh.save(changed, path, external_data=True).data_path != f"{path}.data"
    assert (oh.load(tmp_path / "backup.onnx").model, oh.load(path).model) == (model, changed)
    assert len(contents(tmp_path)) == 4


def test_without_hard_links_the_data_takes_another_name(model, changed, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    oh.save(model, path := tmp_path / "m.onnx", external_data=True)
    assert oh.save(changed, path, external_data=True).data_path == f"{path}.1.data"
    assert oh.load(path).model == changed
    assert sorted(contents(tmp_path)) == ["m.onnx", "m.onnx.1.data"]


@pytest.mark.parametrize("external_data", [False, True])
def test_a_kill_at_any_step_leaves_a_whole_model(model, changed, tmp_path, monkeypatch, external_data):
    """A kill leaves the folder as it is at that moment, so look at it before each change."""
    oh.save(model, path := tmp_path / "m.onnx", external_data=external_data)
    seen = []

    def watched(step):
        return lambda *arguments: (seen.append(oh.load(path).model), step(*arguments))[1]

    for owner, name in ((os, "replace"), (os, "link"), (os, "remove"), (atomic.Staging, "write")):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    oh.save(changed, path, external_data=external_data)
    assert (seen[0], seen[-1]) == (model, changed)
    assert all(each in (model, changed) for each in seen)


@pytest.mark.parametrize("error", [PermissionError(errno.EACCES, "Permission denied"), KeyboardInterrupt()])
@pytest.mark.parametrize("failing", [1, 2])
def test_a_failed_rename_changes_nothing(model, changed, tmp_path, monkeypatch, error, failing):
    oh.save(model, path := tmp_path / "m.onnx", external_data=True)
    before, calls, replace = contents(tmp_path), [], os.replace

    def fail(*arguments):
        calls.append(arguments)
        if len(calls) == failing:
            raise error
        replace(*arguments)

    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(oh.FileError if isinstance(error, OSError) else KeyboardInterrupt):
        oh.save(changed, path, external_data=True)
    assert contents(tmp_path) == before


@posix
def test_a_full_disk_changes_nothing(model, tmp_path):
    oh.save(model, tmp_path / "m.onnx", external_data=True)
    before = contents(tmp_path)
    script = """if True:
        import resource
        from onnx_helpers import oh
        graph, save = oh.load("m.onnx"), oh.save
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        for external_data in (False, True):
            try:
                save(graph, "m.onnx", external_data=external_data)
            except oh.FileError as error:
                print(error)"""
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.count("nothing was changed") == 2, done.stderr
    assert contents(tmp_path) == before


@posix
def test_permissions_are_kept_and_respected(model, tmp_path, monkeypatch):
    oh.save(model, path := tmp_path / "m.onnx")
    path.chmod(0o600)
    oh.save(model, path)
    assert path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to anything
    with pytest.raises(oh.FileError, match="read-only"):
        oh.save(model, path)


def test_past_the_limit_the_data_moves_out(model, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "MAX_FILE_BYTES", 5000)
    with pytest.raises(oh.UsageError, match="past the 2 GB"):
        oh.save(model, tmp_path / "m.onnx", external_data=False)
    assert oh.save(model, tmp_path / "m.onnx").data_size == 4 * (32 * 64 + 64 * 8)
    assert oh.load(tmp_path / "m.onnx").model == model


def test_the_inner_writer_does_not_validate(model, tmp_path):
    model.graph.node[0].input[0] = "dangling"
    write.write_model(StoredModel(model), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes() == model.SerializeToString()
