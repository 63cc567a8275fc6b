import numpy as np
import onnx
import pytest

from onnx_helpers import oh
from tests.support import assert_same, copy, ops, parse, run

X = np.float32([1, -2])


def named(text, *args, **options):
    """A model whose nodes are named as their outputs, in capitals."""
    model = parse(text, *args, **options)
    for node in model.graph.node:
        node.name = node.output[0].upper()
    return model


def chain():
    return named("(float[2] x) => (float[2] y) { a = Neg(x)  b = Add(a, a)  y = Mul(b, w) }", w=np.float32(3))


@pytest.fixture
def saved(tmp_path):
    def save(model):
        oh.save_model(model, tmp_path / "out.onnx")
        return oh.load_model(tmp_path / "out.onnx", load_only=True)

    return save


def test_loading_folds_and_keeps_each_constant_by_name(saved, tmp_path):
    model = named("""(float[2, 1] x) => (float[2, 1] y) {
        one = Constant<value = float {1}>()  same = Constant<value_float = 1.0>()  two = Add(one, same)
        s = Shape(x)  a = Reshape(x, s)  b = Add(a, one)  c = Add(b, same)  y = Mul(c, two) }""")
    assert len(saved(model).graph.node) == 8
    loaded = oh.load_model(tmp_path / "out.onnx")
    assert [node.name for node in loaded.graph.node] == ["A", "B", "C", "Y"]
    assert sorted(tensor.name for tensor in loaded.graph.initializer) == ["one", "s", "same", "two"]
    assert_same(model, loaded)


def test_the_graph_may_be_invalid_between_calls_and_held_nodes_stay_live(saved):
    model = chain()
    held = oh.find_node(model, "B")
    oh.remove_output(model)
    oh.add_output(model, "z", (np.int64(4) / 2,))
    oh.remove_node(model, "A", True)
    first = oh.make_node(name="first", op_type="Abs", inputs=["x"], outputs=["magnitude"])
    oh.insert_node(model, "Y", first, insert_only=True)
    oh.insert_node(model, first, oh.make_node("last", "Neg", held.output, ["draft"]), True)
    oh.change_node_output(model, "last", "z")
    oh.connect_nodes(model, ["first", held], 0, 0)
    held.input[1] = "x"
    result = saved(model)
    assert [node.name for node in result.graph.node] == ["first", "B", "last"]
    assert (run(result, {"x": X})[0].tolist(), len(result.graph.initializer)) == ([-2, 0], 0)


def test_saving_refuses_a_broken_graph_unless_told_only_to_save(tmp_path):
    dangling, doubled = chain(), chain()
    oh.remove_nodes_by_name_list(dangling, ["A", "unknown"])
    oh.insert_node(doubled, "A", oh.make_node("rival", "Abs", ["x"], ["a"]), insert_only=True, insert_before=True)
    for model in (dangling, doubled):
        with pytest.raises(oh.InvalidModelError, match=r"\ba\b"):
            oh.save_model(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    oh.save_model(dangling, tmp_path / "m.onnx", save_only=True)
    assert onnx.load(tmp_path / "m.onnx") == dangling


@pytest.mark.parametrize(
    ("anchor", "inputs", "outputs", "before", "expected"),
    [
        ("A", ["a"], ["r"], False, [0, 12]),
        ("A", ["placeholder"], ["r"], False, [0, 12]),
        ("A", ["a"], ["a"], False, [0, 12]),
        ("A", [], [], False, [0, 12]),
        ("Y", ["y"], ["r"], False, [0, 12]),
        ("A", ["x"], ["r"], True, [-6, 0]),
        ("A", ["x"], ["x"], True, [-6, 0]),
        ("B", ["a"], ["r"], True, [0, 12]),
    ],
)
def test_splicing(saved, anchor, inputs, outputs, before, expected):
    model = chain()
    oh.insert_node(model, anchor, oh.make_node("relu", "Relu", inputs, outputs), insert_before=before)
    onnx.checker.check_model(model)
    assert oh.run(saved(model), {"x": X})["y"].tolist() == expected


@pytest.mark.parametrize(("names", "expected"), [("A", [6, -12]), ("Y", [-2, 4]), ("ABY", [1, -2])])
def test_removing_reconnects_and_keeps_the_outputs_name(saved, names, expected):
    model = chain()
    for name in names:
        oh.remove_node(model, name)
    assert oh.run(saved(model), {"x": X})["y"].tolist() == expected


def test_a_new_node_may_share_the_name_of_the_one_it_replaces(saved):
    model = chain()
    oh.insert_node(model, "A", oh.make_node("A", "Abs", ["x"], ["a"]), insert_only=True)
    oh.remove_node(model, "A", remove_only=True)
    assert ops(saved(model)) == ["Abs", "Add", "Mul"]


def test_bodies_count():
    model = named("""(bool c, float[2] x) => (float[2] y) { a = Neg(x)  y = If(c) <
        then_branch = t () => (float[2] p) { p = Relu(a) }, else_branch = e () => (float[2] q) { q = Exp(a) }> }""")
    assert oh.find_node_input(model, "a")[0].op_type == "Relu"
    oh.remove_node(model, "A")
    assert run(model, {"c": np.array(True), "x": X})[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (oh.find_node, ["AA"], "did you mean 'A'"),
        (oh.find_node_output, ["x"], "no node produces"),
        (oh.find_node_input, ["y"], "read by no node"),
        (oh.find_initializer_value, ["a"], "not a constant"),
        (oh.connect_nodes, [["A", "B"], 1, 0], "no output 1"),
        (oh.update_io_shape, ["a", [1]], "no input or output"),
        (oh.add_output, ["z", [1.5]], "whole numbers"),
        (oh.transpose_reshape_constant, ["w", None, [2]], "do not fit"),
        (oh.rewrite_matmul_as_conv, [["A"]], "not a MatMul"),
        (oh.insert_slices_concat_between_nodes, ["A", "Y", 0, 2, 1, 0], "no edge"),
    ],
)
def test_a_failed_call_says_why_and_changes_nothing(call, arguments, message):
    model = chain()
    with pytest.raises(RuntimeError, match=message):
        call(model, *arguments)
    assert model == chain()


@pytest.mark.parametrize("ir", [3, 8])
def test_initializers_that_are_listed_as_inputs(saved, ir):
    text = "(float[2] x, float[1] w, float[1] v) => (float[2] y) { a = Mul(x, w)  y = Add(a, v) }"
    model = named(text, 8, ir, w=(1,), v=(1,))
    oh.remove_initializers(model, ["v"])
    oh.add_initializer(model, "v", [10.0, 20.0])
    oh.add_initializer(model, "w", np.array([[2.0], [3.0]]))
    oh.transpose_reshape_constant(model, "w", (1, 0), (2,))
    assert run(saved(model), {"x": X})[0].tolist() == [12, 14]


def test_attributes_and_the_interface(saved):
    model = named("(float[2] x) => (float[2] y, float[2] z) { y = LeakyRelu<alpha = 0.5>(x)  z = Neg(x) }")
    oh.set_attribute_to_node(model, "Y", "alpha", 3)
    oh.remove_output(model, oh.find_node(model, "Y").output)
    oh.remove_inputs_by_name_list(model, ["x"])
    oh.add_input(model, "x", (-1, 2))
    oh.update_io_shape(model, "y", ("batch", 2))
    assert [each.tolist() for each in oh.run_model(saved(model), ["x"], [X[None]])] == [[[1, -6]]]


def test_matmuls_with_a_shared_weight_as_einsum_and_conv(saved):
    model = named("(float[1, 2, 5, 3] x) => (float[1, 2, 5, 3] y) { a = MatMul(x, w)  y = MatMul(a, w) }", w=(3, 3))
    before = copy(model)
    oh.rewrite_matmul_as_conv(model, ["A"])
    oh.insert_transpose_pair(model, "A", (0, 3, 1, 2), (0, 2, 3, 1))
    oh.rewrite_matmul_as_einsum(model=model, eqn_list={"Y": "nhwc,ck->nhwk"})
    assert ops(model) == ["Transpose", "Conv", "Transpose", "Einsum"]
    assert oh.find_node(model, "Y_Einsum").output == ["y"]
    assert_same(before, saved(model))


@pytest.mark.parametrize(("attributes", "shape"), [("<transB = 1>", (4, 12)), ("<alpha = 2.0, beta = 3.0>", (12, 4))])
def test_gemm_as_conv(saved, attributes, shape):
    text = f"(float[1, 2, 2, 3] x) => (float[1, 4] y) {{ a = Neg(x)  f = Flatten(a)  y = Gemm{attributes}(f, w, b) }}"
    model = named(text, w=shape, b=(1, 4))
    feeds = {"x": np.arange(12, dtype=np.float32).reshape(1, 2, 2, 3)}
    want = run(model, feeds)[0]
    oh.rewrite_gemm_as_conv(model, "A", "Y", R=2, S=3, C=2, K=4)
    oh.update_io_shape(model, "y", (1, 4, 1, 1))
    assert ops(saved(model)) == ["Neg", "Conv"]
    np.testing.assert_allclose(run(saved(model), feeds)[0][:, :, 0, 0], want, rtol=1e-5)


@pytest.mark.parametrize("opset", [9, 17])
def test_slices(saved, opset):
    model = named("(float[1, 4] x) => (float[2, 2] y) { a = Neg(x)  y = Abs(a) }", opset)
    oh.insert_slices_concat_between_nodes(model, "A", "Y", slice_axis=1, nslices=2, slice_size=2, concat_axis=0)
    last = oh.insert_slices_after_node(model, "Y", axis=0, nslices=2, slice_size=1)[-1]
    oh.add_output(model, last.output[0], (1, 2))
    assert [each.tolist() for each in run(saved(model), {"x": [[1, 2, 3, 4]]})] == [[[1, 2], [3, 4]], [[3, 4]]]


def test_merging_by_a_map():
    whole = oh.merge_model(chain(), chain(), [("y", "x")])
    onnx.checker.check_model(whole, full_check=True)
    assert {name: array.tolist() for name, array in oh.run(whole, {"x": X}).items()} == {"y": [36, -72]}


def test_nested_parts_with_a_skip_are_written_checked_and_merged(tmp_path):
    text = "(float[2] x) => (float[2] y) { a = Mul(x, w)  b = Add(a, w)  c = Mul(b, a)  y = Sum(c, a, w) }"
    model, path = named(text, w=(2,)), tmp_path / "m.v1.onnx"
    oh.save_model(model, path)
    rest = oh.ModelSplit("rest", ["a"], ["y"], parent_path=path)
    leaves = [
        oh.ModelSplit("head", ["x"], ["a"], parent_path=path),
        oh.ModelSplit("middle", ["a"], ["c"], parent_split=rest),
        oh.ModelSplit("tail", ["a", "c"], ["y"], parent_split=rest),
    ]
    oh.split_model([*leaves, rest])
    assert leaves[2].filename == str(tmp_path / "m.v1_rest_tail.onnx")
    oh.verify_split_models(path, [*leaves, rest], ["x"], [X])
    whole = None
    for leaf in leaves:
        whole = oh.merge_split_model_with_shared_constant(whole, leaf.filename)
    assert_same(model, whole, tolerance=0)
    assert len(whole.graph.initializer) == 1

    middle = oh.load_model(leaves[1].filename)
    oh.remove_node(middle, "B")
    oh.save_model(middle, leaves[1].filename)
    with pytest.raises(oh.RunError, match="differ"):
        oh.verify_split_models(path, [*leaves, rest], ["x"], [X])


def test_verifying_pairs_renamed_outputs_in_order():
    renamed = chain()
    oh.Graph(renamed).rename("y", "z")
    oh.verify_models_equal(chain(), renamed, ["x"], [X])
    oh.add_initializer(renamed, "w", 3.01)
    with pytest.raises(oh.RunError, match="Mul 'Y'"):
        oh.verify_models_equal(chain(), renamed, ["x"], [X])
