"""ONNX graph surgery. Everything public is in `oh`: `from onnx_helpers import oh`."""

from . import oh

__all__ = ["oh"]
