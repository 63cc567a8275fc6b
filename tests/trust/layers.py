"""Motifs of layers with weights, and the spelled-out forms that the fusions look for."""

import math

import numpy as np

from .builder import FLOATS, code, need
from .motifs import END, length, pad, reshape, reshape_to, step, transpose, unary

SINGLE = ("float32", "float16")


def window(b, x, dilates=True):
    count = x.rank - 2
    kernel = [min(b.one(1, 1, 2, 3, 3), size if isinstance(size, int) else 2) or 1 for size in x.shape[2:]]
    settings = {"kernel_shape": kernel}
    if b.chance(0.4):
        settings["strides"] = [b.one(1, 2, 2, 3)] * count if b.chance(0.7) else [b.one(1, 2) for _ in kernel]
    if b.chance(0.15):
        settings["auto_pad"] = b.one("SAME_UPPER", "SAME_LOWER", "VALID")
    elif b.chance(0.5):
        settings["pads"] = [b.one(size // 2, size // 2, 0) for size in kernel * 2]
    if dilates and "auto_pad" not in settings and b.chance(0.1):
        settings["dilations"] = [2] * count
    return settings


def conv(b, x):
    channels, settings = x.size(1), window(b, x)
    need(channels and x.rank > 2)
    group = b.one(1, 1, 1, channels, 2 - channels % 2)
    each = b.one(1, 2, 3)
    kernel = settings.pop("kernel_shape") if b.chance(0.5) else settings["kernel_shape"]
    bias = b.weight(x, each * group) if b.chance(0.6) else None
    if b.chance(0.25):
        if min(settings.get("strides", [1])) > 1 and b.chance(0.3):
            settings["output_padding"] = [1] * len(kernel)
        return b("ConvTranspose", x, b.weight(x, channels, each, *kernel), bias, group=group, **settings)
    return b("Conv", x, b.weight(x, each * group, channels // group, *kernel), bias, group=group, **settings)


def pool(b, x):
    op = b.one("MaxPool", "AveragePool", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    if op.startswith("Global"):
        return b(op, x)
    settings = window(b, x, dilates=b.opset >= (10 if op == "MaxPool" else 19))
    if op == "AveragePool":
        settings["count_include_pad"] = b.one(None, 0, 1)
    return b(op, x, ceil_mode=1 if b.opset >= 10 and b.chance(0.2) else None, **settings)


def dense(b, x):
    width = b.one(1, 3, 4, x.size(-1))
    if x.rank != 2 or b.chance(0.4):
        y = b("MatMul", x, b.weight(x, *b.one(*[(x.size(-1), width)] * 8, (x.size(-1),), (1, x.size(-1), width))))
        return b("Add", y, b.beside(y, -1)) if b.chance(0.5) else y
    turned = b.one(0, 1)
    weight = b.weight(x, *(x.size(-1), width)[:: 1 - 2 * turned])
    bias = b.weight(x, *b.one((width,), (width,), (1, width), (), (1,))) if b.opset < 11 or b.chance(0.7) else None
    return b("Gemm", x, weight, bias, transB=turned, alpha=b.one(None, None, 0.5), beta=b.one(None, None, 2.0, 0.0))


def batch_norm(b, x):
    statistics = [b.weight(x, x.size(1), positive=index == 3) for index in range(4)]
    return b("BatchNormalization", x, *statistics, epsilon=b.one(None, 0.1))


def norm(b, x):
    kind = b.one("Instance", "Layer", "Group", "RMS", "Batch")
    if kind == "Instance" and x.rank > 2:
        return b("InstanceNormalization", x, b.weight(x, x.size(1)), b.weight(x, x.size(1)), epsilon=0.01)
    if kind == "Group" and b.opset >= 21 and x.rank > 2:
        weights = b.weight(x, x.size(1)), b.weight(x, x.size(1))
        return b("GroupNormalization", x, *weights, num_groups=2 - x.size(1) % 2, epsilon=0.01, shape=x.shape)
    if kind in ("Layer", "RMS") and b.opset >= (17 if kind == "Layer" else 23):
        axis = b.one(-1, -1, -1, -2)
        shape = [x.size(each) for each in range(axis, 0)][b.chance(0.1) :]
        bias = b.weight(x, *shape) if kind == "Layer" and b.chance(0.5) else None
        return b(f"{kind}Normalization", x, b.weight(x, *shape), bias, axis=b.axis(x, axis), epsilon=0.01)
    return batch_norm(b, x)


def linear(b):
    layer, axis = b.one((conv, 1), (conv, 1), (dense, -1), (dense, -1), (norm, 1), (norm, -1))
    x = b.pick((3, 4) if layer is conv else (2, 2, 3, 4), SINGLE, fixed=[1, axis])
    for _ in range(b.one(0, 0, 1, 1, 2)):
        x = batch_norm(b, x) if b.chance(0.2) else step(b, x, axis)
    y = layer(b, x)
    for _ in range(b.one(0, 0, 0, 0, 1, 2)):
        y = b.one(reshape, transpose)(b, y)
    for _ in range(b.one(0, 1, 1, 2)):
        y = batch_norm(b, y) if b.chance(0.25) else step(b, y, axis if y.rank > 1 else None)
    return y


def padded(b):
    x = b.pick((3, 4), SINGLE, fixed=[1])
    x = b("Relu", x) if b.chance(0.3) else x
    return b.one(conv, pool)(b, pad(b, x, b.one(0.0, 0.0, 0.0, -1.0, 1.0)) if b.chance(0.7) else x)


def resize(b):
    x = b.pick((4,), ("float32",))
    scales = np.float32([1, 1, *b.one((2, 2), (2, 2), (1, 1), (3, 2), (0.5, 0.5), (1.5, 1.5), (1, 1.1))])
    mode, free = b.one("nearest", "nearest", "linear"), [*x.shape[:2], None, None]
    if b.opset < 11:
        return b("Upsample" if b.opset < 10 else "Resize", x, np.maximum(scales, 1), mode=mode)
    settings = {
        "mode": "cubic" if b.chance(0.1) else mode,
        "coordinate_transformation_mode": b.one(None, "asymmetric", "align_corners", "pytorch_half_pixel"),
        "nearest_mode": b.one(None, "floor", "ceil", "round_prefer_ceil"),
    }
    nothing = np.zeros(0, np.float32) if b.opset < 13 else None
    if b.chance(0.6):
        return b("Resize", x, nothing, scales, **settings)
    sizes = b("Mul", b("Shape", x), b.const([1, 1, b.one(1, 2, 3), 2]))
    return b("Resize", x, nothing, nothing, sizes, shape=free, **settings)


def blocks(b):
    x = b.pick((4,), ("float32",), fixed=[1, 2, 3])
    if x.size(1) % 4 == 0:
        return b("DepthToSpace", x, blocksize=2, mode=b.one(None, "CRD") if b.opset >= 11 else None)
    need(x.size(2) % 2 == x.size(3) % 2 == 0)
    return b("SpaceToDepth", x, blocksize=2)


def products(b):
    x = b.pick((2, 3, 4), FLOATS, fixed=[-1])
    swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    match b.random.randrange(6):
        case 0:
            scaled = [b("Mul", each, b.one(0.5, 2.0)) for each in (x, unary(b, x))]
            return b("MatMul", scaled[0], b("Transpose", scaled[1], perm=swap))
        case 1:
            return b("MatMul", b("Transpose", x, perm=swap), unary(b, x))
        case 2:
            return b("Gemm", b("Transpose", x), b("Transpose", x), b.weight(x), transA=1, alpha=b.one(None, 0.5))
        case 3:
            rows = dense(b, b("Reshape", x, [-1, x.size(-1)]))
            need(rows.rank == 2)
            return reshape_to(b, rows, [*(x.size(axis) for axis in range(x.rank - 1)), rows.shape[-1]])
        case 4:
            letters = "abcd"[: x.rank - 1]
            equation = b.one(f"{letters}k,kn->{letters}n", f"{letters}k,kn->n{letters}", "...k,kn->...n")
            return b("Einsum", x, b.weight(x, x.size(-1), 3), equation=equation)
    results = [b("MatMul", x, b.weight(x, x.size(-1), b.one(2, 4))) for _ in range(b.one(2, 3))]
    b.taps += (results := [b("Add", y, b.beside(y, -1)) if b.chance(0.7) else y for y in results])
    return results[0]


def recurrent(b):
    x = b.pick((3,), ("float32",), fixed=[-1])
    (op, gates), ways = b.one(("LSTM", 4), ("GRU", 3), ("RNN", 1)), b.one(1, 1, 2)
    need(0 not in x.shape)
    weights = [b.weight(x, ways, gates * 2, x.size(-1)), b.weight(x, ways, gates * 2, 2), b.weight(x, ways, gates * 4)]
    settings = {"linear_before_reset": b.one(0, 1)} if op == "GRU" else {}
    if b.chance(0.4):
        settings["initial_h"] = b.const(np.full((ways, x.size(1), 2), b.one(0, 0, 0.5), x.dtype))
    direction = "bidirectional" if ways == 2 else b.one("forward", "reverse")
    return b.one(*b(op, x, *weights[: b.one(2, 3)], hidden_size=2, direction=direction, outputs=2, **settings))


def product(b, *factors):
    """In any order and grouping."""
    tensor = next(each for each in factors if not isinstance(each, float))
    factors = b.random.sample([b.number(tensor, each) if isinstance(each, float) else each for each in factors], 3)
    return b("Mul", b("Mul", *factors[:2]), factors[2])


def activation(b):
    x = b.pick(dtypes=SINGLE)
    again = unary(b, x) if b.slips() else x
    match b.random.randrange(6):
        case 0:
            inner = b("Div", x, math.sqrt(2)) if b.chance(0.5) else b("Mul", x, math.sqrt(0.5))
            return product(b, 0.5, again, b("Add", b("Erf", inner), 1.0))
        case 1:
            cube = b("Pow", x, b.const(3, x.dtype)) if b.chance(0.5) else product(b, x, x, x)
            inner = b("Mul", b("Add", x, b("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))
            return product(b, 0.5, again, b("Add", b("Tanh", inner), 1.0))
        case 2:
            six = b("Clip", b("Add", x, 3.0), min=0.0, max=5.0 if b.slips() else 6.0)
            return b("Div", b("Mul", again, six) if b.chance(0.5) else six, 6.0)
        case 3:
            return b("Mul", again, b("HardSigmoid", x, alpha=b.one(1 / 6, 1 / 6, None)))
        case 4:
            return b("Mul", again, b("Tanh", b("Softplus", x)))
    return b("Mul", again, b("Sigmoid", b("Mul", x, 1.702) if b.chance(0.5) else x))


def spelled_norm(b):
    x = source = b.pick((2, 3, 4), SINGLE, fixed=[-1])
    if x.dtype == "float16" and b.chance(0.4):
        x = b("Cast", x, to=1)
    axes = b.one([-1], [-1], [-1], [-2, -1], [1])

    def mean(y):
        return b("ReduceMean", y, axes=[b.axis(y, axis) for axis in axes], keepdims=int(not b.slips()))

    centred = b("Sub", x, mean(x)) if b.chance(0.65) else x
    if centred.dtype == "float16" and b.chance(0.4):
        centred = b("Cast", centred, to=1)
    square = b("Pow", centred, b.const(2, centred.dtype)) if b.chance(0.5) else b("Mul", centred, centred)
    root = b("Sqrt", b("Add", mean(square), b.one(1e-2, 1e-3)))
    y = b("Div", centred, root) if b.chance(0.6) else b("Mul", centred, b("Reciprocal", root))
    y = b("Cast", y, to=code(source.dtype)) if y.dtype != source.dtype else y
    for op in b.one((), ("Mul",), ("Mul", "Add"), ("Mul", "Add"), ("Add",)):
        y = b(op, y, b.beside(y, -1))
    return y


def group_norm(b):
    x = b.pick((3, 4), SINGLE, fixed=[1])
    groups = b.one(1, 2, 2, 3)
    need(not {0, None} & set(x.shape))
    need(x.size(1) % groups == 0 or b.chance(0.2))
    grouped = b("Reshape", x, [0, groups, -1])
    y = b("InstanceNormalization", grouped, b.weight(x, groups), b.weight(x, groups), epsilon=0.01)
    y = b("Reshape", y, b("Shape", x), shape=x.shape)
    return b("Add", b("Mul", y, b.beside(y, 1)), b.beside(y, 1))


def heads(b, x, count):
    y = b("MatMul", x, b.weight(x, x.size(-1), count * 4))
    return b("Transpose", reshape_to(b, y, [*x.shape[:2], count, 4]), perm=[0, 2, 1, 3])


def rotated(b, x):
    b.ops.add("RotaryEmbedding")
    angle = b.input([x.shape[2], 2], x.dtype) if not isinstance(x.shape[2], int) else b.weight(x, x.shape[2], 2)
    rest = None
    if x.size(-1) > 4:
        x, rest = (b("Slice", x, starts=[start], ends=[end], axes=[3]) for start, end in ((0, 4), (4, END)))
    low, high = (b("Slice", x, starts=[start], ends=[end], axes=[3]) for start, end in ((0, 2), (2, b.one(4, END))))
    low, high = (high, low) if b.slips() else (low, high)
    if b.chance(0.3):
        cos, sin = b("Cos", angle), b("Sin", angle)
        first = b("Sub", b("Mul", low, cos), b("Mul", high, sin))
        y = b("Concat", first, b("Add", b("Mul", high, cos), b("Mul", low, sin)), axis=b.axis(x, 3))
    else:
        angles = b("Concat", angle, b("Neg", angle) if b.chance(0.15) else angle, axis=1)
        turned = b("Concat", b("Neg", high), low, axis=b.axis(x, 3))
        y = b("Add", b("Mul", x, b("Cos", angles)), b("Mul", turned, b("Sin", angles)))
    return b("Concat", y, rest, axis=3) if rest else y


def rotary(b):
    return rotated(
        b, b.input([b.first(), b.one(1, 2), b.dim("S"), b.one(4, 4, 6)], b.one("float32", "float32", "float16"))
    )


def masked(b, scores):
    need(scores.rank == 4)
    batch, count, rows, columns = scores.shape
    shape = b.one([batch, 1, 1, columns], [batch, 1, rows, columns], [batch, count, rows, columns], [rows, columns])
    lowest = float(np.finfo(scores.dtype).min)
    hidden = b.const(b.one(-np.inf, -1e4, -3.0, lowest), scores.dtype)
    match b.random.randrange(5):
        case 0:
            return b("Add", scores, b.input(shape, scores.dtype))
        case 1:
            return b("Where", b.input(shape, "bool"), *b.random.sample([scores, hidden], 2))
        case 2:
            return b("Add", scores, b("Where", b.input(shape, "bool"), b.const(0, scores.dtype), hidden))
        case 3:
            triangle = np.triu(np.full([scores.size(2), scores.size(3)], b.one(-np.inf, -1e4)), b.one(1, 1, 1, 2))
            return b("Add", scores, b.const(triangle, scores.dtype))
    return scores


def attention(b):
    b.ops.add("Attention")
    x = b.input([b.first(), b.dim("S"), 4], b.dtype if b.dtype in SINGLE else "float32")
    memory = b.input([x.shape[0], b.dim("T"), 4], x.dtype) if b.chance(0.3) else x
    count, shared = b.one((1, 1), (2, 2), (2, 2), (2, 1), (4, 2))
    q, k, v = heads(b, x, count), heads(b, memory, shared), heads(b, memory, shared)
    if shared == 2 != count:
        axis = 1 if b.chance(0.2) else 2
        sizes = [1, 2, 1, 1, 1] if axis == 1 else [1, 1, 2, 1, 1]
        k, v = (
            b(
                "Reshape",
                b("Expand", b("Unsqueeze", y, axes=[axis]), sizes),
                [0, 4, -1, 4],
                shape=[y.shape[0], 4, *y.shape[2:]],
            )
            for y in (k, v)
        )
    if b.chance(0.15):
        q = rotated(b, q)
    if b.opset >= 23 and b.chance(0.25):
        y = b("Attention", q, k, v, is_causal=b.one(0, 1), scale=b.one(None, 0.3), softcap=b.one(None, None, 2.0))
    else:
        scores = b("MatMul", b("Mul", q, 0.5) if b.chance(0.3) else q, turned_keys(b, k))
        scores = b(b.one("Mul", "Div"), scores, b.one(0.5, 2.0, -1.0)) if b.chance(0.7) else scores
        scores = b("Mul", b("Tanh", scores), 2.0) if b.chance(0.1) else scores
        weights = b("Softmax", masked(b, scores), axis=b.axis(scores, 3))
        if b.chance(0.2):
            weights = b("Where", b("IsNaN", weights), b.const(0, x.dtype), weights)
        y = b("MatMul", weights, v)
    return reshape_to(b, b("Transpose", y, perm=[0, 2, 1, 3]), [*x.shape[:2], count * 4]) if b.chance(0.6) else y


def turned_keys(b, k):
    if b.chance(0.8):
        return b("Transpose", k, perm=[0, 1, 3, 2])
    rows, (batch, count, size, _) = length(b, k, 2), k.shape
    folded = b("Reshape", k, b("Concat", b.const([-1]), rows, b.const([4]), axis=0), shape=[None, size, 4])
    sizes = b("Concat", length(b, k, 0), b.const([count, 4]), rows, axis=0)
    return b("Reshape", b("Transpose", folded, perm=[0, 2, 1]), sizes, shape=[batch, count, 4, size])


LAYERS = [*[linear] * 6, *[padded, products, activation, spelled_norm, attention] * 2]
LAYERS += [resize, blocks, recurrent, group_norm, rotary]
