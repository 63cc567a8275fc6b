from contextlib import nullcontext

import numpy as np
import pytest

from onnx_helpers import oh
from tests.support import parse

TEXT = """(float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}> {
    [first] a = Relu(x)
    k = Constant<value_floats=[3.0, 4.0]>()
    [scale] b = Mul(a, w)
    d = LeakyRelu(b)
    [pick] y = If(c) <
        then_branch = yes () => (float[2] t) { [inner] t = Add(d, k) },
        else_branch = no () => (float[2] t) { t = Neg(a) }>
}"""


@pytest.fixture(params=["scanned", "indexed"])
def g(request):
    graph = oh.Graph(parse(TEXT))
    with graph.editing() if request.param == "indexed" else nullcontext():
        yield graph


def names(nodes):
    return [node.name or node.output[0] for node in nodes]


def test_nodes_are_found_by_name_glob_type_and_predicate(g):
    assert g.node("scale").op_type == "Mul"
    assert g.node("d").op_type == "LeakyRelu"
    assert g.node("inner").op_type == "Add"
    assert names(g.nodes("*i*")) == ["first", "pick"]
    assert names(g.nodes(op=["Relu", "Add"], deep=True)) == ["first", "inner"]
    assert names(g.nodes(where=lambda node: len(node.input) == 2)) == ["scale"]


def test_a_body_s_reads_count_as_its_owner_s(g):
    assert names(g.consumers("a")) == ["scale", "pick"]
    assert names(g.consumers("k")) == ["pick"]
    assert g.consumers("y") == []
    assert names(g.between("b", "y")) == ["d", "pick"]


def test_producers_and_constants(g):
    assert g.producer("b").name == "scale"
    assert g.producer("x") is None
    assert g.const("w").tolist() == [1, 2]
    assert g.const("k").dtype == np.float32
    assert g.const("a") is None
    assert g.attrs("d") == {"alpha": pytest.approx(0.01)}


def test_an_unknown_name_suggests_the_nearest(g):
    with pytest.raises(oh.NotFoundError, match="did you mean 'scale'"):
        g.node("scael")
    with pytest.raises(oh.NotFoundError, match="no tensor is named 'z'"):
        g.consumers("z")


def test_an_ambiguous_name_is_refused(g):
    with pytest.raises(oh.UsageError, match="2 nodes go by 't'"):
        g.node("t")


def test_hand_edits_are_seen():
    g = oh.Graph(parse(TEXT))
    g.node("scale").input[0] = "x"
    assert names(g.consumers("x")) == ["first", "scale"]


def test_names_from_a_model_stay_text():
    model = parse(TEXT)
    model.graph.name = "<script>\x1b[2J"
    assert "<script>" not in oh.Graph(model)._repr_html_()
    assert "\x1b" not in repr(oh.Graph(model))
