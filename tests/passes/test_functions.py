import onnx
import pytest

from onnx_helpers import oh
from tests.support import assert_same, copy, ops, parse

HEAD = '<domain: "local", opset_import: ["": 17, "local": 1]>'
CASES = {
    "attributes and their defaults": f"""(float[8] x) => (float[8] y) {{
            a = local.Leak<slope=0.1>(x) b = local.Leak(x) y = Sub(a, b) }}
        {HEAD} Leak <slope: float = 0.7> (x) => (y) {{ a = LeakyRelu<alpha: float = @slope>(x) y = Neg(a) }}""",
    "an attribute that is passed on, or left out": f"""(float[8] x) => (float[8] y) {{
            a = local.Outer<outer=0.3>(x) b = local.Outer(x) y = Sub(a, b) }}
        {HEAD} Outer <outer> (x) => (y) {{ y = local.Inner<slope: float = @outer>(x) }}
        {HEAD} Inner <slope> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}""",
    "an omitted input": f"""(float[8] x) => (float[8] y) <float low = {{0}}> {{
            a = local.Bound(x, low) b = local.Bound(x) y = Add(a, b) }}
        {HEAD} Bound (x, low) => (y) {{ y = Clip(x, low) }}""",
    "calls in bodies and bodies in functions": f"""(float[8] x, bool c) => (float[8] y) {{
            y = If(c) <then_branch = t () => (float[8] a) {{ a = local.Pick(x, c) }},
                       else_branch = e () => (float[8] b) {{ b = local.Pick(x, c) }}> }}
        {HEAD} Pick (p, q) => (r) {{
            r = If(q) <then_branch = t () => (float[8] x) {{ x = Neg(p) }},
                       else_branch = e () => (float[8] c) {{ c = Abs(p) }}> }}""",
}


def model_of(text):
    return parse(text, domains={"local": 1})


@pytest.mark.parametrize("text", CASES.values(), ids=CASES)
def test_inlines(text):
    model = model_of(text)
    assert oh.inline_functions(model).inlined
    assert not model.functions
    assert [entry.domain for entry in model.opset_import] == [""]
    assert_same(model_of(text), model)


def test_an_input_that_is_handed_back_and_an_overload():
    model = model_of(f"""(float[2] x) => (float[2] y, float[2] z) {{ y = local.F(x) z = local.F(x) }}
        {HEAD} F (a) => (a) {{ unused = Abs(a) }}  {HEAD} F (a) => (b) {{ b = Neg(a) }}""")
    model.ir_version = 10
    model.functions[1].overload = model.graph.node[1].overload = "negated"
    oh.inline_functions(model)
    onnx.checker.check_model(model, full_check=True)
    assert {node.output[0]: node.op_type for node in model.graph.node}.items() >= {("y", "Identity"), ("z", "Neg")}


def test_a_function_that_calls_itself_is_refused():
    model = model_of(f"(float[2] x) => (float[2] y) {{ y = local.F(x) }} {HEAD} F (a) => (b) {{ b = local.F(a) }}")
    before = copy(model)
    with pytest.raises(oh.InvalidModelError, match="calls itself"):
        oh.inline_functions(model)
    assert model == before


def test_exponential_growth_is_refused():
    levels = " ".join(
        f"{HEAD} F{n} (a) => (d) {{ b = local.F{n + 1}(a) c = local.F{n + 1}(b) d = local.F{n + 1}(c) }}"
        for n in range(20)
    )
    with pytest.raises(oh.UnsupportedError, match="limit"):
        oh.inline_functions(model_of(f"(float[2] x) => (float[2] y) {{ y = local.F0(x) }} {levels}"))


def test_a_function_of_another_opset_is_refused():
    model = model_of("""(float[2,3,4] x) => (float[2,3,4] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 11]> F (a) => (b) { b = Softmax(a) }""")
    with pytest.raises(oh.InvalidModelError, match="Softmax of opset 11"):
        oh.inline_functions(model)
    assert ops(model) == ["F"]


@pytest.mark.parametrize("name", ["ppocr_det", "silero_vad"])
def test_a_real_model_as_one_function(corpus, name):
    original = onnx.load(corpus(name).path)
    model, graph = copy(original), original.graph
    inputs = [each.name for each in (*graph.input, *graph.initializer)]
    outputs = [each.name for each in graph.output]
    model.functions.append(onnx.helper.make_function("local", "All", inputs, outputs, graph.node, model.opset_import))
    model.opset_import.add(domain="local", version=1)
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.append(onnx.helper.make_node("All", inputs, outputs, domain="local"))
    assert oh.inline_functions(model).inlined == {"local.All": 1}
    assert_same(original, model, corpus(name).feeds, tolerance=0)
