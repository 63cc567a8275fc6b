"""Giving another batch size to a model that was exported with batch 1."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import UnsupportedError, UsageError, not_found
from ..core.schemas import RESHAPES
from ..graph.access import Model, editing
from ..graph.changes import Changes
from ..graph.shapes import fix_input_shapes
from ..index.build import build
from ..index.expression import op
from ..index.node import Node, Value
from ..index.replace import replace
from ..index.scope import Scope
from ..shapes.dims import at_least, exact_quotient, is_opaque, is_static, lowest, product, symbol, symbols
from ..shapes.facts import Shape
from ..shapes.registry import with_dim
from .batch_plan import Place, Plan, StuckError, natural_axis
from .interface import drop_dead_branches


def set_batch(model: Model, size: int | str, *, axes: Mapping[str, int] | None = None) -> Changes:
    """Give a model that was exported with batch 1 another batch: a number, or a name for a dynamic one.

    It follows the batch through the graph and mends what has the 1 baked in, so that each sample gets what it got
    alone. Where samples would mix, or it cannot tell, it names the node and changes nothing. The batch is the first
    axis of each input that starts with 1, unless `axes` gives the inputs that hold it, each with its axis.

    >>> model = oh.sample_model()
    >>> [change.after for change in oh.set_batch(model, "N").changes]
    ['float32[N, 3, 64, 64]', 'float32[N, 9, 84]']
    """
    is_name = isinstance(size, str) and not is_opaque(symbol(size))
    if not is_name and not (isinstance(size, int | np.integer) and size >= 1):
        raise UsageError(f"the batch must be a number from 1 up, or a name such as 'N', not {size!r}")
    size = size if isinstance(size, str) else int(size)
    with editing(model) as scope:
        inputs = _batched_inputs(scope, axes, size)
        shapes = {value.name: value.fact.declared_shape() or [] for value in inputs}
        is_baked = size != 1 and all(shapes[value.name][axis] == 1 for value, axis in inputs.items())
        mended = _mend(scope, inputs, size) if is_baked else []
        for value, axis in inputs.items():
            shapes[value.name][axis] = size
        changes = fix_input_shapes(scope, shapes)
        if changes and not is_baked:
            drop_dead_branches(scope)
    return Changes(f"Set the batch to {size}; nodes mended: {len(mended)}", changes, mended)


def _batched_inputs(scope: Scope, axes: Mapping[str, int] | None, size: int | str) -> dict[Value, int]:
    shapes = {value: value.shape for value in scope.inputs if value.shape}
    if axes is None:
        firsts = {value: shape[0] for value, shape in shapes.items() if value.initializer is None}
        chosen = [value for value, dim in firsts.items() if dim == 1] or list(firsts)[:1]
        chosen += [value for value, dim in firsts.items() if dim == firsts[chosen[0]]]
        inputs = dict.fromkeys(chosen, 0)
    else:
        inputs = dict(_named_axis(scope, name, axis) for name, axis in axes.items())
    batches = {shapes[value][axis] for value, axis in inputs.items()}
    if not inputs or not (batches in ({1}, {size}) or not any(isinstance(dim, int) for dim in batches)):
        listed = ", ".join(f"{value.name} {value.fact.declared_shape()}" for value in scope.inputs) or "none"
        raise UnsupportedError(
            f"the batch must be 1 or dynamic to begin with, and the inputs are: {listed}; "
            "export with batch 1, or say where the batch is with axes="
        )
    taken = {name for shape in shapes.values() for dim in shape if dim not in batches for name in symbols(dim)}
    if isinstance(size, str) and symbol(size) in taken:
        raise UsageError(f"{size!r} names another dimension of the inputs already; choose another name")
    return inputs


def _named_axis(scope: Scope, name: str, axis: int) -> tuple[Value, int]:
    value = scope.values.get(name)
    if value is None or not value.is_input:
        raise not_found("input", name, (each.name for each in scope.inputs))
    if not value.rank or axis not in range(-value.rank, value.rank):
        raise UsageError(f"input {name!r} has no axis {axis!r}: its shape is {value.fact.declared_shape()}")
    return value, axis % value.rank


class _Edit(NamedTuple):
    """`new` takes the place of the node's input at `position`, or with None of the node."""

    node: Node
    position: int | None
    new: Any


def _mend(scope: Scope, inputs: dict[Value, int], size: int | str) -> list[str]:
    """Returns the names of the nodes that it changed."""
    mender = _Mender(Plan(scope, inputs), size)
    edits = [edit for each in scope.walk() for node in each.nodes for edit in mender.edits(node)]
    names = list(dict.fromkeys(edit.node.name for edit in edits))
    scope.editor.forget_facts()
    for node, position, new in reversed(edits):  # readers first, so that no edit refers to a tensor that has gone
        if not node.alive:
            continue
        if position is None:
            replace(node.output, new)
        else:
            old = node.inputs[position]
            node.scope.set_input(node, position, build(node.scope, new, node))
            node.scope.prune([old])
    scope.editor.forget_facts()
    return names


class _Mender:
    """Writes down the edits that a plan calls for, from the shapes at batch 1."""

    def __init__(self, plan: Plan, size: int | str) -> None:
        self._plan = plan
        self._size = size
        self._counts: dict[Scope, Any] = {}

    def edits(self, node: Node) -> Iterator[_Edit]:
        for position, axis in self._plan.repeated.get(node, ()):
            value = node.inputs[position]
            assert value and value.shape
            stretch = op.Expand if value.shape[axis] == 1 else op.Tile
            yield _Edit(node, position, stretch(value, self._factors(node, len(value.shape), axis)))
        for position in self._plan.lifted.get(node, ()):
            value = node.inputs[position]
            assert value and value.shape and node.output.rank
            shape = (1,) * (node.output.rank - self._plan.places[node.output].axis - len(value.shape)) + value.shape
            yield _Edit(node, position, self._moved(value, Place(0), shape))
        x = node.input(0)
        if x is None or x not in self._plan.places:
            return
        if node.op in ("Shape", "Size"):
            yield from self._measure(node, x)
        elif node.op in RESHAPES:
            yield from self._reshape(node, x)
        elif node.op == "Gather" and self._plan.gathers_within_samples(node):
            sizes = np.array([1, -1, *(x.shape or ())[1:]], np.int64)
            rows = op.Reshape(x, sizes * self._factors(node, len(sizes), 0))
            yield _Edit(node, None, op.Gather(rows, op.Squeeze(node.inputs[1], axes=[0]), axis=1))
        elif node.op == "Expand" or (node.op == "Resize" and node.input(3)):
            yield from self._stretch(node, 1 if node.op == "Expand" else 3)

    def _factors(self, node: Node, length: int, axis: int) -> Any:
        """A vector of ones with the batch at `axis`."""
        if isinstance(self._size, int):
            return np.where(np.arange(length) == axis, self._size, 1).astype(np.int64)
        if node.scope not in self._counts:
            first, place = next(iter(self._plan.places.items()))
            self._counts[node.scope] = op.Gather(op.Shape(first), [place.axis])
        before, after = np.ones(axis, np.int64), np.ones(length - axis - 1, np.int64)
        return op.Concat(*[before] * bool(axis), self._counts[node.scope], *[after] * bool(after.size), axis=0)

    def _measure(self, node: Node, x: Value) -> Iterator[_Edit]:
        """Make a Shape or Size answer as it did for one sample."""
        if x.shape is None:
            raise StuckError(node, f"the rank of {x.name!r} is not known")
        axis, fact = self._plan.places[x].axis, node.output.fact
        measured = range(len(x.shape))[node.attrs.get("start") : node.attrs.get("end")]
        if axis not in measured:
            return
        if fact.ints is not None:
            yield _Edit(node, None, np.array(fact.ints, np.int64).reshape(-1 if node.op == "Shape" else ()))
        elif node.op == "Size":
            yield _Edit(node, None, node.rebuilt(x) / op.Gather(self._factors(node, 1, 0), 0))
        else:
            yield _Edit(node, None, node.rebuilt(x) / self._factors(node, len(measured), measured.index(axis)))

    def _reshape(self, node: Node, x: Value) -> Iterator[_Edit]:
        old, place = self._plan.places[x], self._plan.places[node.output]
        source, axis, before, after = old.axis, place.axis, x.shape or (), node.output.shape or ()
        if old.offset(before) != place.offset(after):
            yield _Edit(node, None, self._moved(x, place, after))
            return
        if natural_axis(node, source) == axis:
            return
        given = node.inputs[1] if node.op == "Reshape" else None
        target = list(given.fact.values or ()) if given else []
        copies = [at for at, dim in enumerate(target) if dim == 0 and not node.attrs.get("allowzero")]
        is_copied = source == axis and before[source] == after[axis]
        copies_wrongly = source in copies and not is_copied
        if target and not copies_wrongly and (target[axis] == -1 or (axis in copies and is_copied)):
            return
        sizes = list(after if copies_wrongly or axis in copies or not target or is_static(after) else target)
        if is_static(sizes) and isinstance(self._size, int):
            new = np.array(sizes, np.int64) * self._factors(node, len(sizes), axis)
        elif is_static(sizes) and -1 not in sizes and product(after) != 0:
            new = np.array([*sizes[:axis], -1, *sizes[axis + 1 :]], np.int64)
        elif is_static(sizes) and is_copied and not node.attrs.get("allowzero"):
            new = np.array([*sizes[:axis], 0, *sizes[axis + 1 :]], np.int64)
        elif given and sizes == target and at_least(target[axis], 0):
            new = given * self._factors(node, len(sizes), axis)
        else:
            raise StuckError(node, "its sizes are dynamic, and cannot be restated; fix them with oh.set_input_shapes")
        yield _Edit(node, 1, new) if given else _Edit(node, None, op.Reshape(x, new))

    def _moved(self, x: Value, place: Place, shape: Shape) -> Any:
        """A static Reshape of `x` that puts the batch in its `place`, past other axes if need be."""
        batch = self._size if isinstance(self._size, int) else -1
        target = list(with_dim(shape, place.axis, -1 if batch == -1 else batch * shape[place.axis]))
        offset, total = self._plan.places[x].offset(x.shape or ()), product(shape)
        if offset == place.offset(shape):
            return op.Reshape(x, target)
        first, second = sorted([offset, place.offset(shape)], key=lowest)
        if exact_quotient(second, first) is None:  # the two places cut the elements in unrelated ways
            leading = op.Transpose(op.Reshape(x, [offset, batch, total // offset]), perm=[1, 0, 2])
            split, perm = op.Reshape(leading, [batch, place.offset(shape), total // place.offset(shape)]), [1, 0, 2]
        else:
            middle = [batch, second // first] if offset == first else [second // first, batch]
            split, perm = op.Reshape(x, [first, *middle, total // second]), [0, 2, 1, 3]
        return op.Reshape(op.Transpose(split, perm=perm), target)

    def _stretch(self, node: Node, position: int) -> Iterator[_Edit]:
        """Mend the sizes that an Expand or a Resize is given."""
        given, rank = node.inputs[position], node.output.rank or 0
        assert given
        sizes, axis = given.fact.values or (), self._plan.places[node.output].axis
        if given.shape == (0,):
            return
        if not sizes or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            if node.op == "Resize" and axis not in [each % rank for each in node.attrs.get("axes", range(rank))]:
                return
            raise StuckError(node, "the sizes that it is given are not known")
        axes = [each % rank for each in node.attrs.get("axes") or range(rank - len(sizes), rank)]
        if axis in axes and (node.op == "Resize" or sizes[axes.index(axis)] != 1):
            factors = self._factors(node, len(sizes), axes.index(axis))
            yield _Edit(node, position, (np.array(sizes, np.int64) if is_static(sizes) else given) * factors)
