import numpy as np
import onnx
import pytest

from onnx_helpers import oh
from tests.support import copy, ops, parse, run

SKIP = "(float[N, 2] x) => (float[N, 2] y) { a = Neg(x)  b = Mul(a, w)  c = Relu(b)  y = Add(c, a) }"


def test_takes_what_lies_between_with_the_models_notes():
    model = parse(SKIP, w=(2,), spare=(2,))
    model.doc_string = "notes"
    model.metadata_props.add(key="names", value="cat")
    before = copy(model)
    part = oh.extract(model, "a", ["c"])
    onnx.checker.check_model(part, full_check=True)
    assert (ops(part), oh.Graph(part).initializers) == (["Mul", "Relu"], ["w"])
    assert part.graph.input[0].type == model.graph.input[0].type
    assert (part.doc_string, part.metadata_props, part.ir_version) == ("notes", model.metadata_props, 8)
    assert model == before
    assert isinstance(oh.extract(oh.Graph(model), outputs="b"), oh.Graph)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["b"], ["y"], "not closed: the outputs also need 'a'"),
        (["c"], ["b"], "not closed: the outputs also need 'x'"),
        (["x"], ["yy"], "did you mean 'y'"),
        (["x"], [], "at least one output"),
    ],
)
def test_says_what_is_wrong_with_a_cut(inputs, outputs, message):
    with pytest.raises(oh.UsageError, match=message):
        oh.extract(parse(SKIP, w=(2,)), inputs, outputs)


def test_cuts_at_one_output_of_several_and_at_a_weight():
    model = parse("(float[4] x) => (float[2] y) { a, b = Split(x)  y = Sum(a, b, w) }", w=(2,))
    part = oh.extract(model, ["x", "b", "w"])
    onnx.checker.check_model(part, full_check=True)
    assert not part.graph.initializer
    feeds = {"x": np.float32([1, 2, 3, 4]), "b": np.float32([10, 10]), "w": np.float32([100, 100])}
    assert run(part, feeds)[0].tolist() == [111, 112]


def test_what_a_body_reads_counts():
    model = parse("""(bool c, float[2] x) => (float[2] y) { a = Neg(x)  y = If(c) <
        then_branch = t () => (float[2] p) { p = Abs(a) }, else_branch = e () => (float[2] q) { q = Exp(a) }> }""")
    assert ops(oh.extract(model, ["c", "a"])) == ["If", "Abs", "Exp"]
    with pytest.raises(oh.UsageError, match=r"also need 'a'.*own 'x'"):
        oh.extract(model, ["c"])
    with pytest.raises(oh.UnsupportedError, match="only inside If 'y'"):
        oh.extract(model, outputs="p")


def test_a_tensor_of_unknown_type_must_be_declared():
    text = "(float[2] x) => (float[2] y) {} {{ a = my.Op(x)  y = Neg(a) }}"
    with pytest.raises(oh.UnsupportedError, match="cannot cut at 'a'"):
        oh.extract(parse(text.format(""), domains={"my": 1}), "a")
    assert ops(oh.extract(parse(text.format("<float[2] a>"), domains={"my": 1}), "a")) == ["Neg"]


@pytest.mark.parametrize(("name", "op"), [("minilm", "Softmax"), ("yolo11n_dynamic", "MaxPool")])
def test_real_models(corpus, name, op):
    model = corpus(name)
    graph = oh.load(model.path)
    node = graph.nodes(op=op)[1]
    values = oh.run(graph, model.feeds[1], [node.input[0], node.output[0]])
    head, step = oh.extract(graph, outputs=node.input[0]), oh.extract(graph, node.input, node.output)
    assert oh.validate(head) and oh.validate(step)
    middle = oh.run(head, {name: model.feeds[1][name] for name in head.inputs})
    np.testing.assert_array_equal(oh.run(step, middle)[node.output[0]], values[node.output[0]])
