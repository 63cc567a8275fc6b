"""Motifs of two or three nodes that cancel or merge only under a condition."""

import numpy as np

from .builder import FLOATS, code, need
from .layers import SINGLE, conv, dense
from .motifs import (
    END,
    RANKED,
    cut,
    gather,
    length,
    like,
    pad,
    reduce,
    reshape,
    reshape_to,
    spread,
    step,
    transpose,
    truth,
    unary,
)


def signs(b):
    x = b.pick()
    y = like(b, x)
    match b.random.randrange(6):
        case 0:
            return b(b.one("Abs", "Mul", "Div"), *[b("Neg", x), b("Neg", b("Add", b("Abs", y), 1.0))][: b.one(1, 2)])
        case 1:
            return b(b.one("Add", "Sub"), b(b.one("Add", "Sub"), x, y), y)
        case 2:
            return b("Add", b("Mul", x, b.beside(x)), b("Mul", x, b.beside(x)))
        case 3:
            need(x.dtype in SINGLE)
            ops = b.one(*[[op] * 2 for op in ("Max", "Min", "Sum")], ["Max", "Min"])
            return b(ops[0], b(ops[1], x, y), b.beside(x))
        case 4:
            test = b("Equal", truth(b, x), b.const(np.full(b.one((), (), (1,) * 5), b.chance(0.5))))
            return b("Where", b("Not", test) if b.chance(0.5) else test, x, y)
    sloped = b("Mul", x, b.one(0.1, 1.0, 2.0, -1.0, 0.0, b.beside(x)))
    if b.chance(0.4):
        return b("Max", x, sloped)
    return b("Where", b(b.one("Greater", "Less"), x, 0.0), *b.random.sample([x, sloped], 2))


def across(b):
    x = b.pick(RANKED)
    match b.random.randrange(4):
        case 0:
            y = b("Cast", x, to=b.one(1, 1, 7, 10, 11) if x.dtype not in FLOATS else b.one(1, 1, 10, 11))
            for _ in range(b.one(1, 2)):
                y = b.one(transpose, cut, reshape, gather, pad, spread)(b, y)
            return b("Cast", y, to=code(x.dtype))
        case 1:
            return unary(b, spread(b, x))
        case 2:
            axes = [b.random.randint(0, x.rank) for _ in range(2)]
            parts = b("Unsqueeze", x, axes=axes[:1]), b("Unsqueeze", like(b, x), axes=[axes[b.chance(0.3)]])
            return reshape(b, b(b.one("Add", "Sub", "Mul"), *parts))
    axis = b.fixed_axis(x)
    y = b.one(transpose, lambda b, x: cut(b, x, axis), lambda b, x: gather(b, x, axis))(b, x)
    return b.one(cut, gather)(b, y, axis if b.chance(0.8) else None)


def rejoined(b):
    x = b.pick(RANKED)
    axis = b.axis(x)
    match b.random.randrange(6):
        case 0:
            seam = b.one(1, 2, -1, -2)
            runs = (0, seam), (seam + b.slips(), END)
            return b(
                "Concat", *(b("Slice", x, starts=[start], ends=[end], axes=[axis]) for start, end in runs), axis=axis
            )
        case 1:
            need(x.size(axis))
            lists = [b.numbers.integers(0, x.size(axis), b.one(1, 2)) for _ in range(b.one(2, 3))]
            return b("Concat", *(b("Gather", x, each, axis=axis) for each in lists), axis=b.axis(x, axis))
        case 2:
            before, after = b.one(0, 1, 2), b.one(0, 1, 2)
            pads = [width * (each == axis % x.rank) for width in (before, after) for each in range(x.rank)]
            end = b.one(-after or END, -after or END, -1)
            return b("Slice", b("Pad", x, pads=pads), starts=[b.one(before, before, 1)], ends=[end], axes=[axis])
        case 3:
            end = b("Squeeze", length(b, x, b.axis(x, axis)), axes=[0])
            return b("Gather", x, b("Range", b.const(int(b.slips())), end, b.const(1), shape=[None]), axis=axis)
        case 4:
            need(x.size(axis) > 2)
            first, second = b("Split", x, axis=axis, split=[1, x.size(axis) - 1], outputs=2)
            parts = b("Split", second, axis=b.axis(x, axis), split=[1, x.size(axis) - 2], outputs=2)
            b.taps += [first, parts[0]]
            return parts[1]
    need(x.size(axis))
    indices = b("Mod", b("Abs", b.input([2], b.one("int32", "int64"))), float(x.size(axis)))
    return b("Gather", x, b("Cast", indices, to=b.one(6, 7)), axis=axis)


def shuffles(b):
    channels, size = b.one(1, 2, 3), b.one(2, 2, 3)
    batch, (height, width) = b.first(), b.one((1, 2), (2, 2), (2, 3))
    deep, wide = [batch, channels * size**2, height, width], [batch, channels, height * size, width * size]
    if b.chance(0.2):
        y = b("SpaceToDepth", b.input(wide, "float32"), blocksize=size)
        return b("DepthToSpace", y, blocksize=size, mode=b.one(None, "CRD") if b.opset >= 11 else None)
    source, blocks, perm, result = b.one(
        (deep, [channels, size, size, height, width], [0, 1, 4, 2, 5, 3], wide),
        (deep, [size, size, channels, height, width], [0, 3, 4, 1, 5, 2], wide),
        (wide, [channels, height, size, width, size], b.one([0, 3, 5, 1, 2, 4], [0, 1, 3, 5, 2, 4]), deep),
    )
    if b.chance(0.2):
        perm = [0, *b.random.sample(perm[1:], 5)]
    y = b("Transpose", reshape_to(b, b.input(source), [batch, *blocks]), perm=perm)
    return reshape_to(b, y, result)


def stacked(b):
    x = b.pick((2, 3, 4), SINGLE, fixed=[1, -1])
    match b.random.randrange(5):
        case 0:
            return conv(b, conv(b, x))
        case 1:
            return dense(b, b.one(dense, step)(b, x))
        case 2:
            return transpose(b, dense(b, x))
        case 3:
            y = b("MatMul", b("Flatten", x, axis=x.rank - 1), b.weight(x, x.size(-1), 3))
            return b(
                "Reshape",
                y,
                b("Concat", b("Slice", b("Shape", x), starts=[0], ends=[-1]), b.const([3]), axis=0),
                shape=[*x.shape[:-1], 3],
            )
    other = b.input([*b.one([], [1]), x.size(-1), b.one(1, 3)], x.dtype)
    sizes = [*(size if isinstance(size, int) else 1 for size in x.shape[:-2]), 1, b.one(1, 3)]
    return b("MatMul", x, b("Expand", other, b.one(sizes, sizes, [2, *sizes])))


def totals(b):
    x = b.pick(RANKED, ("float32", "float16", "int64"))
    axes = b.axes(x)
    match b.random.randrange(4):
        case 0:
            op = b.one("ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL1", "ReduceL2")
            y = b(op, x, axes=axes, keepdims=b.one(0, 1))
            return b(op, y, axes=b.axes(y), keepdims=b.one(0, 1)) if b.chance(0.8) else reduce(b, y)
        case 1:
            count = float(np.prod([x.size(axis) for axis in axes]))
            return b("Div", b("ReduceSum", x, axes=axes, keepdims=b.one(0, 1)), count or 1.0)
    y = b("Tanh", x)
    y = b("Sub", y, b("ReduceMax", y, axes=[b.axis(x, axes[0])], keepdims=int(not b.slips()))) if b.chance(0.7) else y
    if b.chance(0.4):
        return b(b.one("Softmax", "LogSoftmax"), y, axis=b.axis(x, axes[0]))
    power = b("Exp", y)
    return b("Div", power, b("ReduceSum", power, axes=axes, keepdims=int(not b.slips())))


NEIGHBOURS = [*[signs, across, rejoined, stacked, totals] * 2, shuffles]
