import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_helpers import oh
from tests.support import copy, ops, parse, run

op = oh.op
X = np.float32([-1, 2])
CHAIN = """(float[2] x) => (float[2] y, float[2] z) <float[2] w = {2, 3}> {
    [relu] a = Relu(x)
    [mul] b = Mul(w, a)
    [add] y = Add(b, w)
    [neg] z = Neg(a)
}"""
BRANCHES = """(float[2] x, bool c) => (float[2] y) {
    [relu] a = Relu(x)
    [pick] y = If(c) <
        then_branch = yes () => (float[2] t) { t = Neg(a) },
        else_branch = no () => (float[2] t) { t = Abs(x) }>
}"""


def results(g, **feeds):
    onnx.checker.check_model(g.model, full_check=True)
    return [value.tolist() for value in run(g.model, {"x": X, **feeds})]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda g: g.insert(lambda a: a + 1, after="relu"), [[4, 12], [-1, -3]]),
        (lambda g: g.insert(lambda a: a + 1, after="a", before="mul"), [[4, 12], [0, -2]]),
        (lambda g: g.insert(op.Neg, before="neg"), [[2, 9], [0, 2]]),
        (lambda g: g.insert(op.Neg, after="x"), [[4, 3], [-1, 0]]),
        (lambda g: g.insert(lambda y: y * y, after="y"), [[4, 81], [0, -2]]),
        (lambda g: g.insert(op.Neg, after="w"), [[-2, -9], [0, -2]]),
        (lambda g: g.remove("relu"), [[0, 9], [1, -2]]),
        (lambda g: g.remove("mul"), [[2, 5], [0, -2]]),
        (lambda g: g.remove("add"), [[0, 6], [0, -2]]),
        (lambda g: (g.remove("relu"), g.remove("neg")), [[0, 9], [-1, 2]]),
        (lambda g: g.replace("add", op.Sub), [[-2, 3], [0, -2]]),
        (lambda g: g.replace("relu", op.Abs("x") * 2), [[6, 15], [-2, -4]]),
        (lambda g: g.replace("relu", np.float32([1, 1])), [[4, 6], [-1, -1]]),
        (lambda g: g.replace("neg", onnx.helper.make_node("Abs", ["x"], ["z"])), [[2, 9], [1, 2]]),
        (lambda g: g.replace("relu", [1, 2]), [[4, 9], [-1, -2]]),
        (lambda g: g.replace("relu", op.Abs("x", name="relu", outputs="a")), [[4, 9], [-1, -2]]),
        (lambda g: g.rewire("w", np.ones(2)), [[1, 3], [0, -2]]),
        (lambda g: g.insert(lambda a: a - op.ReduceSum(a, axes=0), after="a"), [[-2, 3], [2, 0]]),
        (lambda g: g.insert(lambda a: a - op.TopK(a, k=1, outputs=2), after="a"), [[-2, 3], [2, 0]]),
        (lambda g: g.insert(lambda a: op.Where(op.Less(a, 1), np.float32(1), 0), after="a"), [[4, 3], [-1, 0]]),
        (lambda g: g.insert(lambda a: a / "z", after="a") and g.replace("neg", [2, 2]), [[2, 6], [2, 2]]),
        (lambda g: g.rewire("a", "x", readers="neg"), [[2, 9], [1, -2]]),
        (lambda g: g.rewire("a", op.Neg("a")), [[2, -3], [0, 2]]),
        (lambda g: g.set_const("w", [5, 5], readers="add"), [[5, 11], [0, -2]]),
        (lambda g: g.set_const("w", [5, 5], readers=g.consumers("w")), [[5, 15], [0, -2]]),
        (lambda g: (g.rename("a", "q"), g.rename("w", "v"), g.rename("q", "w")), [[2, 9], [0, -2]]),
    ],
)
def test_an_edit_does_what_it_says_and_keeps_the_outputs(edit, expected):
    g = oh.Graph(parse(CHAIN))
    edit(g)
    assert g.outputs == ["y", "z"]
    assert results(g) == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.set_const("w", [5, 5]), "shared by 2 nodes"),
        (lambda g: g.rename("a", "b"), "already"),
        (lambda g: g.rename_node("relu", "neg"), "already"),
        (lambda g: g.remove_const("w"), "still read by 'mul'"),
        (lambda g: g.remove_input("x"), "still read by 'relu'"),
        (lambda g: g.add_const("a", 1), "already"),
        (lambda g: g.insert(op.Neg, after="x", before="neg"), "no edge"),
        (lambda g: g.insert(lambda a: op.Rleu(a * 2), after="a"), "did you mean 'Relu'"),
        (lambda g: g.insert(lambda a: op.Gelu(a + 1), after="a"), "Gelu needs opset 20"),
        (lambda g: g.insert(lambda a: op.Softmax(a, axsi=0), after="a"), "did you mean 'axis'"),
        (lambda g: g.insert(lambda a: op.Concat(a, a), after="a"), "needs axis"),
        (lambda g: g.insert(lambda a: op.Cast(a, to=np.int32) * 0.5, after="a"), "does not fit in int32"),
        (lambda g: g.replace("relu", op.Neg("a")), "use Graph.insert"),
        (lambda g: g.rewire("a", "y", readers="mul"), "computed from it"),
        (lambda g: g.rewire("y", "a"), "no node reads"),
        (lambda g: g.replace("relu", ["x", "w"]), "has 1 outputs"),
        (lambda g: g.insert(lambda a: op.Cast(a, to=np.float16) + 1e-12, after="a"), "does not fit in float16"),
        (lambda g: g.add(op.Concat(["a", "b"], axis=0)), "is not a tensor"),
        (lambda g: g.add_input("k", "abc", "float33"), "give a dtype"),
        (lambda g: g.consumers(g.node("relu")), "expected the name of a tensor"),
        (lambda g: g.set_attrs("relu", alpha=1), "no attribute of Relu"),
        (lambda g: g.remove(onnx.helper.make_node("Relu", ["x"], ["a"], "relu")), "is a copy"),
        (lambda g: g.reorder(outputs=["q"]), "no output is named"),
    ],
)
def test_a_failed_edit_says_why_and_changes_nothing(edit, message):
    model = parse(CHAIN)
    before, held = model.SerializeToString(), model.graph.node[:]
    with pytest.raises(oh.Error, match=message):
        edit(oh.Graph(model))
    assert model.SerializeToString() == before
    assert all(was is now for was, now in zip(held, model.graph.node, strict=True))


def test_held_and_returned_nodes_stay_live():
    g = oh.Graph(parse(CHAIN))
    held, inserted = g.node("neg"), g.insert(op.Abs, after="x")
    g.remove("mul")
    g.sort()
    held.name, inserted.name = "last", "first"
    assert [node.name for node in g.model.graph.node] == ["first", "relu", "add", "last"]


def test_a_node_removed_without_reconnecting_can_be_made_good():
    g = oh.Graph(parse(CHAIN))
    g.remove("relu", reconnect=False)
    g.add(op.Abs("x", outputs="a"))
    assert results(g) == [[4, 9], [-1, -2]]


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 18, 21])
def test_settings_go_where_the_opset_has_them(opset):
    g = oh.Graph(parse("(float[2] x) => (float[2] y) { y = Relu(x) }", opset))

    def make(x):
        rows = op.Pad(op.Unsqueeze(op.Clip(x, min=-0.5), axes=[0]), pads=[0, 0, 1, 0])
        top, bottom = op.Split(op.Slice(rows, [0], [2], [1]), axis=0, outputs=2)
        return op.ReduceMean(op.ReduceSum(op.Concat(top, bottom, top, axis=0), axes=[0]), axes=[0], keepdims=0)

    g.replace("y", make)
    assert results(g) == [[-1, 4]]


def test_numbers_take_the_other_operand_s_type():
    g = oh.Graph(parse("(float16[2] x) => (float16[2] y) { y = Relu(x) }"))
    assert g.const(g.insert(lambda x: 2 * x, after="x").input[0]).dtype == np.float16


def test_a_long_expression_does_not_recurse():
    g, chain = oh.Graph(parse(CHAIN)), "x"
    for _ in range(3000):
        chain = op.Neg(chain)
    g.replace("neg", chain)
    assert results(g)[1] == [-1, 2]


@pytest.mark.parametrize("dtype", [np.bool_, np.uint64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4, object])
def test_constants_of_every_type_come_back(dtype):
    g, array = oh.Graph(parse(CHAIN)), np.array(["a", "ü", ""] if dtype is object else [1, 0, 1]).astype(dtype)
    g.add_const("k", array)
    assert (g.const("k").dtype, g.const("k").tolist()) == (array.dtype, array.tolist())


def test_the_interface_is_edited():
    g = oh.Graph(parse(CHAIN))
    g.add_output("mul")
    g.remove_output("y")
    g.add_input("a")
    g.reorder(inputs=["a"], outputs=["b"])
    assert g.cleanup() == 2
    g.remove_input("x")
    g.rename("b", "product")
    onnx.checker.check_model(g.model, full_check=True)
    assert (g.inputs, g.outputs) == (["a"], ["product", "z"])
    assert run(g.model, {"a": X})[0].tolist() == [-2, 6]


def test_ir3_lists_exactly_its_constants_as_inputs():
    g = oh.Graph(parse("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", 9, 3, w=X))
    g.replace("y", lambda x, w: x + 1)
    g.cleanup()
    assert (g.inputs, len(g.model.graph.input), g.model.ir_version) == (["x"], 2, 3)
    assert results(g) == [[0, 3]]


def test_edits_reach_into_bodies():
    g = oh.Graph(parse(BRANCHES))
    assert g.cleanup() == 0
    g.rename("a", "t")  # which both branches define
    g.insert(lambda t: t + 1, after="t")
    assert results(g, c=np.array(True)) == [[-1, -3]]
    body = g.body("pick", "then_branch")
    body.replace(body.nodes()[0], op.Identity("x"))
    assert g.cleanup() == 2
    assert results(g, c=np.array(True)) == [[-1, 2]]
    assert results(g, c=np.array(False)) == [[1, 2]]


def test_an_outer_tensor_may_take_a_name_that_a_body_has():
    g = oh.Graph(parse(BRANCHES))
    g.add_const("t", X)
    g.rewire("a", "t")
    assert results(g, c=np.array(True)) == [[1, -2]]


def test_a_body_s_input_hides_an_outer_tensor():
    g = oh.Graph(
        parse("""(float[2] x) => (float[2] y) <int64 n = {2}, bool go = {1}> {
            a = Identity(x)
            y = Loop(n, go, x) <body = step (int64 i, bool c, float[2] x) => (bool d, float[2] next) {
                d = Identity(c)
                next = Add(x, a)
            }>
        }""")
    )
    g.remove("a")
    assert results(g) == [[-3, 6]]


def messy_edits(g):
    g.insert(lambda a: a * np.float32([1, 2]), after="a")
    g.remove("mul")
    g.rename("x", "input")
    g.replace("neg", op.LeakyRelu)
    g.set_attrs("z", alpha=3)
    g.set_const("w", [7, 7])
    g.add_output("a")
    g.rename("y", "sum")
    g.remove_output("sum")
    g.cleanup()


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_an_editing_block_that_raises_is_undone_with_every_node_live(failure):
    model = parse(CHAIN)
    before, held = copy(model), model.graph.node[:]
    with pytest.raises(failure), oh.Graph(model).editing() as g:
        messy_edits(g)
        raise failure
    assert model == before
    assert all(was is now for was, now in zip(held, model.graph.node, strict=True))


def test_a_transaction_takes_back_hand_edits_too():
    model = parse(CHAIN)
    before, held = copy(model), model.graph.node[0]
    with pytest.raises(ValueError, match="stop"), oh.Graph(model).transaction() as g:
        messy_edits(g)
        held.op_type, model.doc_string = "Abs", "edited"
        model.graph.node.add(op_type="Neg")
        raise ValueError("stop")
    assert model == before
    assert model.graph.node[0] is held


def test_a_failed_call_inside_a_block_leaves_the_others_standing():
    g = oh.Graph(parse(CHAIN))
    with g.editing():
        g.remove("mul")
        with pytest.raises(oh.NotFoundError):
            g.insert(lambda a: op.Nope(a + 1), after="a")
        g.remove("relu")
    assert ops(g.model) == ["Add", "Neg"]
    assert results(g) == [[1, 5], [1, -2]]


def test_a_failed_call_that_ends_a_block_leaves_nothing_behind():
    model = parse(CHAIN)
    with pytest.raises(oh.NotFoundError), oh.Graph(model).editing() as g:
        g.insert(lambda a: op.Nope(a + 1), after="a")
    assert model == parse(CHAIN)


def test_a_hand_edit_inside_an_editing_block_is_caught():
    g = oh.Graph(parse(CHAIN))
    with pytest.raises(oh.UsageError, match="'neg' changed by hand"), g.editing():
        g.node("neg").input[0] = "x"


def test_a_hand_edit_of_an_attribute_that_the_block_has_read_is_caught():
    g = oh.Graph(parse("(float[2] x) => (float[2] y) { y = LeakyRelu<alpha=0.1>(x) }"))
    with pytest.raises(oh.UsageError, match="changed by hand"), g.editing():
        g.node("y").attribute[0].f = g.attrs("y")["alpha"] * 2


def test_an_output_is_declared_anew():
    g = oh.Graph(parse(CHAIN))
    g.insert(lambda y: op.Cast(y, to=np.int32), after="y")
    g.add_output("y")
    assert results(g) == [[2, 9], [0, -2]]


def test_a_graph_with_weights_on_disk_can_be_pickled(tmp_path):
    oh.save(oh.sample_model(), tmp_path / "model.onnx")
    assert pickle.loads(pickle.dumps(oh.load(tmp_path / "model.onnx"))).model == oh.sample_model()


def test_a_copy_is_independent():
    g = oh.Graph(parse(CHAIN))
    g.copy().remove("mul")
    assert "Mul" in ops(g.model)
