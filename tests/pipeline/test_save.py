import onnx
import pytest
from onnx import TensorProto, helper

from onnx_helpers import oh
from tests.support import copy, ops, parse

TEXT = "(float[2,32] x) => (float[2,32] y) { a = MatMul(x, w) y = Neg(a) }"


def test_it_sorts_and_strips_a_copy(tmp_path):
    model = parse(TEXT, w=(32, 32))
    model.graph.node.reverse()
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.INT8, [7]))
    before = copy(model)
    report = oh.save(model, tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    assert (ops(saved), len(saved.graph.value_info)) == (["MatMul", "Neg"], 0)
    assert report.size == (tmp_path / "m.onnx").stat().st_size
    assert model == before


@pytest.mark.parametrize(("ir", "opset"), [(3, 8), (onnx.IR_VERSION, onnx.defs.onnx_opset_version())])
def test_everything_else_is_kept(tmp_path, ir, opset):
    model = parse(TEXT, opset=opset, ir=ir, w=(32, 32))
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [32, 32]))
    for part in (model, model.graph, model.graph.node[0], model.graph.initializer[0]):
        part.doc_string = "said"
        part.metadata_props.add(key="names", value="cat")
    oh.save(model, tmp_path / "a.onnx")
    oh.save(oh.load(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert onnx.load(tmp_path / "b.onnx") == model


def test_an_invalid_model_is_not_written(tmp_path):
    with pytest.raises(oh.InvalidModelError, match=r"(?s)1 problem.*dangling input +a +w"):
        oh.save(parse(TEXT), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_bad_destinations(tmp_path):
    model = parse(TEXT, w=(32, 32))
    with pytest.raises(oh.FileError, match="does not exist"):
        oh.save(model, tmp_path / "no" / "m.onnx")
    with pytest.raises(oh.FileError, match="a folder"):
        oh.save(model, tmp_path)
    with pytest.raises(oh.UsageError, match="the model and then"):
        oh.save(tmp_path / "m.onnx", model)


@pytest.mark.parametrize("name", ["ppocr_det", "silero_vad", "minilm_int8", "yolov8n"])
def test_real_models_come_back_the_same(corpus, tmp_path, name):
    oh.save(oh.load(corpus(name).path), tmp_path / "m.onnx")
    original = onnx.load(corpus(name).path)
    del original.graph.value_info[:]
    assert onnx.load(tmp_path / "m.onnx") == original
