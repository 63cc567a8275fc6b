from functools import partial

import pytest

from onnx_helpers import oh
from tests.support import assert_same, copy, ops, parse


@oh.rule("Neg(Neg(x))")
def double_negation(x):
    return x


@oh.rule("Sigmoid(x)")
def harden(x):
    return oh.op.HardSigmoid(x)


def small():
    return parse("(float[9] x) => (float[9] y) { a = Neg(x)  b = Neg(a)  y = Sigmoid(b) }")


def test_rules_passes_and_pipelines_compose():
    model = small()
    inner = oh.Pipeline([double_negation], oh.Graph.cleanup)
    report = oh.Pipeline(inner, [oh.fold_constants, lambda g: g.add_output("x")], check=True)(model)
    assert ops(model) == ["Sigmoid"]
    assert [step.name for step in report.steps] == ["Pipeline(double_negation, cleanup)", "fold_constants", "<lambda>"]
    assert "3 -> 1 nodes" in str(report)


@pytest.mark.parametrize(
    ("step", "kind", "message"),
    [
        (harden, oh.RunError, r"step 2 \(harden\).*changed the results. HardSigmoid"),
        (lambda g: g.remove("y", reconnect=False), oh.InvalidModelError, "step 2.*made the model invalid"),
        (lambda g: g.rename("y", "z"), oh.RunError, "step 2.*removed the output 'y'"),
        (partial(divmod, 1), oh.Error, r"step 2 \(divmod\).*TypeError"),
        (oh.Graph.copy, oh.UsageError, r"step 2 \(copy\).*returned another model"),
    ],
)
def test_names_the_step_that_broke_the_model_and_undoes_all(step, kind, message):
    model = small()
    before = copy(model)
    with pytest.raises(kind, match=message):
        oh.Pipeline(double_negation, step, oh.Graph.sort, check=True)(model)
    assert model == before


def test_unchecked_or_within_a_tolerance_an_approximation_passes():
    for pipeline in (oh.Pipeline(harden), oh.Pipeline(harden, check=True, tolerance=0.5)):
        pipeline(model := small())
        assert "HardSigmoid" in ops(model)


@pytest.mark.parametrize("steps", [(), ("simplify",), (None,)])
def test_refuses_what_is_no_step(steps):
    with pytest.raises(oh.UsageError, match="step"):
        oh.Pipeline(*steps)


@pytest.mark.parametrize("name", ["silero_vad", "yolo11n_dynamic"])
def test_real_models(corpus, name):
    model = corpus(name)
    graph = oh.load(model.path)
    with pytest.raises(oh.RunError, match=r"step 2 \(harden\)"):
        oh.Pipeline(oh.fold_constants, harden, check=True, feeds=iter(model.feeds[1:]))(graph)
    report = oh.Pipeline(oh.fold_constants, double_negation)(graph)
    assert report.steps[-1].nodes < report.nodes_before
    assert_same(oh.load(model.path).model, graph.model, model.feeds[1:])
