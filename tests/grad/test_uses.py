import numpy as np
import onnx
import pytest

from onnx_helpers import oh
from tests.support import copy, parse, run


def images(seed):
    return {"images": np.random.default_rng(seed).random((1, 3, 64, 64), np.float32)}


def relative_error(model, reference, feeds):
    got, want = run(model, feeds)[0], run(reference, feeds)[0]
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_the_estimate_is_the_error_that_rounding_really_makes():
    import ml_dtypes

    model = oh.sample_model()
    layer = next(
        x for x in oh.sensitivity(model, images(0), precision="bf16", probes=64).layers if x.node == "/stem/Conv"
    )
    rounded = oh.Graph(copy(model))
    rounded.set_const("stem.weight", rounded.const("stem.weight").astype(ml_dtypes.bfloat16).astype(np.float32))
    assert layer.from_weights == pytest.approx(relative_error(rounded.model, model, images(0)), rel=0.3)


def test_the_layer_with_an_outlier_comes_first():
    spiky = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
    spiky[:, 0] *= 500
    deaf = np.eye(16, dtype=np.float32)
    deaf[0] = 0
    text = "(float[8,16] x) => (float[8,16] y) { [a] p = MatMul(x, u)  [b] q = MatMul(p, v)  [c] y = MatMul(q, w) }"
    report = oh.sensitivity(parse(text, u=(16, 16), v=spiky, w=deaf))
    assert report.layers[0].node == "b"


def test_tuning_wins_back_accuracy_on_unseen_inputs():
    reference, model = oh.sample_model(), oh.sample_model()
    oh.rewrite(model, oh.rule("x * Sigmoid(x)")(lambda x: oh.op.HardSwish(x)))
    before = relative_error(model, reference, images(99))
    weights = [name for name in oh.Graph(model).initializers if name.endswith((".scale", ".shift"))]
    assert oh.fine_tune(model, reference, map(images, range(8)), weights=weights, steps=40)
    assert relative_error(model, reference, images(99)) < 0.7 * before


def test_tuning_that_cannot_help_changes_nothing():
    model = oh.sample_model()
    assert not oh.fine_tune(model, oh.sample_model(), images(0), weights="stem.weight", steps=2)
    assert model == oh.sample_model()


@pytest.mark.parametrize("name", ["minilm", "yolov8n"])
def test_real_models_are_ranked_and_tuned(corpus, name):
    path, feeds = corpus(name).path, corpus(name).feeds[0]
    int8, bf16 = (oh.sensitivity(path, feeds, precision=kind, probes=1).layers for kind in ("int8", "bf16"))
    assert int8[0].error > bf16[0].error > 0
    g = oh.Graph(onnx.load(path))
    bias = [key for key in g.initializers if key.endswith("bias")][3]
    g.set_const(bias, g.const(bias) + 0.1)
    report = oh.fine_tune(g, path, feeds, weights=bias, steps=3)
    assert report.error_after < 0.8 * report.error_before
