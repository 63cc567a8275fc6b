import json

import onnx
import pytest
from onnx import TensorProto, helper

from onnx_helpers import oh
from tests.support import copy, parse

IO = "(float[2] x, bool c) => (float[2] y) "
BRANCHES = (
    "{{ y = If(c) <then_branch = t () => (float[2] p) {{ {} }}, else_branch = e () => (float[2] q) {{ q = Abs(x) }}> }}"
)


def found(model):
    return {(each.kind, each.node, each.tensor) for each in oh.validate(model).problems}


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("{ y = Neg(z) }", ("dangling input", "y", "z")),
        ("{ z = Neg(x) }", ("dangling output", None, "y")),
        ("{ y = Neg(x) y = Abs(x) }", ("two producers", "y", "y")),
        ("{ y = Add(x, y) }", ("cycle", "y", "y")),
        ("{ a = Add(x, y) y = Neg(a) }", ("cycle", "y", "a")),
        ("{ y = Add(x, c) }", ("type clash", "y", "y")),
        ("{ a = Add(x, three) b = Neg(a) y = Neg(b) }", ("shape clash", "a", "a")),
        ("{ y = Neg(three) }", ("shape clash", "y", "y")),
        ("{ y = Cast<to = 7>(x) }", ("type clash", "y", "y")),
        ("{ y = Nge(x) }", ("bad node", "y", None)),
        ("{ y = Neg<axis = 1>(x) }", ("bad node", "y", None)),
        ("{ y = other.Op(x) }", ("bad node", "y", None)),
        (BRANCHES.format("p = Neg(z)"), ("dangling input", "p", "z")),
        (BRANCHES.format("p = Add(x, three)"), ("shape clash", "p", "p")),
        (BRANCHES.format("p = Neg(y)"), ("cycle", "y", "y")),
    ],
)
def test_one_problem_is_told_once(body, problem):
    assert found(parse(IO + body, three=(3,))) == {problem}


def test_all_problems_at_once():
    body = "{ a = Neg(missing) b = Neg(x) b = Abs(x) d = Neg(e) e = Neg(d) f = Add(x, c) g = Add(x, w) y = Neg(x) }"
    report = oh.validate(model := parse(IO + body, w=(3,)))
    assert not report
    assert {kind for kind, _, _ in found(model)} == {
        "dangling input",
        "two producers",
        "cycle",
        "type clash",
        "shape clash",
    }
    assert "'x' float[2], 'w' float[3]" in repr(report)
    assert json.loads(json.dumps(report.to_dict()))["problems"][0]["tensor"] == "missing"


def test_order_stale_shapes_and_other_domains_are_no_problem():
    model = parse(IO + "{ y = other.Op(b) b = Abs(a) a = Neg(x) }", domains={"other": 1})
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.INT8, [7]))
    before = copy(model)
    report = oh.validate(model)
    assert report
    assert not report.sorted
    assert model == before


def test_it_ends_with_the_check_of_onnx():
    model = parse(IO + "{ y = Neg(x) }")
    model.graph.name = ""
    assert found(model) == {("onnx check", None, None)}


def test_an_output_without_a_rank():
    model = parse(IO + "{ y = Neg(x) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert "which is float[2]" in repr(oh.validate(model))


@pytest.mark.parametrize("size", [2, 2000])
@pytest.mark.parametrize("lie", [1, -1])
def test_data_that_does_not_fit(size, lie):
    model = parse(IO + "{ y = Neg(x) }", w=(size,))
    model.graph.initializer[0].dims[0] += lie
    assert found(model) == {("bad data", None, "w")}


def test_external_data_that_was_not_loaded(tmp_path):
    onnx.save(parse(IO + "{ y = Neg(x) }", w=(2000,)), tmp_path / "m.onnx", save_as_external_data=True)
    assert oh.validate(tmp_path / "m.onnx")
    assert "was not loaded" in repr(oh.validate(onnx.load(tmp_path / "m.onnx", load_external_data=False)))


@pytest.mark.parametrize(
    ("callees", "kinds"),
    [
        ([0], ["recursive function"]),
        ([1, 2, 1], ["recursive function"]),
        ([*range(1, 40), None], ["nesting"]),
        ([1, None], []),
    ],
)
def test_calls(callees, kinds):
    heading = '<domain: "f", opset_import: ["": 17, "f": 1]>'
    functions = "".join(
        f"{heading} F{i}(a) => (b) {{ b = {'Neg' if to is None else f'f.F{to}'}(a) }}" for i, to in enumerate(callees)
    )
    model = parse(IO + "{ y = f.F0(x) }" + functions, domains={"f": 1})
    assert [each.kind for each in oh.validate(model).problems] == kinds


def test_bodies_past_the_limit():
    model = parse(IO + "{ }")
    graph = model.graph
    for _ in range(30):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    assert [each.kind for each in oh.validate(model).problems] == ["nesting"]
