import numpy as np
import pytest

from onnx_helpers import oh

MISTAKES = {
    "keys are the names": lambda m: oh.set_input_shapes(m, [1, 3, 64, 64]),
    "the axes as a dict": lambda m: oh.set_batch(m, 2, axes=0),
    "the values as a dict": lambda m: oh.input_to_const(m, ["images"]),
    "is a node": lambda m: oh.expose(m, "/stem/Conv"),
    "name of a tensor": lambda m: oh.expose(m, [m.graph.node[0]]),
    "keep= lists": lambda m: oh.to_float16(m, keep=[m.graph.node[0]]),
    "feeds are a dict": lambda m: oh.to_float16(m, True),
    "outputs= is empty": lambda m: oh.run(m, outputs=[]),
    "metric is a function": lambda m: oh.compare(m, m, metric="top1"),
    "one number": lambda m: oh.compare(m, m, metric=lambda a, b: a["detections"] - b["detections"]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistaken_argument_is_explained_and_changes_nothing(message):
    model = oh.sample_model()
    with pytest.raises(oh.Error, match=message):
        MISTAKES[message](model)
    assert model == oh.sample_model()


def test_numpy_numbers_are_numbers():
    parts = oh.split(oh.sample_model(), parts=np.int64(2))
    assert len(parts) == 2
    assert oh.compare(oh.sample_model(), parts, tolerance=np.float32(1e-3))
