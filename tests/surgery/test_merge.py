import numpy as np
import onnx
import pytest

from onnx_helpers import oh
from tests.support import copy, ops, parse, run

X = np.float32([1, 2])


def scale(source, result, factor, **options):
    text = f"(float[2] {source}) => (float[2] {result}) {{ t = Mul({source}, w)  {result} = Identity(t) }}"
    model = parse(text, w=np.float32(factor), **options)
    model.graph.node[0].name = "scale"
    return model


def results(model, **feeds):
    onnx.checker.check_model(model, full_check=True)
    return {output.name: array.tolist() for output, array in zip(model.graph.output, run(model, feeds), strict=True)}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("factor", "weights"), [(2, 1), (3, 2)])
def test_in_series_in_any_order_with_equal_weights_once(order, factor, weights):
    parts = [scale("x", "y", 2), scale("y", "z", factor)][::order]
    before = list(map(copy, parts))
    whole = oh.merge(parts)
    assert results(whole, x=X) == {"z": [2 * factor, 4 * factor]}
    assert len(whole.graph.initializer) == weights
    assert parts == before


def test_side_by_side():
    assert results(oh.merge([scale("x", "y", 2), scale("x", "y", 3)]), x=X) == {"y": [2, 4], "y_1": [3, 6]}


def test_inner_names_yield_to_any_interface():
    other = parse("(float[2] t) => (float[2] w) { w = Neg(t) }")
    assert results(oh.merge([scale("x", "y", 2), other]), x=X, t=X) == {"y": [2, 4], "w": [-1, -2]}


def test_an_output_named_as_an_earlier_input():
    assert results(oh.merge([scale("x", "y", 2), scale("y", "x", 3)]), x=X) == {"x_1": [6, 12]}


def test_names_inside_bodies_are_settled():
    second = parse(
        """(bool c, float[2] y) => (float[2] z) { z = If(c) <
        then_branch = a () => (float[2] t) { t = Mul(y, w) }, else_branch = b () => (float[2] t) { t = Neg(y) }> }""",
        w=np.float32(5),
    )
    assert results(oh.merge([scale("x", "y", 2), second]), x=X, c=np.array(True)) == {"z": [10, 20]}


@pytest.mark.parametrize(("inner", "count", "expected"), [("Neg", 2, [1, 2]), ("Abs", 4, [1, 2]), ("Relu", 4, [0, 0])])
def test_functions_of_one_name(inner, count, expected):
    def calling(source, result, op):
        header = '<domain: "my", opset_import: ["": 17, "my": 1]>'
        text = f"""(float[2] {source}) => (float[2] {result}) {{ {result} = my.Outer({source}) }}
            {header} Inner (p) => (q) {{ q = {op}(p) }}  {header} Outer (p) => (q) {{ q = my.Inner(p) }}"""
        return parse(text, domains={"my": 1})

    whole = oh.merge([calling("x", "y", "Neg"), calling("y", "z", inner)])
    assert (len(whole.functions), results(whole, x=X)) == (count, {"z": expected})


def test_an_older_opset_keeps_its_meaning():
    old = parse("(float[1, 2, 2] x) => (float[1, 2, 2] y) { y = Softmax(x) }", opset=11)
    new = parse("(float[1, 2, 2] y) => (float[1, 2, 2] z) { z = Mish(y) }", opset=18)
    whole = oh.merge([old, new])
    feeds = {"x": np.float32([[[1, 2], [3, 4]]])}
    assert oh.Graph(whole).opset == 18 and "Mish" in ops(whole)
    np.testing.assert_allclose(run(whole, feeds)[0], run(new, {"y": run(old, feeds)[0]})[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "list of models"),
        ("model.onnx", "list of models"),
        ([scale("x", "y", 2), parse("(float[3] y) => (float[3] z) { z = Neg(y) }")], "cannot join y"),
        ([scale("x", "y", 2), parse("(int64[2] x) => (int64[2] z) { z = Neg(x) }")], "cannot join x"),
        ([scale("x", "y", 2), scale("x", "y", 3), scale("y", "z", 1)], "2 parts have an output 'y'"),
        (
            [parse("(float[2] x) => (float[2] y) { y = my.Op(x) }", domains={"my": v}) for v in (1, 2)],
            "versions 1 and 2",
        ),
        ([parse("(float w) => (float y) { y = Neg(w) }", w=np.float32(v)) for v in (1, 2)], "different defaults"),
    ],
)
def test_refusals(parts, message):
    with pytest.raises(oh.Error, match=message):
        oh.merge(parts)


def test_real_models_of_different_opsets_side_by_side(corpus):
    models = [corpus("silero_vad"), corpus("ppocr_det")]
    whole = oh.merge(model.path for model in models)
    assert oh.validate(whole)
    assert oh.compare([model.path for model in models], whole, models[0].feeds[1] | models[1].feeds[1])


def dimensions(model):
    return [[dim.dim_param or dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in model.graph.input]


def test_unrelated_dimensions_of_one_name_stay_apart():
    parts = [parse(f"(float[N] {x}) => (int64[1] {y}) {{ {y} = Shape({x}) }}") for x, y in ("xy", "uv")]
    whole = oh.merge(parts)
    assert dimensions(whole) == [["N"], ["N_1"]]
    oh.simplify(whole)
    assert results(whole, x=X, u=X[:1]) == {"y": [2], "v": [1]}


def test_the_parts_of_one_model_keep_their_dimensions():
    model = parse("(float[N] x, float[N] u) => (float[N] y) { a = ReduceSum(x)  y = Add(a, u) }")
    whole = oh.merge(oh.split(model, at="a"))
    assert (dimensions(whole), whole.metadata_props[:]) == ([["N"], ["N"]], [])


def test_a_shared_input_takes_the_size_that_a_part_fixes():
    free = parse("(float[N] x) => (float[N] v) { v = Neg(x) }")
    assert dimensions(oh.merge([free, scale("x", "y", 2)])) == [[2]]
