import numpy as np
import onnx
import pytest

from onnx_helpers import oh
from tests.support import copy, parse, run

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
CAMERA = {"dtype": "uint8", "layout": "NHWC", "bgr": True, "scale": 1 / 255, "mean": MEAN, "std": STD}
IO = "(float[N,3,6,8] x) => (float[N,?,?,?] y) "


def check(model, size=(2, 6, 8, 3), tolerance=1e-5, **options):
    before = copy(model)
    report = oh.add_preprocessing(model, **CAMERA, **options)
    onnx.checker.check_model(model, full_check=True)
    raw = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    prepared = ((raw[..., ::-1] / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)
    for got, want in zip(run(model, {report.input: raw}), run(before, {report.input: prepared}), strict=True):
        np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max())
    return report


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("{ y = Conv(x, w) }", []),
        ("{ y = Conv(x, w, b) }", []),
        ("{ p = Conv(x, w, b) q = Conv(x, w) y = Add(p, q) }", []),
        ("{ p = Conv(x, w) y = Conv(p, w) }", []),
        ("{ y = Conv<pads = [1, 0, 0, 0]>(x, w, b) }", ["Sub"]),
        ('{ y = Conv<auto_pad = "SAME_UPPER">(x, w) }', ["Sub"]),
        ("{ y = Conv<group = 3>(x, depthwise) }", ["Sub", "Mul", "Gather"]),
        ("{ p = Conv<pads = [1, 1, 1, 1]>(x, w) y = Add(p, x) }", ["Sub", "Mul", "Gather"]),
        ("{ v = Neg(w) y = Conv(x, v) }", ["Sub", "Mul", "Gather"]),
    ],
)
def test_folds_only_where_exact(body, left, opset):
    model = parse(IO + body, opset, w=(3, 3, 3, 3), b=(3,), depthwise=(3, 1, 1, 1))
    assert check(model).added == ["Transpose", "Cast", *left]


def test_a_model_with_channels_last():
    model = parse("(float[1,6,8,3] x) => (float[1,6,8,3] y) { y = Identity(x) }")
    with pytest.raises(oh.UsageError, match="model_layout"):
        oh.add_preprocessing(model, mean=MEAN)
    oh.add_preprocessing(model, mean=MEAN, model_layout="NHWC")
    np.testing.assert_allclose(run(model, {"x": np.zeros((1, 6, 8, 3), np.float32)})[0][0, 0, 0], -MEAN, 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"mean": [1, 2]},
        {"std": 0},
        {"mean": "x"},
        {"layout": "NHW"},
        {"dtype": "pixels"},
        {"input": "z"},
        {"scale": 1e300},
    ],
)
def test_bad_options_change_nothing(options):
    model = parse(IO + "{ y = Conv(x, w) }", w=(3, 3, 3, 3))
    before = copy(model)
    with pytest.raises(oh.Error):
        oh.add_preprocessing(model, **options)
    assert model == before


@pytest.mark.parametrize(("name", "size"), [("resnet50", (1, 224, 224, 3)), ("yolo11n_dynamic", (2, 64, 96, 3))])
def test_real_models(corpus, name, size):
    assert "scale" in check(onnx.load(corpus(name).path), size, tolerance=1e-3).folded
