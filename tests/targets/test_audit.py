import json

import numpy as np
import pytest

from onnx_helpers import oh
from tests.support import copy, parse

LOWEST = np.finfo(np.float32).min


def ints(*values):
    return np.array(values, np.int64)


def model_of(body, shape="1,4,8,8", opset=17, **weights):
    model = parse(f"(float[{shape}] x) => (float y) {{ {body} }}", opset, **weights)
    model.graph.output[0].ClearField("type")
    return model


def case(target, body, reason=None, shape="1,4,8,8", opset=17, **weights):
    return pytest.param(target, model_of(body, shape, opset, **weights), reason, id=f"{target}: {body} {shape}")


@pytest.mark.parametrize(
    ("target", "model", "reason"),
    [
        case("mla", "y = Relu(x)"),
        case("mla", "y = Relu(x)", "rank must be 4, and is 3", "1,4,8"),
        case("mla", "y = Relu(x)", "not static", "n,4,8,8"),
        case("mla", "y = ArgMax<axis=1>(x)", "type must be float"),
        case("mla", "y = Sqrt(x)", "Sqrt is not supported in bfloat16"),
        case("mla-int8", "y = Sqrt(x)"),
        case("mla", "y = Softmax<axis=-3>(x)"),
        case("mla", "y = Softmax(x)", "axes must be 1, and is 3"),
        case("mla", "y = Softmax<axis=1>(x)", "and is [1, 2, 3]", opset=12),
        case("mla", "y = LayerNormalization<axis=1>(x, g)", None, "1,4,1,1", g=(4, 1, 1)),
        case("mla", "y = LayerNormalization<axis=1>(x, g)", "axes must be 1", g=(4, 8, 8)),
        case("mla", "y = MatMul(x, x)", None, "2,1,8,8"),
        case("mla", "y = MatMul(x, x)", "heads must be 1, and is 4"),
        case("mla", 'y = Einsum<equation="nchw,nchq->nqhw">(x, x)'),
        case("mla", 'y = Einsum<equation="nchw,nchw->nchw">(x, x)', "batched_product"),
        case("mla", "y = ReduceMean<axes=[1]>(x)", "axes must be other than [1]"),
        case("mla", "y = ReduceMean<axes=[2,3]>(x)", None, "1,1,200,200"),
        case("mla", "y = ReduceMean<axes=[2]>(x)", "at most 127", "1,1,200,200"),
        case("mla", "y = ReduceMean<axes=[1,2]>(x)", "at most 127", "1,200,2,2"),
        case("mla", "y = Reshape(x, s)", None, s=ints(1, 1, 4, -1)),
        case("mla", "y = Reshape(x, s)", "batch axis", s=ints(4, 1, 8, 8)),
        case("mla", "y = Reshape(x, s)", "shape must be other than 0", s=ints(0, 1, 4, -1)),
        case("mla-level3", "y = Reshape(x, s)", "at level 3", s=ints(1, 1, 4, -1)),
        case("mla", "y = Transpose<perm=[1,0,2,3]>(x)", "batch axis", "1,1,8,8"),
        case("mla", "y = Concat<axis=0>(x, x)", "batch axis"),
        case("mla", "y = Slice(x, a, b, c, d)", "steps", a=ints(-1), b=ints(-99), c=ints(3), d=ints(-1)),
        case("mla", "y = Pow(x, p)", None, p=np.float32(-0.5)),
        case("mla", "y = Pow(x, x)", "not one constant"),
        case("mla", "y = Conv(x, x)", "W must be constant"),
        case("mla", "y = Conv<strides=[1,32]>(x, w)", "at most 31, and is [1, 32]", w=(1, 4, 1, 1)),
        case("mla", "y = ConvTranspose<group=4, strides=[2,2]>(x, w)", None, w=(4, 1, 2, 2)),
        case("mla", "y = ConvTranspose<group=4, strides=[4,4]>(x, w)", "must be", w=(4, 1, 2, 2)),
        case("mla", "y, i = MaxPool<kernel_shape=[2,2]>(x)", "outputs must be 1"),
        case("mla", "y = Pad(x, p)", "axes must be 2 or 3", p=ints(0, 1, 0, 0, 0, 0, 0, 0)),
        case("mla", "y = PRelu(x, s)", None, s=(4, 1, 1)),
        case("mla", "y = PRelu(x, s)", "broadcast", s=(8,)),
        case("dla", "y = Softmax<axis=1>(x)", None, "1,9,1,1"),
        case("dla", "y = Softmax<axis=1>(x)", "other_dimensions"),
        case("dla", "y = Relu(x)", "at most 8192", "1,1,1,8400"),
        case("dla", "y = Clip(x, a)", "max must be", a=np.float32(0)),
        case("dla", "y = Conv<pads=[1,1,1,1]>(x, w)", "pads_within_kernel", w=(1, 4, 1, 1)),
        case("dla", "y = Conv(x, w)", "buffer_banks", "1,64,3,2000", w=(1, 64, 3, 3)),
        case("tidl", "y = Relu(x)", None, "4,8"),
        case("tidl", "y = Conv<strides=[1,2]>(x, w)", "uniform", w=(1, 4, 3, 3)),
        case("tidl", "y = MaxPool<kernel_shape=[2,2]>(x)", "must be"),
        case("tidl", "y = Erf(x)", "after must be Div or Mul"),
        case("tidl", "y = Cast<to=6>(x)"),
    ],
)
def test_a_node_is_judged_by_attributes_shapes_types_and_constants(target, model, reason):
    report = oh.audit(model, target)
    assert bool(report) == (reason is None)
    assert [reason in finding.reason for finding in report.findings] == ([True] if reason else [])


def test_a_general_condition_passes_over_nodes_that_have_no_such_thing():
    every = {"kernel": {"max": 3}, "scales": 2, "exponent": 2, "buffer_banks": {"max": 9}, "max": 6, "pads": 0}
    target = oh.target(None, every=every, operators=["Conv", "Softmax", "Mul"])
    model = model_of("a = Softmax(x) b = Mul(a, a) y = Conv(b, w)", w=(1, 4, 5, 5))
    assert [finding.op for finding in oh.audit(model, target).findings] == ["Conv"]


def test_segments_are_as_few_as_the_dependencies_allow():
    body = "a = Conv(x, w) b = Round(a) c = Conv(b, w) d = Conv(x, w) e = Floor(d) f = Conv(e, w) y = Add(c, f)"
    report = oh.audit(model_of(body, w=(4, 4, 1, 1)))
    assert [finding.node for finding in report.findings] == ["b", "e"]
    assert [row(each) for each in report.segments] == [
        (("a", "d"), 0.5, 1024, 2048),
        (("c", "f", "y"), 0.5, 2048, 1024),
    ]


def row(segment):
    return segment.nodes, segment.share, segment.bytes_in, segment.bytes_out


def test_what_a_body_reads_crosses_to_the_host():
    branch = "g () => (float[1,4,8,8] o) { o = Neg(a) }"
    body = f"a = Relu(x) b = If<then_branch={branch}, else_branch={branch}>(c) y = Relu(b)"
    report = oh.audit(parse(f"(float[1,4,8,8] x, bool c) => (float[1,4,8,8] y) {{ {body} }}"))
    assert [(each.nodes, each.bytes_out) for each in report.segments] == [(("a",), 1024), (("y",), 1024)]


def test_a_computed_constant_is_a_finding_that_cuts_nothing():
    model = model_of("a = Relu(x) s = Shape(a) y = Reshape(a, s)")
    before = copy(model)
    report = oh.audit(model)
    assert [(each.op, each.fix) for each in report.findings] == [("Shape", "oh.fold_constants removes it")]
    assert len(report.segments) == 1
    assert oh.audit(model, "dla")
    assert model == before


def test_an_operator_of_another_domain_can_be_listed():
    text = "(float[1,4,8,8] x) => (float[1,4,8,8] y) { y = my.Warp<taps=3>(x) }"
    model = parse(text, domains={"my": 1})
    assert "my.Warp is not supported" in oh.audit(model).findings[0].reason
    assert oh.audit(model, oh.target(None, operators={"my.Warp": {"taps": 3}}))
    assert not oh.audit(model, oh.target(None, operators={"my.Warp": {"taps": 4}}))


def test_boxes_and_scores_under_one_scale_are_a_warning_in_int8():
    (warning,) = oh.audit(oh.sample_model(), "mla-int8").warnings
    assert "INT8 scale" in warning.reason
    assert oh.audit(oh.sample_model(), "mla").warnings == []
    for body in ("a = Sigmoid(x) y = Concat<axis=1>(a, a)", "a = Sigmoid(x) b = Concat<axis=1>(a, x) y = Relu(b)"):
        assert oh.audit(model_of(body), "mla-int8").warnings == []


@pytest.mark.parametrize(
    ("target", "value", "count"), [("mla", LOWEST, 1), ("mla", -1e30, 0), ("dla", 7e4, 1), ("dla", -np.inf, 0)]
)
def test_a_constant_that_overflows_is_a_warning(target, value, count):
    report = oh.audit(model_of("y = Mul(x, c)", c=np.float32(value)), target)
    assert report
    assert ["overflows" in each.reason for each in report.warnings] == [True] * count


def test_the_report_groups_by_cause_and_converts(tmp_path):
    oh.save(oh.sample_model(), tmp_path / "model.onnx")
    report = oh.audit(tmp_path / "model.onnx")
    assert str(report).count("rank must be 4") == 1
    assert json.loads(json.dumps(report.to_dict()))["findings"][0].keys() == {"node", "op", "cause", "reason", "fix"}


@pytest.mark.parametrize(("quotient", "is_accepted"), [("x, norm", True), ("norm, x", False), ("other, norm", False)])
def test_the_mla_takes_a_norm_only_within_a_normalization(quotient, is_accepted):
    body = f"norm = ReduceL2<axes=[1]>(x)  y = Div({quotient})"
    model = parse(f"(float[1,3,2,2] x, float[1,3,2,2] other) => (float[1,3,2,2] y) {{ {body} }}", 17)
    assert (bool(oh.audit(model)), bool(oh.lower(model))) == (is_accepted, True)
