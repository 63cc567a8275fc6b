"""Runs of nodes that our rules look for. Each takes a `Builder` and returns its result.

The steps are drawn freely enough that most runs are near misses in one way or another.
"""

import math
from itertools import pairwise

import numpy as np
from onnx import numpy_helper

from .builder import FLOATS, NUMBERS, code, need

END = 2**63 - 1
RANKED = range(1, 6)
TYPES = (*NUMBERS, "bool", "uint8", "int8")


def step(b, x, axis=None):
    """A scale or a shift by a constant."""
    op = b.one("Add", "Sub", "Mul", "Mul", "Div", "Add", "Neg", "From", "Unit")
    if op == "Neg":
        return b("Neg", x)
    if op == "Unit":
        op, number = b.one(("Mul", 1.0), ("Div", 1.0), ("Add", 0.0), ("Sub", 0.0), ("Mul", 0.0), ("Mul", -1.0))
        return b(op, x, number)
    other = b.beside(x, axis, positive=op == "Div")
    return b("Sub", other, x) if op == "From" else b(op, x, other)


def positive(b, x):
    return b("Add", b("Abs", x), b.const(1, x.dtype))


def unary(b, x):
    if x.dtype != "float32" and (x.dtype != "float16" or b.chance(0.3)):
        return b(b.one("Abs", "Neg", "Identity", "Sign"), x)
    if b.chance(0.15):
        return b(b.one("Sqrt", "Log", "Reciprocal"), positive(b, x))
    if b.chance(0.15):
        return b(b.one("LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "ThresholdedRelu"), x, alpha=b.one(None, 0.5))
    if b.chance(0.1):
        return b("Exp", b("Tanh", x))
    smooth = ("Sigmoid", "Tanh", "Softplus", "Softsign", "Erf", "Sin", "Mish", "HardSwish", "Gelu")
    return b(
        b.one(*smooth, "Relu", "Relu", "Relu", "Abs", "Abs", "Neg", "Floor", "Ceil", "Round", "Sign", "Dropout"), x
    )


def like(b, x):
    """A variable that broadcasts with `x`."""
    if b.chance(0.5) or None in x.shape or b.is_function:
        return b.one(*(y for y in b.pool if y[1:] == x[1:] and None not in y.shape), x, unary(b, x))
    return b.input([1 if b.chance(0.2) else size for size in x.shape][0 if b.batch else b.one(0, 0, 1) :], x.dtype)


def reshape(b, x):
    kind = b.one("Unsqueeze", "Squeeze", "Flatten", "join", "cut", "cut", "same", "lead")
    if kind == "Squeeze" and 1 in x.shape:
        is_static = all(isinstance(size, int) for size in x.shape)
        ones = [axis for axis, size in enumerate(x.shape) if size == 1]
        return b("Squeeze", x, axes=None if is_static and b.chance(0.2) else [b.axis(x, b.one(*ones))])
    if kind == "Flatten":
        return b("Flatten", x, axis=b.random.randint(-x.rank if b.opset >= 11 else 0, x.rank))
    if kind in ("Unsqueeze", "Squeeze", "lead") or not x.rank:
        axis = 0 if kind == "lead" else b.random.randint(-x.rank - 1 if b.opset >= 11 else 0, x.rank)
        return b("Unsqueeze", x, axes=[axis])
    shape, axis = list(x.shape), b.random.randrange(x.rank)
    if kind == "join" and axis:
        pair = shape[axis - 1 : axis + 1]
        shape[axis - 1 : axis + 1] = [math.prod(pair) if all(isinstance(size, int) for size in pair) else None]
    elif kind == "cut" and isinstance(size := shape[axis], int) and size:
        factor = b.one(*(factor for factor in range(1, size + 1) if size % factor == 0))
        shape[axis : axis + 1] = factor, size // factor
    return reshape_to(b, x, shape)


def reshape_to(b, x, shape):
    """By a constant where one will do, and otherwise or by chance as exporters compute it."""
    copies = [x.shape[axis : axis + 1] == (size,) and size is not None for axis, size in enumerate(shape)]
    sizes = [
        0 if copy and (not isinstance(size, int) or b.chance(0.3)) else size if isinstance(size, int) else -1
        for size, copy in zip(shape, copies, strict=True)
    ]
    if shape and -1 not in sizes and b.chance(0.3):
        sizes[b.random.randrange(len(shape))] = -1
    if sizes.count(-1) <= 1 and (b.chance(0.75) or not shape):
        allowzero = 1 if b.opset >= 14 and (0 in shape or 0 not in sizes) and b.chance(0.3) else None
        return b("Reshape", x, np.array(sizes, np.int64), allowzero=allowzero, shape=None if 0 in shape else shape)
    known = [size is not None and size in x.shape and (isinstance(size, str) or b.chance(0.5)) for size in shape]
    parts = [
        length(b, x, x.shape.index(size)) if is_known else b.const([size if isinstance(size, int) else -1])
        for size, is_known in zip(shape, known, strict=True)
    ]
    need(
        0 not in shape
        and sum(not (isinstance(size, int) or is_known) for size, is_known in zip(shape, known, strict=True)) < 2
    )
    allowzero = 1 if b.opset >= 14 and b.chance(0.2) else None
    if allowzero and not all(is_known or isinstance(size, int) for size, is_known in zip(shape, known, strict=True)):
        b.ops.add("allowzero")
    return b("Reshape", x, b("Concat", *parts, axis=0), allowzero=allowzero, shape=shape)


def length(b, x, axis):
    """The size of an axis, as a vector of one."""
    need(x.rank)
    axis %= x.rank
    if b.opset >= 15 and b.chance(0.3):
        return b("Shape", x, start=b.one(axis, axis - x.rank), end=axis + 1)
    if b.chance(0.3):
        return b("Slice", b("Shape", x), starts=[axis], ends=[axis + 1])
    return b("Unsqueeze", b("Gather", b("Shape", x), b.one(axis, axis - x.rank)), axes=[0])


def transpose(b, x):
    need(x.rank)
    return b("Transpose", x, perm=None if b.chance(0.1) else b.perm(x))


def cut(b, x, axis=None):
    axes = b.axes(x) if axis is None else [b.axis(x, axis)]
    steps = [b.one(1, 1, 1, 1, 2, 3, -1, -2) if b.opset >= 10 else 1 for _ in axes]
    starts = [b.one(0, 0, 0, 1, 1, 2, -1, -2, -3, -99) if step > 0 else b.one(-1, -2, 2, END, -99) for step in steps]
    ends = [b.one(END, END, 2**31 - 1, -1, 2, 3, 4, 99) if step > 0 else b.one(-END, -END - 1, 0, -9) for step in steps]
    is_plain = set(steps) == {1} and (b.opset < 10 or b.chance(0.6))
    return b("Slice", x, starts=starts, ends=ends, axes=axes, steps=None if is_plain else steps)


def gather(b, x, axis=None):
    axis = b.fixed_axis(x) if axis is None else axis
    size = x.size(axis)
    need(size)
    indices = b.numbers.integers(-size if b.opset >= 11 else 0, size, b.one((), (), (1,), (3,), (2, 2)))
    if b.chance(0.3):
        indices = np.arange(b.one(0, 0, size // 2), size)
    return b("Gather", x, np.asarray(indices, b.one("int64", "int64", "int32")), axis=b.axis(x, axis))


def pad(b, x, value=None):
    need(x.rank)
    mode = b.one("constant", "constant", "constant", "constant", "constant", "reflect", "edge", None)
    if mode == "edge" and b.opset >= 19 and b.chance(0.4):
        mode = "wrap"
    first = 2 if x.rank > 2 and b.chance(0.85) else 0
    axes = list(range(first, x.rank)) if b.opset >= 18 and b.chance(0.3) else None
    widths = (0, 1, 1) if mode != "constant" else (0,) if b.chance(0.1) else (0, 1, 1, 1, 2, -1 if b.slips() else 0)
    if mode not in ("constant", None):
        need(all(x.size(axis) > 1 for axis in range(first, x.rank)))
    pads = [b.one(*widths) if axis >= first else 0 for _ in range(2) for axis in axes or range(x.rank)]
    value = b.one(None, None, 0.0, 1.0, -2.0) if value is None else value
    filler = {"constant_value" if b.opset >= 11 else "value": value}
    return b("Pad", x, pads=pads, mode=mode, axes=axes and [b.axis(x, axis) for axis in axes], **filler)


def reduce(b, x, keepdims=None):
    ops = ["Sum", "Max", "Min", *(["Mean", "Mean", "L1", "L2", "SumSquare", "LogSumExp"] * (x.dtype in FLOATS))]
    keepdims = b.one(0, 1, None) if keepdims is None else keepdims
    if b.chance(0.1):
        last = 1 if b.opset >= 12 and b.chance(0.3) else None
        return b(b.one("ArgMax", "ArgMin"), x, axis=b.axis(x), keepdims=keepdims, select_last_index=last)
    noop = 1 if b.opset >= 18 and b.chance(0.15) else None
    axes = None if b.chance(0.15) else b.axes(x)
    return b(f"Reduce{b.one(*ops)}", x, axes=axes, keepdims=keepdims, noop_with_empty_axes=noop)


def softmax(b, x):
    need(x.dtype in FLOATS and x.rank > 1)
    return b(b.one("Softmax", "Softmax", "LogSoftmax"), x, axis=b.one(None, b.axis(x), b.axis(x, -1)))


def split(b, x, axis):
    size, count = x.size(axis), b.one(1, 2, 2, 2, 3)
    if size % count == 0 and size and b.chance(0.5):
        parts = b("Split", x, axis=b.axis(x, axis), outputs=count, num_outputs=count if b.opset >= 18 else None)
    elif b.opset >= 18 and size > 4 and b.chance(0.3):
        parts = b("Split", x, axis=b.axis(x, axis), outputs=count, num_outputs=count)
    else:
        ends = [0, *sorted(b.random.randint(size > 1 and not b.slips(), size) for _ in range(count - 1)), size]
        parts = b("Split", x, axis=b.axis(x, axis), outputs=count, split=np.diff(ends).tolist())
    return parts if count > 1 else [parts]


def clip(b, x):
    need(x.dtype in ("float32", "float16") or b.opset >= 14)
    low, high = b.one(None, 0.0, -1.0, 1.0), b.one(None, 6.0, 1.0, 0.0)
    if x.dtype in FLOATS and b.chance(0.1):
        low, high = b.one(None, -math.inf), math.inf
    op = b.one("Clip", "Clip", "Relu", "Min", "Max")
    if op in ("Min", "Max"):
        return b(op, *b.random.sample([x, b.number(x, b.one(0.0, 1.0, -1.0))], 2))
    return b("Relu", x) if op == "Relu" and x.dtype in FLOATS else b("Clip", x, min=low, max=high)


def spread(b, x):
    if b.chance(0.4):
        need(x.rank)
        return b("Tile", x, [b.one(1, 1, 2) for _ in x.shape])
    sizes = [b.one(1, 3) if size == 1 else b.one(1, size) if isinstance(size, int) else 1 for size in x.shape]
    return b("Expand", x, np.array(b.one(sizes, sizes[1:], [2, *sizes], [1, *sizes]), np.int64))


def binary(b, x):
    op = b.one("Add", "Sub", "Mul", "Add", "Max", "Min", "Sum", "Mean", "Div", "Pow", "PRelu", "Mod")
    if op == "Mod":
        return b("Mod", x, b.beside(x, positive=True), fmod=int(x.dtype in FLOATS or b.chance(0.3)))
    need(x.dtype in ("float32", "float16") or op in ("Add", "Sub", "Mul", "Div") or (op[0] == "M" and op != "Mean"))
    if op == "Pow":
        return b("Pow", positive(b, x), b.one(1.0, 2.0, 0.5, -1.0, 3.0, -0.5, 1.5))
    if op in ("Max", "Min", "Sum", "Mean"):
        return b(op, x, *(like(b, x) for _ in range(b.one(0, 1, 1, 2))))
    if op == "PRelu":
        slope = b.beside(x, 1 % max(x.rank, 1))
        need(
            slope.rank <= x.rank
            and all(size in (1, own) for size, own in zip(slope.shape[::-1], x.shape[::-1], strict=False))
        )
        return b(op, x, slope)
    return b(op, x, positive(b, like(b, x)) if op == "Div" else like(b, x))


def concat(b, x, axis=None):
    axis = b.axis(x, axis)
    others = [x, unary(b, x), cut(b, x, axis)]
    return b("Concat", *b.random.sample([x, *others], b.one(1, 2, 2, 3)), axis=axis)


def cast(b, x):
    to = b.one(*TYPES, b.dtype, x.dtype)
    if x.dtype in FLOATS and to not in FLOATS and to != "bool":  # a float that an integer cannot hold is undefined
        x = b("Mul", b("Sigmoid", x), b.const(100, x.dtype))
    if b.opset >= 15 and b.chance(0.2):
        return b("CastLike", x, b.const(0, to))
    return b("Cast", x, to=code(to))


def repeat(*steps, ranks=range(6), dtypes=NUMBERS, most=3):
    """The motif that takes a few of these steps."""

    def motif(b):
        x = b.pick(ranks, dtypes)
        for _ in range(b.random.randint(2, most)):
            x = b.one(*steps)(b, x)
        return x

    return motif


def casts(b):
    x = b.pick()
    if x.dtype in ("int32", "int64") and b.chance(0.5):
        x = b("Mul", x, b.const(b.one(100, 4099), x.dtype))
        return b("Cast", b("Cast", b("Cast", x, to=b.one(2, 3, 5, 6, 7)), to=b.one(1, 6, 7, 9, 11)), to=code(x.dtype))
    return b("Cast", cast(b, cast(b, x)), to=code(x.dtype))


def there_and_back(b):
    x = b.pick(range(2, 6))
    perm = b.perm(x)
    y = b("Transpose", x, perm=perm)
    for _ in range(b.one(0, 1, 1, 2, 3)):
        y = b.one(
            step, unary, binary, cut, pad, softmax, concat, clip, spread, reduce, reshape, branches, gather, rarity
        )(b, y)
    if b.chance(0.2) and y.rank == x.rank:
        y = b("Add", y, b("Transpose", unary(b, x), perm=perm))
    return b("Transpose", y, perm=np.argsort(perm).tolist() if y.rank == x.rank and b.chance(0.8) else b.perm(y))


def reshapes_around(b):
    x = b.pick()
    y = reshape(b, x)
    for _ in range(b.one(0, 1, 2)):
        y = b.one(step, unary, clip)(b, y)
    return reshape_to(b, y, x.shape) if b.chance(0.5) else reshape(b, y)


def drop_or_restore(b):
    x = b.pick(RANKED)
    axis = b.axis(x)
    op = b.one("ReduceSum", "ReduceMax", "Slice", "Gather")
    if op == "Gather":
        return b("Unsqueeze", gather(b, x, axis), axes=[axis % x.rank])
    if op == "Slice":
        start = b.one(0, 1, -1)
        return b("Squeeze", b("Slice", x, starts=[start], ends=[start + 1 or END], axes=[axis]), axes=[axis])
    keeps = b.one(0, 1)
    return b("Squeeze" if keeps else "Unsqueeze", b(op, x, axes=[axis], keepdims=keeps), axes=[b.axis(x, axis)])


def branches(b, x=None):
    """Cut into parts, treat them alike, and join them again."""
    x = x or b.pick(RANKED)
    axis = b.fixed_axis(x, 2)
    size = x.size(axis)
    ends = [0, *sorted(b.random.sample(range(1, size), min(size - 1, b.one(1, 2)))), size]
    kind = b.one("Split", "Split", "Slice", "Gather")
    if kind == "Split":
        parts = split(b, x, axis)
    elif kind == "Slice":
        runs = [(start + b.slips(), b.one(end, end - size or END)) for start, end in pairwise(ends)]
        parts = [b("Slice", x, starts=[start], ends=[end], axes=[b.axis(x, axis)]) for start, end in runs]
    else:
        parts = [b("Gather", x, np.arange(*run), axis=axis) for run in pairwise(ends)]
    for _ in range(b.one(0, 0, 1, 1, 2)):
        op, perm = b.one("Abs", "Add", "Mul", "Sub", "Transpose", "Reshape"), b.perm(parts[0])
        if op == "Transpose":
            parts, axis = [b(op, part, perm=perm) for part in parts], perm.index(axis)
        elif op == "Reshape":
            parts = [reshape_to(b, part, [*part.shape[: axis + 1], 1, *part.shape[axis + 1 :]]) for part in parts]
        else:
            parts = [b(op, part, *([] if op == "Abs" else [b.beside(part, axis)])) for part in parts]
    if b.chance(0.2):
        b.random.shuffle(parts)
    return parts[0] if b.chance(0.3) else b("Concat", *parts[b.slips() :], axis=b.axis(parts[0], axis))


def joined_and_cut(b):
    x = b.pick(RANKED)
    axis = b.fixed_axis(x)
    parts = [x, b.one(unary, step)(b, x), *[cut(b, x, axis) for _ in range(b.one(0, 1))]]
    y = b("Concat", *parts, axis=b.axis(x, axis))
    if b.chance(0.3):
        sizes = [part.size(axis) for part in parts]
        return b("Split", y, axis=b.axis(y, axis), split=sizes[:: b.one(1, 1, -1)], outputs=len(parts))[-1]
    return b.one(cut, gather, concat)(b, y, axis)


def truth(b, x):
    op = b.one("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual") if b.opset >= 12 else "Less"
    test = b(op, x, b.one(like, lambda b, x: b.number(x, 0.0))(b, x))
    for _ in range(b.one(0, 0, 1, 2)):
        test = b("Not", test)
    return test


def logic(b):
    x = b.pick()
    y, test = like(b, x), truth(b, x)
    match b.random.randrange(7):
        case 0:
            test = b(b.one("And", "Or", "Xor"), b("Not", test), b("Not", truth(b, y)))
        case 1:
            test = b("Or", b(b.one("Less", "Greater"), x, y), b("Equal", *b.random.sample([x, y], 2)))
        case 2:
            test = b(b.one("And", "Or", "Xor"), test, b.one(test, b.const(np.full(b.one((), (1, 1)), b.chance(0.5)))))
        case 3:
            x = b("Where", test, *b.random.sample([x, b.beside(x)], 2))
        case 4:
            mask = b("Cast", b.one(test, test, y), to=code(x.dtype))
            return b("Mul", b("Mul", x, mask), mask)
        case 5:
            test = b.const(b.numbers.random(b.beside(x).shape) < b.one(0, 1, 0.5))
    return b("Where", test, *b.random.sample([x, b.one(y, y, x, b.number(x, b.one(0.0, -9.0)))], 2))


def broadcasts(b):
    x = b.pick(RANKED)
    shape = b("Shape", x)
    match b.random.randrange(4):
        case 0:
            value = numpy_helper.from_array(np.array([b.one(0, 1, 2)], x.dtype))
            other = b("ConstantOfShape", shape, value=value, shape=x.shape)
        case 1:
            other = b("Expand", b.one(b.beside(x), like(b, x)), shape, shape=x.shape)
        case 2:
            other = b("Unsqueeze", b("ReduceMax", x, axes=[0], keepdims=0), axes=[0])
        case _:
            other = spread(b, like(b, x))
    return b(b.one("Add", "Mul", "Sub"), b.one(x, x, b.beside(x)), other)


def arithmetic(b):
    x = b.pick(dtypes=FLOATS)
    y = like(b, x)
    if b.chance(0.5):
        return b(b.one("Add", "Sub"), x, b("Neg", y))
    root = b("Sqrt", positive(b, y))
    return b("Mul", x, b("Reciprocal", root) if b.chance(0.5) else b("Div", 1.0, root))


def scatter(b):
    x = b.pick(RANKED, fixed=[0])
    need(x.size(0))
    rows = np.arange(x.size(0))[:: b.one(1, 1, -1)]
    reduction = b.one(None, None, "add", "mul") if b.opset >= 16 and x.dtype != "float16" else None
    return b("ScatterND", x, rows[:, None], unary(b, x), reduction=reduction)


def computed_size(b, x, axis):
    """Integer arithmetic on the length of an axis."""
    size = length(b, x, axis)
    for _ in range(b.one(0, 1, 1, 2, 3)):
        op = b.one("Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg", "Abs", "Cast", "Where", "Half")
        other = b.const([b.one(1, 2, 3, -2)]) if op in ("Div", "Mod") or b.chance(0.7) else length(b, x, b.axis(x))
        if op in ("Neg", "Abs"):
            size = b(op, size)
        elif op == "Cast":
            size = b("Cast", b("Cast", size, to=b.one(1, 6, 9, 2)), to=7)
        elif op == "Half":
            size = b("Cast", b(b.one("Floor", "Ceil", "Identity"), b("Mul", b("Cast", size, to=1), 0.5)), to=7)
        elif op == "Where":
            size = b("Where", b(b.one("Equal", "Less", "Greater"), size, other), b.const([1]), size)
        else:
            size = b(op, size, other)
    return size


def shape_programs(b):
    x = b.pick(RANKED)
    axis = b.axis(x)
    free = [None if each == axis % x.rank else size for each, size in enumerate(x.shape)]
    match b.random.randrange(7):
        case 0 | 1:
            bounds = b.one([0], [1], computed_size(b, x, axis)), computed_size(b, x, axis)
            return b("Slice", x, *bounds, [axis], shape=free)
        case 2:
            end = b("Squeeze", computed_size(b, x, axis), axes=[0])
            return b("Range", b.const(b.one(0, 1)), end, b.const(b.one(1, 1, 2, -1)), shape=[None])
        case 3:
            size = length(b, x, axis)
            doubled = b("Concat", x, unary(b, x), axis=axis)
            return b("Split", doubled, b("Concat", size, size, axis=0), axis=axis, outputs=2, shape=x.shape)[1]
        case 4:
            y = b.one(cut, pad, reshape, concat, reduce, spread)(b, x)
            return b("Mul", x, b("Cast", b.one(b("Size", y), b("ReduceProd", b("Shape", y))), to=code(x.dtype)))
        case 5:
            return b("Expand", unary(b, x), b("Shape", x), shape=x.shape)
    return computed_size(b, b.one(cut, pad, reshape, concat)(b, x), 0)


def constants(b):
    """Any steps on a weight, which folding computes."""
    x = b.pick()
    y = b.weight(x, *b.one((2, 3), (4,), (1, 4, 2), (2, 1, 3, 4)))
    for _ in range(b.one(1, 2, 3)):
        y = b.one(step, unary, reshape, transpose, cut, gather, pad, reduce, softmax, clip, spread, concat, cast)(b, y)
    return y


def twins(b):
    """Nodes that are the same, or all but the same."""
    x, action = b.pick(RANKED), b.one(step, unary, cut, reduce, softmax, pad, transpose, clip)
    state, numbers = b.random.getstate(), b.numbers.bit_generator.state
    b.taps.append(action(b, x))
    if b.chance(0.6):
        b.random.setstate(state)
    b.numbers.bit_generator.state = numbers
    return action(b, x)


def rarity(b, x):
    need(x.dtype == "float32")
    axis = b.axis(x)
    match b.random.randrange(8):
        case 0:
            return b("CumSum", x, b.const(axis), exclusive=b.one(0, 1), reverse=b.one(0, 1))
        case 1:
            need(x.size(axis))
            return b("TopK", x, axis=axis, outputs=2, **({"K": [1]} if b.opset >= 10 else {"k": 1}))[0]
        case 2:
            return b("Trilu", x, b.const(b.one(0, 1, -1)), upper=b.one(0, 1))
        case 3:
            return b("LpNormalization", x, axis=axis, p=b.one(1, 2))
        case 4:
            return b("Cast", b("NonZero", b("Relu", x), shape=[x.rank, None]), to=1)
        case 5:
            indices = b.numbers.integers(0, max(x.size(axis), 1), [x.size(each) for each in range(x.rank)])
            return b("GatherElements", x, indices, axis=axis)
        case 6:
            return b("Hardmax", x, axis=axis)
    scale, zero = b.const(0.05, "float32"), b.const(b.one(0, 3), b.one("uint8", "int8"))
    return b("DequantizeLinear", b("QuantizeLinear", x, scale, zero), scale, zero)


MOTIFS = [
    *[repeat(step, most=4)] * 2,
    repeat(unary),
    repeat(unary, binary, step),
    repeat(clip),
    *[repeat(reshape)] * 2,
    *[repeat(transpose, reshape, transpose, ranks=range(2, 6), most=4)] * 2,
    repeat(cut, ranks=RANKED),
    repeat(gather, gather, reshape, cut, ranks=RANKED),
    repeat(pad, ranks=RANKED, dtypes=FLOATS, most=2),
    repeat(spread, spread, reshape),
    repeat(reduce, softmax, reshape, concat, ranks=range(2, 6), most=2),
    *[there_and_back, branches, shape_programs, logic, constants] * 2,
    *(casts, reshapes_around, drop_or_restore, joined_and_cut, broadcasts, arithmetic, scatter, twins),
    repeat(rarity, step, ranks=RANKED, dtypes=("float32",), most=2),
]
