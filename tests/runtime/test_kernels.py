import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_helpers.runtime.kernels import KERNELS, evaluate
from tests.support import run

MAX, MIN = 2**63 - 1, -(2**63)
CUBE = np.arange(24, dtype="f").reshape(2, 3, 4)
ODD = np.array([0.0, -0.0, 0.5, -1.5, 2.5, 1e-40, 3e38, np.inf, -np.inf, np.nan], "f")
SIGNED, DIVISORS = np.array([-7, 7, -7, 7, 0]), np.array([2, -2, -2, 2, 3])
TRUTHS = np.array([[True], [False]])


def f(*values):
    return np.array(values, "f")


def case(op, *inputs, opset=18, outputs=1, **attrs):
    arrays = [None if each is None else np.asarray(each) for each in inputs]
    return pytest.param(op, arrays, attrs, opset, outputs, id=op)


EXACT = [
    *(case(op, ODD[:, None], ODD) for op in ("Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater")),
    *(case(op, SIGNED, DIVISORS) for op in ("Div", "Mod", "LessOrEqual", "GreaterOrEqual", "Min", "Max")),
    *(case(op, ODD) for op in ("Neg", "Abs", "Round", "Reciprocal", "IsNaN", "Identity")),
    # onnxruntime 1.20 departs from IEEE 754 here, on negative zeros, subnormals and infinity.
    *(case(op, f(0, 0.5, 2.5, -1.5, -4, np.nan)) for op in ("Floor", "Ceil")),
    case("Sqrt", f(0, 0.25, 4, -1, np.nan)),
    *(case(op, TRUTHS, TRUTHS.T) for op in ("And", "Or", "Xor")),
    *(case(f"Reduce{kind}", DIVISORS, [0], keepdims=0) for kind in ("Sum", "Prod", "Min", "Max")),
    *(case("Cast", ODD, to=to) for to in (TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.DOUBLE)),
    case("Div", [2**53 + 1, MIN + 1], [1, 3]),
    case("Add", [MAX], [1]),
    case("Mul", np.float16([30, 0.1]), np.float16([400, 0.3])),
    case("Mod", SIGNED, DIVISORS, fmod=1),
    case("Mod", f(-7.5, 7.5), f(2, -2), fmod=1),
    case("Pow", f(2, -3, 4), f(10, 3, 0.5)),
    case("Pow", [2, -3], [10, 3]),
    case("Not", TRUTHS),
    case("Where", TRUTHS, f(1, 2), f(3)),
    case("Cast", f(-1.7, 2.9), to=TensorProto.INT32),
    case("Cast", [300, -1], to=TensorProto.UINT8),
    case("CastLike", [3], f(0)),
    case("Clip", CUBE, np.float32(9), np.float32(3)),
    case("Clip", CUBE, None, np.float32(3)),
    case("CumSum", SIGNED, -1),
    case("ReduceProd", [[2, 3], [4, 5]], opset=11, axes=[-1]),
    case("ReduceSum", [[2, 3], [4, 5]], np.zeros(0, int)),
    case("Reshape", CUBE, [0, -1]),
    case("Reshape", np.zeros((2, 0), "f"), [0, 5], allowzero=1),
    case("Flatten", CUBE, axis=-1),
    case("Flatten", CUBE, axis=0),
    case("Squeeze", CUBE[:1, :1]),
    case("Squeeze", CUBE[:1, :1], opset=11, axes=[-2]),
    case("Unsqueeze", CUBE, [-1, 1]),
    case("Transpose", CUBE),
    case("Transpose", CUBE, perm=[1, 2, 0]),
    case("Slice", CUBE, opset=9, starts=[1, -9], ends=[9, -1]),
    case("Slice", CUBE, [-1, MAX], [MIN, 0], [-1, 1], [-2, -1]),
    case("Split", CUBE, outputs=2, axis=1, num_outputs=2),
    case("Split", CUBE, outputs=2, opset=11, axis=-1, split=[0, 4]),
    case("Concat", CUBE, CUBE[:, :0], CUBE, axis=-2),
    case("Gather", CUBE, [[-1, 0]], axis=-1),
    case("Gather", np.array(["a", "naïve"], object), 1),
    case("Expand", f(1, 2)[:, None], [3, 1, 4]),
    case("Tile", CUBE, [1, 0, 2]),
    case("Pad", CUBE, [1, 2], np.float32(7), [-2]),
    case("Pad", CUBE, opset=9, pads=[0, 1, 0, 0, 0, 2], value=3.0),
    case("Trilu", CUBE, -1, upper=0),
    case("ScatterND", CUBE, [[0, -1], [1, 0]], -CUBE[0, :2]),
    case("ConstantOfShape", np.zeros(0, int)),
    case("ConstantOfShape", [2, 1], value=np.array([True])),
    case("Range", 10, 3, -3),
    case("Range", *f(1, 8, 2)),
    case("Shape", CUBE, start=-9, end=-1),
    case("Size", CUBE),
]

UNDEFINED = [
    case("Div", [1], [0]),
    case("Mul", np.float16([300]), np.float16([400])),
    case("Div", [MIN], [-1]),
    case("Mod", [2**53 + 1], [2], fmod=1),
    case("Pow", [2], [-1]),
    case("Pow", [3], [39]),
    case("Cast", f(np.nan), to=TensorProto.INT32),
    case("Cast", f(-1), to=TensorProto.UINT8),
    case("Cast", f(1), to=TensorProto.STRING),
    case("Max", f(np.nan), f(1)),
    case("ReduceSum", [2**53, 1]),
    case("Slice", CUBE, [-9], [MIN], [0], [-1]),
    case("Slice", CUBE, [1], [MAX], [0], [-1]),
    case("Gather", CUBE, 2),
    case("Reshape", CUBE, [5]),
    case("ScatterND", f(0, 0), [[1], [-1]], f(1, 2)),
    case("Range", 0, 5, 0),
    case("Range", 0, 2**40, 1),
    case("Tile", CUBE, [2**20, 2**20, 1]),
]

LEFT_TO_ONNXRUNTIME = [
    case("Exp", CUBE),
    case("Pow", f(2), f(0.5)),
    case("Range", *f(0, 1, 0.1)),
    case("ReduceSum", CUBE),
    case("Pad", CUBE, [0, 0, 1, 0, 0, 1], mode="reflect"),
    case("Cast", CUBE, to=TensorProto.FLOAT8E5M2),
    case("Add", CUBE, CUBE, opset=6, broadcast=1),
]
FIELDS = ("op", "inputs", "attrs", "opset", "outputs")


def in_onnxruntime(op, inputs, attrs, opset, outputs):
    names = ["" if array is None else f"x{position}" for position, array in enumerate(inputs)]
    attrs = {
        key: numpy_helper.from_array(each) if isinstance(each, np.ndarray) else each for key, each in attrs.items()
    }
    node = helper.make_node(op, names, [f"y{position}" for position in range(outputs)], **attrs)
    constants = [numpy_helper.from_array(array, name) for name, array in zip(names, inputs, strict=True) if name]
    graph = helper.make_graph([node], op, [], list(map(helper.make_empty_tensor_value_info, node.output)), constants)
    return run(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]), {})


@pytest.mark.parametrize(FIELDS, EXACT)
def test_a_kernel_gives_what_onnxruntime_does(op, inputs, attrs, opset, outputs):
    expected = in_onnxruntime(op, inputs, attrs, opset, outputs)
    for got, want in zip(evaluate(op, inputs, attrs, outputs), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
        if want.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


def test_every_kernel_is_compared():
    assert {each.values[0] for each in EXACT} == KERNELS.keys()


@pytest.mark.parametrize(FIELDS, UNDEFINED)
def test_what_runtimes_differ_on_is_refused(op, inputs, attrs, opset, outputs):
    with pytest.raises(ValueError):
        evaluate(op, inputs, attrs, outputs)


@pytest.mark.parametrize(FIELDS, LEFT_TO_ONNXRUNTIME)
def test_what_numpy_might_round_differently_has_no_kernel(op, inputs, attrs, opset, outputs):
    assert evaluate(op, inputs, attrs, outputs) is None
