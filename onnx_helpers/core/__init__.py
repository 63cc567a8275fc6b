"""Facts about ONNX itself, and the errors, limits and reports that every layer shares."""
