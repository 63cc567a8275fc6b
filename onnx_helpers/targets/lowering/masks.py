"""Masks as arithmetic. The host turns a condition into numbers, and the device multiplies and adds."""

from collections import Counter
from enum import IntEnum
from typing import Any

import numpy as np

from ...core.schemas import RESHAPES
from ...index.costs import multiply_accumulates
from ...index.expression import op
from ...index.node import Node, Value
from ...index.order import downstream
from ...index.replace import replace
from ...index.scope import Scope
from ..profile import Target, conditions, layout

_MOVES = RESHAPES | {"Transpose", "Identity", "Slice", "Split", "Gather", "Concat", "Expand", "Tile", "Pad", "Trilu"}
_UNBOUNDED = frozenset(
    {"Div", "Exp", "Log", "LogSoftmax", "Pow", "Reciprocal", "Sqrt", "Acos", "Asin", "Acosh", "Atanh"}
)
_BFLOAT16_MAX = float.fromhex("0x1.fep127")


class _Range(IntEnum):
    """What a tensor may hold, given that no product overflows."""

    FINITE = 0
    MASKED = 1  # minus infinity too
    ANYTHING = 2


def masks_to_arithmetic(scope: Scope, target: Target) -> Counter[str]:
    """Rewrite each Where that stands amid the device's work and whose condition the host can know."""
    fired: Counter[str] = Counter()
    wheres = [node for node in scope.nodes if node.op == "Where"]
    if wheres and conditions(target, "Where") is None:
        late = downstream(node.output for node in scope.nodes if multiply_accumulates(node))
        ranges = _ranges(scope)
        for node in filter(late.__contains__, wheres):
            for rewrite in (_unguarded_softmax, _where_as_arithmetic):
                if node.alive and (new := rewrite(node, late, ranges)) is not None:
                    known = ranges.get(node.output, _Range.ANYTHING)
                    result = replace(node.output, new)
                    ranges[result] = known
                    late.update([result.producer] if result.producer else [])
                    fired[rewrite.__name__.lstrip("_")] += 1
    if layout(target).float_type == "bfloat16":
        fired["mask_within_bfloat16"] = _clamp_masks(scope)
    return +fired


def _ranges(scope: Scope) -> dict[Value | None, _Range]:
    """For the run-time tensors. An input may be a mask, and what a product gives is finite."""
    ranges: dict[Value | None, _Range] = dict.fromkeys(scope.inputs, _Range.MASKED)
    for node in scope.nodes:
        if multiply_accumulates(node) or node.op.endswith("Normalization") or node.op in ("Softmax", "Sigmoid", "Tanh"):
            found = _Range.FINITE
        elif node.bodies or "." in node.op or (node.op in _UNBOUNDED and not _is_tame(node)):
            found = _Range.ANYTHING
        else:
            given = [_range(value, ranges) for value in node.inputs if value]
            found = max(given, default=_Range.ANYTHING)
            is_scaled = node.op in ("Mul", "Div") and any(map(_is_positive, node.inputs[node.op == "Div" :]))
            if found and not (node.op in _MOVES or node.op in ("Add", "Where", "Cast") or is_scaled):
                found = _Range.ANYTHING
        ranges.update(dict.fromkeys(node.outputs, found))
    return ranges


def _range(value: Value, ranges: dict[Value | None, _Range]) -> _Range:
    if value.dtype is not None and value.dtype.kind in "iub":
        return _Range.FINITE
    if (array := value.const) is None or array.dtype.kind != "f":
        return ranges.get(value, _Range.ANYTHING)
    return _Range.FINITE if np.isfinite(array).all() else _Range.MASKED if (array < np.inf).all() else _Range.ANYTHING


def _is_positive(value: Value | None) -> bool:
    array = value.const if value else None
    return array is not None and bool(((array > 0) & (array < np.inf)).all())


def _is_tame(node: Node) -> bool:
    """Whether it is a square or a cube, or divides by a positive constant or by a norm's root."""
    second = node.input(1)
    if node.op == "Pow":
        return second is not None and second.is_const and bool(np.isin(np.asarray(second.const), (2, 3)).all())
    return node.op == "Div" and _is_positive(second)


def _where_as_arithmetic(node: Node, late: set[Node], ranges: dict[Value | None, _Range]) -> Any:
    condition, *branches = filter(None, node.inputs)
    dtype = node.output.dtype
    if condition.producer in late or dtype is None or dtype.kind != "f":
        return None
    zero, one = np.zeros((), dtype), np.ones((), dtype)
    terms = []
    for branch, other, turn in zip(branches, branches[::-1], (1, -1), strict=True):
        is_hidden_by_other = other.is_const and bool(np.isneginf(np.asarray(other.const)).all())
        if branch.producer not in late:
            terms.append(op.Where(condition, *(branch, zero)[::turn]))
        elif _range(branch, ranges) > (_Range.MASKED if is_hidden_by_other else _Range.FINITE):
            return None  # 0 times infinity is not 0
        else:
            terms.append(branch if is_hidden_by_other else branch * op.Where(condition, *(one, zero)[::turn]))
    nothing = [each.is_const and not np.any(each.const) and each.rank == 0 for each in branches]
    return terms[nothing[0]] if any(nothing) else terms[0] + terms[1]


def _unguarded_softmax(node: Node, late: set[Node], ranges: dict[Value | None, _Range]) -> Any:
    """torch's `Where(IsNaN(p), 0, p)`, which zeroes the rows that are masked all along. The host can tell those."""
    condition, zero, p = filter(None, node.inputs)
    test, softmax = condition.producer, p.producer
    if not (test and softmax and (test.op, test.inputs, softmax.op) == ("IsNaN", [p], "Softmax")):
        return None
    (scores,) = filter(None, softmax.inputs)
    if not zero.is_const or np.any(zero.const) or node.output.shape != p.shape or p.rank is None:
        return None
    if _range(scores, ranges) == _Range.FINITE:
        return p
    terms = list(filter(None, scores.producer.inputs)) if scores.producer and scores.producer.op == "Add" else []
    for logits, mask in (terms, terms[::-1]) if terms else ():
        axis = softmax.param("axis") % p.rank - p.rank
        is_known = mask.producer not in late and _range(mask, ranges) <= _Range.MASKED and -axis <= (mask.rank or 0)
        if is_known and _range(logits, ranges) == _Range.FINITE:
            nought, one, lowest = (np.array(number, p.dtype) for number in (0, 1, -np.inf))
            is_open = op.Greater(op.ReduceMax(mask, axes=[axis], keepdims=1), lowest)
            return softmax.rebuilt(logits + op.Where(is_open, mask, nought)) * op.Where(is_open, one, nought)
    return None


def _clamp_masks(scope: Scope) -> int:
    """float32's lowest value rounds to minus infinity in bfloat16. To a Softmax the next one up is just the same."""
    absorbed: set[Node] = set()
    clamped: dict[Value, Value | None] = {}
    for node in reversed(scope.nodes):
        passes_on = node.op in _MOVES or node.op in ("Add", "Sub", "Mul", "Where", "Cast", "Max", "Min", "Clip")
        outputs = list(filter(None, node.outputs))
        if node.op == "Softmax" or (
            passes_on and all(not x.is_kept and absorbed.issuperset(x.readers) for x in outputs)
        ):
            absorbed.add(node)
        for position, value in enumerate(node.inputs if node in absorbed or node.op == "Clip" else ()):
            if value and value.is_const and value.dtype == np.float32:
                if value not in clamped:
                    clamped[value] = _clamped(value)
                if clamped[value]:
                    scope.set_input(node, position, clamped[value])
    scope.prune(clamped)
    return sum(map(bool, clamped.values()))


def _clamped(value: Value) -> Value | None:
    array = np.asarray(value.const)
    overflows = np.isfinite(array) & (np.abs(array) > _BFLOAT16_MAX)
    if not overflows.any():
        return None
    within = np.where(overflows, np.copysign(_BFLOAT16_MAX, array), array)
    return value.scope.add_const(within.astype(np.float32), f"{value.name}_bfloat16")
