"""What every branch of a Split does alike is done once, before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.schemas import UNARY
from ...index.expression import op
from ...index.node import Node, Value
from ...index.replace import replace_all
from ...index.scope import Scope
from ...patterns.rule import Unmet, need
from ...patterns.settings import setting
from .guards import SMALL, elements, is_quantized, only_reader, shape_of, size_of
from .joins import axis_of
from .reshapes import divides, target
from .transposes import transposed

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def hoist_above_split(scope: Scope) -> int:
    """A bias, activation, Reshape or Transpose that every output of a Split goes through is done before the Split."""
    changes = 0
    splits = [node for each in scope.walk() for node in each.nodes if node.op == "Split"]
    for split in splits:
        x, parts = split.inputs[0], [part for part in split.outputs if part]
        try:
            need(split.alive and x and len(parts) == len(split.outputs) > 1, "a part is omitted")
            assert x
            replacements = _hoisted(x, parts, axis_of(split))
        except Unmet:
            continue
        news = replace_all(replacements)
        splits += {node for value in news if (node := value.producer) and node.op == "Split"}
        changes += 1
    return changes


def can_hoist(parts: Sequence[Value], axis: int) -> bool:
    """Whether these tensors, were they the outputs of a Split, would have a next step in common."""
    try:
        steps = _next_steps(parts)
        need(steps[0].op in UNARY or steps[0].op in _ARITHMETIC, "the step is not elementwise")
        _elementwise(parts[0], parts, steps, axis % len(shape_of(parts[0])))
    except Unmet:
        return False
    return True


def _next_steps(parts: Sequence[Value]) -> list[Node]:
    steps = [step for part in parts if (step := only_reader(part))]
    need(len(set(steps)) == len(parts) and len({step.op for step in steps}) == 1, "the branches differ")
    need(not is_quantized(*steps), "they are quantised")
    return steps


def _hoisted(x: Value, parts: Sequence[Value], axis: int) -> dict[Value, Any]:
    steps = _next_steps(parts)
    sizes = [size_of(part, axis) for part in parts]
    orders: list[list[int]] = [[] for _ in parts]
    if steps[0].op == "Reshape":
        whole, sizes = _reshaped(x, parts, steps, axis)
    elif steps[0].op == "Transpose":
        perms = [setting(step, "perm") for step in steps]
        perm = max(perms, key=perms.count)
        need(perms.count(perm) > 1 and all(each[:-2] == perm[:-2] for each in perms), "the Transposes differ")
        whole, axis = op.Transpose(x, perm=perm), perm.index(axis)
        orders = [[perm.index(source) for source in each] for each in perms]
    else:
        whole = _elementwise(x, parts, steps, axis)
    split = op.Split(whole, axis=axis, split=sizes, outputs=len(sizes))
    return {step.output: transposed(part, order) for step, part, order in zip(steps, split, orders, strict=True)}


def _elementwise(x: Value, parts: Sequence[Value], steps: list[Node], axis: int) -> Any:
    first = steps[0]
    need(all(step.attrs == first.attrs for step in steps), "the attributes differ")
    if first.op in UNARY:
        need(first.output.dtype == x.dtype, "the type changes")
        return first.rebuilt(x)
    need(first.op in _ARITHMETIC, "the step is not elementwise")
    sides = {step.inputs.index(part) for step, part in zip(steps, parts, strict=True)}
    need(len(sides) == 1 or first.op in ("Add", "Mul"), "the operands are in another order")
    pieces = []
    for step, part in zip(steps, parts, strict=True):
        other, size = step.inputs[1 - step.inputs.index(part)], size_of(part, axis)
        assert other
        need(other.is_const and elements(other) <= 4 * SMALL and size <= 4 * SMALL, "the operand is no short constant")
        array, behind = np.asarray(other.const), len(shape_of(part)) - axis - 1
        is_along = array.size == 1 or (array.ndim > behind and array.shape[-behind - 1] == array.size == size)
        need(is_along and array.ndim <= len(shape_of(part)), "the constant varies along another axis")
        pieces.append(np.broadcast_to(array.reshape(-1), size).reshape(size, *[1] * behind))
    constant = np.concatenate(pieces)
    return first.rebuilt(*((constant, x) if sides == {1} else (x, constant)))


def _reshaped(x: Value, parts: Sequence[Value], steps: list[Node], axis: int) -> tuple[Any, list[int]]:
    """The Reshape that divides the split axis as each branch does, and the sizes of the parts after it."""
    front, shapes = shape_of(x)[:axis], [shape_of(step.output) for step in steps]
    behind = shapes[0][axis + 1 :]
    need(all(len(shape) > axis and (shape[:axis], shape[axis + 1 :]) == (front, behind) for shape in shapes), "differ")
    sizes = [size_of(step.output, axis) for step in steps]
    shape = target(shape_of(x), (*front, sum(sizes), *behind), all(map(divides, steps)))
    need(shape is not None and all(sizes), "no one constant gives the shape")
    return op.Reshape(x, shape=shape), sizes
