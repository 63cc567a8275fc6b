import numpy as np
import pytest

from onnx_helpers import oh
from tests.support import assert_same, copy, ops, parse

NUMBERS = {f"c{number}": np.array([number]) for number in (0, 1, 2, 3, 4, 8)} | {"rest": np.array([-1])}
PRELUDE = "shape = Shape(x) n = Gather(shape, c0) t = Gather(shape, c1)"
SIZES = [(2, 5), (1, 1), (3, 2)]
EMPTY = [(0, 3), (2, 0)]

# The lines, the rank of y, what is left, and the sizes beyond SIZES at which the original runs.
CASES = {
    "copied": ("s = Concat<axis=0>(n, t, c2, c4) y = Reshape(x, s)", 4, "Reshape", EMPTY),
    "merged": ("m = Mul(n, t) s = Concat<axis=0>(m, c8) y = Reshape(x, s)", 2, "Reshape", EMPTY[:1]),
    "flattened": ("m = Mul(t, c8) s = Concat<axis=0>(n, m) y = Reshape(x, s)", 2, "Flatten", EMPTY[:1]),
    "unsqueezed": ("s = Concat<axis=0>(c1, n, t, c8) y = Reshape(x, s)", 4, "Unsqueeze", []),
    "has a -1 already": ("s = Concat<axis=0>(n, rest, c4) y = Reshape(x, s)", 3, "Reshape", EMPTY[1:]),
    "a -1 would fail on an empty batch": (
        "m = Mul(t, c2) s = Concat<axis=0>(n, m, c4) y = Reshape(x, s)",
        3,
        "Shape Shape Mul Concat Reshape",
        EMPTY,
    ),
    "swapped": ("s = Concat<axis=0>(t, n, c8) y = Reshape(x, s)", 3, "Shape Gather Reshape", []),
    "expanded": ("s = Concat<axis=0>(c3, n, t, c8) y = Expand(x, s)", 4, "Expand", EMPTY),
    "expanded to a dynamic size": ("s = Concat<axis=0>(t, n, t, c8) y = Expand(x, s)", 4, "Shape Gather Expand", EMPTY),
    "sliced to the end": ("y = Slice(x, c1, t, c1)", 3, "Slice", EMPTY),
    "all but the last": ("e = Sub(t, c1) y = Slice(x, c0, e, c1)", 3, "Slice", EMPTY),
    "an end that wraps around": ("e = Sub(t, c3) y = Slice(x, c0, e, c1)", 3, "Shape Sub Slice", EMPTY),
    "the length of another axis": ("y = Slice(x, c0, n, c1)", 3, "Shape Slice", EMPTY),
    "resized": (
        'm = Mul(t, c2) s = Concat<axis=0>(n, m, c8) y = Resize(x, "", "", s)',
        3,
        "Resize",
        [],
    ),
    "resized by a fraction": (
        'm = Add(t, c1) s = Concat<axis=0>(n, m, c8) y = Resize(x, "", "", s)',
        3,
        "Shape Shape Add Concat Resize",
        [],
    ),
    "split evenly": (
        "w = Concat<axis=1>(x, x) e = Exp(w) s = Concat<axis=0>(t, t) a, b = Split<axis=1>(e, s) y = Add(a, b)",
        3,
        "Concat Exp Split Add",
        EMPTY,
    ),
    "one shape spelled twice": (
        """e = Exp(x) other = Shape(e) u = Gather(other, c1) s = Concat<axis=0>(u, c1, c1, c1)
           r = Concat<axis=0>(t, c1, c1, c1) a = Expand(e, s) b = Expand(x, r) y = Concat<axis=0>(a, b)""",
        4,
        "Exp Shape Concat Expand Expand Concat",
        EMPTY,
    ),
    "a shape that is an output too": ("s = Concat<axis=0>(n, t) y = Cast<to=1>(s)", 1, "Shape Cast", EMPTY),
    "a quotient that may be negative": (
        "d = Sub(t, c4) q = Div(d, c3) y = Cast<to=1>(q)",
        1,
        "Shape Sub Div Cast",
        EMPTY,
    ),
}


@pytest.mark.parametrize(("lines", "rank", "left", "sizes"), CASES.values(), ids=CASES)
def test_what_is_left(lines, rank, left, sizes):
    model = parse(f"(float[N,T,8] x) => (float[{','.join('?' * rank)}] y) {{{PRELUDE} {lines}}}", **NUMBERS)
    result = copy(model)
    oh.simplify(result)
    random = np.random.default_rng(0)
    assert_same(model, result, [{"x": random.random((*size, 8), "f")} for size in SIZES + sizes])
    assert sorted(ops(result)) == sorted(left.split())
    assert not oh.simplify(result)


def test_a_size_is_not_read_off_another_input_that_only_shares_its_name():
    model = parse(
        """(float[N] gain, float[N,T] x) => (float[?] y, float[N,T] z) {
            shape = Shape(x) n = Gather(shape, c0) y = ConstantOfShape(n) g = Unsqueeze(gain, c1) z = Mul(x, g)}""",
        opset=13,
        **NUMBERS,
    )
    result = copy(model)
    oh.simplify(result)
    assert_same(model, result, [{"gain": np.ones(1, "f"), "x": np.ones((3, 2), "f")}])
