"""Finding the data that a model keeps in other files."""

import os
from pathlib import PureWindowsPath

from onnx import ModelProto, TensorProto

from ..core.errors import FileError
from ..core.tensors import byte_size, check_size
from .files import SourceFile
from .stubs import EXTERNAL, is_large, tensors_in, unmark
from .weights import WeightStore
from .wire import Span

LFS_POINTER = b"version https://git-lfs"
_HELD_FILES = 16  # a model may have a file for each tensor, and a process only so many open


def attach_external_data(model: ModelProto, weights: WeightStore, path: str) -> None:
    """Turn the external tensors of the model at `path` into stubs, or read them in if they are small."""
    files: dict[str, SourceFile] = {}

    def find(tensor: TensorProto) -> Span:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name = entries.get("location", "")
        if name not in files:
            files[name] = _open(name, path, tensor, hold=len(files) < _HELD_FILES)
        span = _span(files[name], entries, tensor)
        unmark(tensor)
        tensor.ClearField("raw_data")
        return span

    for tensor in tensors_in(model):
        if tensor.data_location == EXTERNAL and not weights.can_read(tensor) and is_large(tensor):
            weights.attach(tensor, find(tensor))
    for tensor in tensors_in(model, rare=True):
        if not weights.can_read(tensor):
            tensor.raw_data = find(tensor).read()


def _open(name: str, model_path: str, tensor: TensorProto, hold: bool) -> SourceFile:
    subject = f"tensor {tensor.name!r} of {model_path!r} has its external data in {name!r}"
    if not isinstance(name, str) or not name or "\0" in name:
        raise FileError(f"{subject}, which is no file name")
    relative = os.path.normpath(name.replace("\\", "/"))
    if PureWindowsPath(name).anchor or relative.split(os.sep)[0] == os.pardir:
        raise FileError(f"{subject}, which is outside the model's folder; only relative paths inside it are read")
    # In the Hugging Face cache the model and its data are both links into one other folder.
    folders = [os.path.realpath(os.path.dirname(model_path)), os.path.dirname(os.path.realpath(model_path))]
    candidates = [os.path.join(folder, relative) for folder in folders]
    real = os.path.realpath(next(filter(os.path.lexists, candidates), candidates[0]))
    if not any(real.startswith(os.path.join(folder, "")) for folder in folders):
        raise FileError(f"{subject}, a link that leads outside the model's folder; put the file beside the model")
    try:
        file = SourceFile(real, hold=hold)
    except FileNotFoundError:
        raise FileError(f"{subject}, which is missing; put that file beside the model") from None
    except OSError as error:
        raise FileError(f"{subject}, which cannot be read: {error.strerror}") from None
    if file.size < 1024 and file.read(0, file.size).startswith(LFS_POINTER):
        raise FileError(f"{subject}, which is only a Git LFS pointer; fetch the data with `git lfs pull`")
    return file


def _span(file: SourceFile, entries: dict[str, str], tensor: TensorProto) -> Span:
    subject = f"the external data of tensor {tensor.name!r}"
    try:
        offset, size = int(entries.get("offset") or 0), int(entries.get("length") or 0) or byte_size(tensor)
    except ValueError:
        raise FileError(f"{subject} has an offset or length that is no number") from None
    check_size(tensor, size)
    if offset < 0:
        raise FileError(f"{subject} has the negative offset {offset}")
    if offset + size > file.size:
        raise FileError(
            f"{subject} ends at byte {offset + size:,}, past the end of {file.path!r} ({file.size:,} bytes); "
            "that file is truncated, or belongs to another model"
        )
    return Span(file.read, offset, size)
