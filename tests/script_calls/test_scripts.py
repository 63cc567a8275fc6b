"""Whole scripts, written with nothing but the script calls."""

import numpy as np

from onnx_helpers import oh


def decode_boxes(model, level, side):
    """The distances of one level of the head, then its boxes in pixels, all in 4-D."""
    stem, stride = f"/boxes/{level}", 640 // side
    last = oh.find_node(model, f"/model.22/cv2.{level}/cv2.{level}.2/Conv")

    def add(op_type, name, inputs, **attributes):
        nonlocal last
        node = oh.make_node(name=stem + name, op_type=op_type, inputs=inputs, outputs=[stem + name], **attributes)
        oh.insert_node(model, last, node, insert_only=True)
        last = node
        return node.output[0]

    bins = oh.find_node(model, "/model.22/dfl/conv/Conv").input[1]
    sides = oh.insert_slices_after_node(model, last.name, axis=1, nslices=4, slice_size=16)
    chances = [add("Softmax", f"/Softmax{i}", each.output, axis=1) for i, each in enumerate(sides)]
    distances = add("Concat", "/Concat", [add("Conv", f"/Conv{i}", [x, bins]) for i, x in enumerate(chances)], axis=1)
    mix = np.array([[-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5], [1, 0, 1, 0], [0, 1, 0, 1]])
    rows, columns = np.mgrid[:side, :side] + 0.5
    oh.add_initializer(model, f"{stem}/mix", mix.reshape(4, 4, 1, 1) * stride)
    oh.add_initializer(model, f"{stem}/centres", np.array([[columns, rows, 0 * rows, 0 * rows]]) * stride)
    add("Add", "/Add", [add("Conv", "/Mix", [distances, f"{stem}/mix"]), f"{stem}/centres"])
    oh.change_node_output(model, last.name, f"boxes_{level}")


def test_cut_yolov8n_into_six_4d_outputs(corpus, tmp_path):
    original = corpus("yolov8n")
    model = oh.load_model(original.path)
    assert oh.is_initializer(model, "/model.22/Constant_11_output_0")
    oh.remove_output(model)
    for level, side in enumerate((80, 40, 20)):
        oh.add_output(model, f"boxes_{level}", (1, 4, side, side))
        oh.add_output(model, f"scores_{level}", (1, 80, side, side))
        decode_boxes(model, level, side)
        logits = oh.find_node(model, f"/model.22/cv3.{level}/cv3.{level}.2/Conv")
        scores = oh.make_node(name=f"s{level}", op_type="Sigmoid", inputs=logits.output, outputs=[f"scores_{level}"])
        oh.insert_node(model, logits, scores, insert_only=True)
    oh.remove_nodes_by_name_list(model, ["/model.22/dfl/Softmax", "/model.22/Sigmoid"])
    oh.save_model(model, tmp_path / "cut.onnx")

    for feeds in original.feeds:
        (want,) = oh.run_model(original.path, feeds.keys(), feeds.values())
        maps = oh.run_model(tmp_path / "cut.onnx", feeds.keys(), feeds.values())
        assert [each.ndim for each in maps] == [4] * 6
        boxes, scores = (np.concatenate([x.reshape(*x.shape[:2], -1) for x in maps[i::2]], 2) for i in (0, 1))
        np.testing.assert_allclose(boxes, want[:, :4], atol=1e-3)
        np.testing.assert_allclose(scores, want[:, 4:], atol=1e-6)


def test_split_vit_s14_in_four_edit_one_part_and_merge(corpus, tmp_path):
    original = corpus("vit_s14")
    path = original.path
    names, arrays = list(original.feeds[0]), list(original.feeds[0].values())
    model = oh.load_model(path)
    oh.save_model(model, folded := tmp_path / "folded.onnx")
    cuts = [[oh.find_node(model, f"/model/encoder/layer.{layer}/norm1/ReduceMean").input[0]] for layer in (3, 6, 9)]
    ends = [names, *cuts, [output.name for output in model.graph.output]]
    splits = [oh.ModelSplit(f"part{i}", ends[i], ends[i + 1], parent_path=folded) for i in range(4)]
    oh.split_model(splits)

    part = oh.load_model(splits[1].filename)
    name = "/model/encoder/layer.4/mlp/fc1/MatMul"
    oh.rewrite_matmul_as_einsum(model=part, eqn_list={name: "btc,ck->btk"})
    oh.save_model(part, splits[1].filename)
    oh.verify_split_models(path, splits, names, arrays)

    whole = None
    for each in splits:
        whole = oh.merge_split_model_with_shared_constant(whole, each.filename)
    oh.save_model(whole, tmp_path / "merged.onnx")
    assert oh.find_node(whole, f"{name}_Einsum").op_type == "Einsum"
    assert len(whole.graph.node) == len(model.graph.node)
    oh.verify_models_equal(path, tmp_path / "merged.onnx", names, arrays)
