"""Reading a model file."""

import os

import onnx

from .model import StoredModel


def read_model(path: str | os.PathLike[str]) -> StoredModel:
    """The model at `path`, with its large tensors left on disk."""
    return StoredModel(onnx.load(path), lazy=True)
