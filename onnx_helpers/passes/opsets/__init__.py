"""Moving a model between opsets, and spelling out the operators that an opset lacks."""
