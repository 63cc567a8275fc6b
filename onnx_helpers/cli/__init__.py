"""The `onnx-helpers` command."""
