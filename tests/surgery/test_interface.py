import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnx_helpers import oh
from tests.support import assert_same, copy, ops, parse, random_feeds, run

BRANCHES = """then_branch=a () => (float[N, 3] p) {inner = Add(x, w) p = Neg(inner)},
    else_branch=b () => (float[N, 3] q) {q = Neg(z)}"""


def declared(values):
    return {v.name: [d.dim_param or d.dim_value or None for d in v.type.tensor_type.shape.dim] for v in values}


def pair(ir=None):
    nodes = "k = Constant<value_float=2.0>() a = Add(x, z) b = Mul(a, w) c = Mul(b, k) y = Concat<axis=0>(c, x)"
    return parse(f"(float[N, 3] x, float[N, 3] z) => (float[rows, 3] y) <float[N, 3] a> {{ {nodes} }}", ir=ir, w=(3,))


def branching():
    return parse(
        f"(float[N, 3] x, float[N, 3] z, bool c, float spare) => (float[N, 3] y) {{ y = If(c) <{BRANCHES}> }}", w=(3,)
    )


def test_fixing_reaches_the_inputs_that_share_the_name():
    model = pair()
    oh.set_input_shapes(model, {"x": (2, 3)})
    assert declared([*model.graph.input, *model.graph.output]) == {"x": [2, 3], "z": [2, 3], "y": [4, 3]}
    assert not model.graph.value_info
    assert_same(pair(), model, [random_feeds(model)])


def test_freeing_reaches_bodies():
    model = branching()
    oh.set_input_shapes(model, {"x": [2, 3]})
    oh.annotate_shapes(model)
    oh.set_input_shapes(model, {"x": ["rows", 3], "z": ["rows", 3]})
    assert declared(model.graph.output) == {"y": ["rows", 3]}
    assert_same(branching(), model)


@pytest.mark.parametrize(
    ("shapes", "error", "words"),
    [
        ({"image": [1, 3, 64, 64]}, oh.NotFoundError, "did you mean 'images'"),
        ({"images": [3, 64, 64]}, oh.UsageError, "has 4 dimensions"),
        ({"images": "1,3,64,64"}, oh.UsageError, "must be a list"),
        ({"images": [1, 3, 64, 6.5]}, oh.UsageError, "6.5"),
        ({"images": [1, 4, 64, 64]}, oh.UnsupportedError, "/stem/Conv"),
        ({"images": [1, 3, 128, 128]}, oh.UnsupportedError, "/attention/Reshape"),
        ({"images": ["N", 3, 64, 64]}, oh.UnsupportedError, "set_batch"),
        ({"images": [1, 3, None, None]}, oh.UnsupportedError, "/attention/Reshape"),
    ],
)
def test_shapes_that_cannot_be(shapes, error, words):
    model = oh.sample_model()
    with pytest.raises(error, match=words):
        oh.set_input_shapes(model, shapes)
    assert model == oh.sample_model()


def test_expose():
    model = pair()
    assert [change.name for change in oh.expose(model, ["a", "y", "a"]).changes] == ["a"]
    onnx.checker.check_model(model, full_check=True)
    feeds = random_feeds(model)
    np.testing.assert_array_equal(run(model, feeds)[1], feeds["x"] + feeds["z"])
    with pytest.raises(oh.UnsupportedError, match="only inside If"):
        oh.expose(branching(), "inner")


@pytest.mark.parametrize("keep_default", [False, True])
def test_constants_to_inputs_and_back(keep_default):
    model, feeds = pair(), random_feeds(pair())
    values = {"w": numpy_helper.to_array(model.graph.initializer[0]), "k": np.array(2, "float32")}
    oh.const_to_input(model, ["w", "k"], keep_default=keep_default)
    onnx.checker.check_model(model, full_check=True)
    assert len(model.graph.initializer) == 2 * keep_default
    np.testing.assert_array_equal(run(model, feeds if keep_default else feeds | values)[0], run(pair(), feeds)[0])
    assert not run(model, feeds | values | {"k": np.array(0, "float32")})[0][:2].any()
    oh.input_to_const(model, dict.fromkeys(values) if keep_default else {"w": values["w"].tolist(), "k": 2})
    assert [value.name for value in model.graph.input] == ["x", "z"]
    assert_same(pair(), model)


def test_a_constant_input_settles_its_named_dimensions():
    model = pair()
    oh.input_to_const(model, {"z": np.ones((5, 3))})
    assert declared([*model.graph.input, *model.graph.output]) == {"x": [5, 3], "y": [10, 3]}


@pytest.mark.parametrize(
    ("call", "argument", "words"),
    [
        (oh.input_to_const, {"z": np.ones((5, 4))}, "has the shape"),
        (oh.input_to_const, {"z": "text"}, "holds float32"),
        (oh.input_to_const, {"z": np.ones((5, 3)), "x": None}, "no default"),
        (oh.input_to_const, {"w": 1}, "no input"),
        (oh.const_to_input, ["w", "a"], "not a constant"),
        (oh.expose, ["a", "absent"], "no tensor"),
    ],
)
def test_a_refusal_changes_nothing(call, argument, words):
    model = pair()
    with pytest.raises(oh.Error, match=words):
        call(model, argument)
    assert model == pair()


def test_inputs_that_only_a_body_reads_stay():
    model = branching()
    assert [change.name for change in oh.drop_unused_inputs(model).changes] == ["spare"]
    assert [value.name for value in model.graph.input] == ["x", "z", "c"]


@pytest.mark.parametrize("name", ["minilm", "ppocr_det"])
def test_corpus(corpus, name):
    original, feeds = onnx.load(corpus(name).path), corpus(name).feeds[0]
    expected, model = run(original, feeds), copy(original)
    graph = oh.Graph(model)

    oh.set_input_shapes(model, {key: array.shape for key, array in feeds.items()})
    assert list(declared(model.graph.output).values()) == [list(array.shape) for array in expected]

    node = next(node for node in model.graph.node if node.op_type in ("Conv", "MatMul"))
    oh.expose(model, node.output)
    weight = {node.input[1]: graph.const(node.input[1])}
    oh.const_to_input(model, weight)
    *outputs, inner = run(model, feeds | weight)
    assert list(inner.shape) == declared(model.graph.output)[node.output[0]]
    np.testing.assert_allclose(outputs[0], expected[0], atol=1e-5)

    oh.input_to_const(model, weight)
    graph.add_input("spare", [1])
    oh.drop_unused_inputs(model)
    onnx.checker.check_model(model, full_check=True)
    assert graph.inputs == [value.name for value in original.graph.input]
    np.testing.assert_allclose(run(model, feeds)[0], expected[0], atol=1e-5)


def test_a_branch_that_the_shapes_rule_out_goes():
    text = """(float[N] x) => (float[?] y) <int64 one = {1}, int64[1] front = {0}> {
        n = Size(x)
        single = Equal(n, one)
        y = If(single) <then_branch=a () => (float[?] p) {s = Squeeze(x, front) p = Unsqueeze(s, front)},
                        else_branch=b () => (float[?] q) {q = Neg(x)}>
    }"""
    model = parse(text)
    oh.set_input_shapes(model, {"x": [2]})
    assert_same(parse(text), model, [random_feeds(model)])


def test_nested_branches_in_the_corpus(corpus):
    original, feeds = onnx.load(corpus("silero_vad").path), corpus("silero_vad").feeds[0]
    model = copy(original)
    shapes = {name: feeds[name].shape for name in ("input", "state")}
    with pytest.raises(oh.RunError):  # so the branch for the other sample rate may go
        oh.run(original, feeds | {"sr": np.array(8000)})
    oh.set_input_shapes(model, shapes)
    assert "If" not in ops(model)
    oh.input_to_const(model, {"sr": feeds["sr"]})
    oh.annotate_shapes(model)
    onnx.checker.check_model(model, full_check=True)
    results = run(model, {name: array for name, array in feeds.items() if name != "sr"})
    np.testing.assert_allclose(results[0], run(original, feeds)[0], atol=1e-6)
