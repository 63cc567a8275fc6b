import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from itertools import combinations
from types import SimpleNamespace
from xml.etree import ElementTree

import onnx
import pytest

from onnx_helpers import oh
from onnx_helpers.cli.main import main
from tests.support import parse

SVG = "{http://www.w3.org/2000/svg}"
MARKUP = "<img src=x onerror=alert(1)></svg><script>&amp;\x1b$x$"


def words(picture, tag="text"):
    return [element.text for element in ElementTree.fromstring(picture.svg).iter(SVG + tag)]


def boxes(picture):
    rectangles = ElementTree.fromstring(picture.svg).iter(SVG + "rect")
    return [[float(each.get(key)) for key in ("x", "y", "width", "height")] for each in rectangles]


def assert_no_overlap(picture):
    for (x, y, width, height), (u, v, other_width, other_height) in combinations(boxes(picture), 2):
        assert x + width <= u or u + other_width <= x or y + height <= v or v + other_height <= y


def test_a_neighbourhood_has_shapes_on_links_and_attributes_on_hover():
    picture = oh.show(oh.sample_model(), around="/attention/Softmax", radius=1)
    assert {"Mul", "Softmax", "MatMul", "1×2×16×16"} <= set(words(picture))
    assert "Conv" not in words(picture)
    assert any("axis = -1" in tip for tip in words(picture, "title"))
    assert_no_overlap(picture)


def test_a_match_and_a_segment_can_be_drawn():
    model = oh.sample_model()
    assert {"Sigmoid", "Mul"} <= set(words(oh.show(model, around=oh.match(model, "x * Sigmoid(x)")[0], radius=0)))
    assert "/stem/Conv" in words(oh.show(model, around=oh.audit(model).segments[0], radius=0))
    with pytest.raises(oh.NotFoundError, match="did you mean '/stem/Conv'"):
        oh.show(model, around="/stem/Cnov")


@pytest.mark.parametrize("name", ["", "/layer.{}/{}"])
def test_a_large_model_folds_into_its_repeated_block(name):
    model = parse("(float[2] x0) => (float[2] x1000) { x1000 = Relu(x0) }")
    del model.graph.node[:]
    for i in range(1000):
        steps = [("Relu", [f"x{i}"], f"a{i}"), ("Neg", [f"a{i}"], f"b{i}"), ("Add", [f"b{i}", f"x{i}"], f"x{i + 1}")]
        model.graph.node.extend(onnx.helper.make_node(op, ins, [out], name.format(i, op)) for op, ins, out in steps)
    picture = oh.show(model)
    assert "999 × 3 nodes" in words(picture)
    assert len(boxes(picture)) < 10


def test_an_audit_is_coloured_by_where_nodes_run():
    picture = oh.show(oh.audit(oh.sample_model()), boxes=100)
    assert {"on the device", "falls back to the host"} <= set(words(picture))
    assert any("BatchNormalization" in tip and "not supported" in tip for tip in words(picture, "title"))


def test_a_comparison_marks_where_the_models_part():
    g = oh.Graph(oh.sample_model())
    g.set_const("stage2.weight", g.const("stage2.weight") * 1.1)
    assert "first divergence: /stage2/Conv" in words(oh.show(oh.compare(oh.sample_model(), g)))


@pytest.mark.parametrize("name", ["yolo11n", "vit_s14", "piper_tts", "silero_vad"])
def test_real_models_stay_readable(corpus, name):
    picture = oh.show(corpus(name).path)
    assert 3 < len(boxes(picture)) <= 50
    assert_no_overlap(picture)


def test_netron_gets_a_complete_file_on_the_loopback_address(monkeypatch):
    served = []
    netron = SimpleNamespace(start=lambda file, address, browse: served.append(onnx.load(file)) or (address[0], 1234))
    monkeypatch.setitem(sys.modules, "netron", netron)
    assert oh.open_in_netron(oh.sample_model()) == "http://127.0.0.1:1234"
    assert served[0].graph.initializer == oh.sample_model().graph.initializer
    assert served[0].graph.value_info
    monkeypatch.setitem(sys.modules, "netron", None)
    with pytest.raises(oh.UnsupportedError, match="pip install netron"):
        oh.open_in_netron(oh.sample_model())


def with_markup():
    model = parse("(float[N,2] x) => (float[N,2] y) { a = Tan(x)  y = Relu(a) }")
    model.graph.name = model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = MARKUP
    oh.Graph(model).rename("y", MARKUP)
    return model


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_every_picture_and_table():
    model, other = with_markup(), with_markup()
    oh.Graph(other).replace("a", oh.op.Sin)
    reports = [oh.audit(model), oh.diff(model, other), oh.compare(model, other)]
    for shown in (oh.summary(model), oh.why(model, "Tan(x * 2)"), *reports, *map(oh.show, [model, *reports])):
        assert not Page(shown._repr_html_()).tags & {"img", "script"}
        assert "\x1b" not in repr(shown) + shown._repr_html_()
    assert any("<img src=x" in tip for tip in words(oh.show(model), "title"))


def test_a_browser_shows_the_report_with_markup_as_text(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("needs chromium on PATH")
    onnx.save(with_markup(), tmp_path / "model.onnx")
    assert main(["audit", str(tmp_path / "model.onnx"), "--html", str(tmp_path / "report.html")]) == 1
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*quiet.split(), "disable-sync", "dump-dom", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *(f"--{flag}" for flag in flags), (tmp_path / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout)
    assert {"table", "svg", "rect"} <= page.tags
    assert not page.tags & {"img", "script"}
    assert "<img src=x onerror=alert(1)></svg><script>&amp;" in page.text
