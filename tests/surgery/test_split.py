import onnx
import pytest

from onnx_helpers import oh
from onnx_helpers.graph.access import indexed
from onnx_helpers.surgery.split import partition
from tests.support import assert_same, ops, parse

SKIP = """(float[N, 2] x, float[2] late) => (float[N, 2] y) {
    k = Constant<value = float {2}>()  v = Neg(w)
    a = Mul(x, v)  b = Pow(a, k)  c = Add(b, v)  d = Mul(c, k)  y = Sum(d, a, late) }"""


def interfaces(parts):
    return [(oh.Graph(part).inputs, oh.Graph(part).outputs) for part in parts]


def assert_round_trip(model, parts):
    for part in parts:
        onnx.checker.check_model(part, full_check=True)
    whole = oh.merge(parts)
    assert_same(model, whole, tolerance=0)
    assert oh.Graph(whole).inputs == oh.Graph(model).inputs
    assert sorted(ops(whole)) == sorted(ops(model))
    assert len(whole.graph.initializer) == len(model.graph.initializer)
    assert whole.metadata_props == model.metadata_props


@pytest.mark.parametrize("at", [["b", "c"], ["c", "b"], [["b"], ["c"]]])
def test_carries_skips_and_copies_constants(at):
    model = parse(SKIP, w=(2,))
    parts = oh.split(model, at=at)
    assert interfaces(parts) == [(["x"], ["b", "a"]), (["b"], ["c"]), (["late", "c", "a"], ["y"])]
    assert [ops(part) for part in parts] == [["Neg", "Mul", "Pow"], ["Neg", "Add"], ["Mul", "Sum"]]
    assert_round_trip(model, parts)


def test_tensors_side_by_side_are_one_cut():
    model = parse("(float[2] x) => (float[2] y) { a = Neg(x)  b = Abs(x)  y = Add(a, b) }")
    assert interfaces(oh.split(model, at=["a", "b"])) == [(["x"], ["a", "b"]), (["a", "b"], ["y"])]


@pytest.mark.parametrize(
    "model",
    [
        parse("(float[2] z, float[2] x) => (float[2] y, float[2] a) { a = Neg(x)  y = Add(a, z) }"),
        parse("(float[2] z, float[2] x) => (float[2] y, float[2] x, float[2] w) { a = Neg(x)  y = Abs(a) }", w=(2,)),
        parse("(float[2] x, float[2] w) => (float[2] y) { a = Add(x, w)  y = Mul(a, w) }", w=(2,)),
        parse("(float[2] x, float[2] w) => (float[2] y) { a = Add(x, w)  y = Mul(a, w) }", 8, 3, w=(2,)),
        parse("""(bool c, float[2] x) => (float[2] y) { a = Neg(x)  y = If(c) <
            then_branch = t () => (float[2] p) { p = Abs(a) }, else_branch = e () => (float[2] q) { q = Exp(x) }> }"""),
    ],
)
def test_odd_interfaces_come_back(model):
    assert_round_trip(model, oh.split(model, at="a"))
    assert_round_trip(model, oh.split(model, parts=2))


def test_a_random_tensor_is_carried_and_not_drawn_twice():
    model = parse("(float[2] x) => (float[2] y) { r = RandomNormal<shape = [2]>()  a = Add(x, r)  y = Sub(a, r) }")
    assert ops(oh.split(model, at="a")[1]) == ["Sub"]


def test_balanced_parts_are_cut_between_blocks():
    blocks = " ".join(
        f"u{i} = MatMul(t{i}, a{i}) d{i} = MatMul(u{i}, b{i}) t{i + 1} = Add(d{i}, t{i})" for i in range(8)
    )
    weights = {f"a{i}": (8, 32) for i in range(8)} | {f"b{i}": (32, 8) for i in range(8)}
    model = parse(f"(float[N, 8] t0) => (float[N, 8] t8) {{ {blocks} }}", **weights)
    assert [outputs for _, outputs in interfaces(oh.split(model, parts=4))] == [["t2"], ["t4"], ["t6"], ["t8"]]
    assert len(oh.split(model, parts=24)) == 24


def test_a_target_gives_the_audits_segments_and_the_hosts_work():
    text = "(float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) { a = Relu(x)  b = Tan(a)  y = Add(a, b) }"
    model = parse(text)
    parts = oh.split(model, target="mla")
    assert [(ops(part), bool(oh.audit(part, "mla"))) for part in parts] == [
        (["Relu"], True),
        (["Tan"], False),
        (["Add"], True),
    ]
    assert_round_trip(model, parts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one of"),
        ({"at": ["a"], "parts": 2}, "one of"),
        ({"at": []}, "at least one"),
        ({"at": ["x"]}, "an input or a constant"),
        ({"at": ["y"]}, "no nodes"),
        ({"parts": 0}, "from 1 to 5"),
        ({"parts": 6}, "from 1 to 5"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(oh.UsageError, match=message):
        oh.split(parse(SKIP, w=(2,)), **options)


def test_partition_takes_any_ordered_assignment():
    scope = indexed(parse(SKIP, w=(2,)))

    def parts(*groups):
        return partition(scope, [[scope.all_nodes[position] for position in group] for group in groups])

    assert [part.outputs for part in parts([], [2, 3], [4, 5, 6])] == [[], ["b", "a"], ["y"]]
    with pytest.raises(oh.UsageError, match="of the later part"):
        parts([3], [2, 4, 5, 6])
    with pytest.raises(oh.UsageError, match="'y' is in no part"):
        parts([2, 3, 4, 5])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("minilm_int8", {"parts": 4}),
        ("yolo11n_dynamic", {"parts": 3}),
        ("piper_tts", {"parts": 3}),
        ("ppocr_det", {"parts": 2}),
        ("yolov8n", {"target": "mla"}),
        ("yolo11n", {"target": "mla"}),
        ("yolov8n", {"at": ["/model.6/cv2/act/Mul_output_0"]}),
        ("minilm", {"at": ["/encoder/layer.2/attention/self/Softmax_output_0"]}),
    ],
)
def test_real_models_come_back_bit_equal(corpus, name, options):
    model = corpus(name)
    parts = oh.split(model.path, **options)
    assert len(parts) == options.get("parts", len(parts)) > 1
    assert all(oh.validate(part) for part in parts)
    whole = oh.merge(parts)
    assert oh.validate(whole)
    assert oh.compare(model.path, whole, model.feeds[1], exact=True)
    assert oh.compare(model.path, parts, model.feeds[1], exact=True)
