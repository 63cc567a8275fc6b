"""Following the batch through a graph that has batch 1, without changing it.

A tensor either holds the batch, or has the value that it had in a single run. Sizes are no exception: a Shape node
is made to answer as before, so that nothing computed from it needs following.
"""

from typing import NamedTuple

from ..core.errors import UnsupportedError
from ..core.schemas import BROADCASTING, RESHAPES
from ..index.node import Node, Value
from ..index.scope import Scope
from ..shapes.dims import Dim, exact_quotient, is_static, product
from ..shapes.facts import Shape
from .batch_axes import BROADCASTS, RECURRENT, ROUTERS, UnknownError, setting

_STEPS_PER_NODE = 200  # bounds the search


class Place(NamedTuple):
    """Where a tensor holds the batch: its `axis` is made of [outer, batch, the rest]."""

    axis: int
    outer: Dim = 1
    chosen_at: Node | None = None
    """The last node upstream that could have put it elsewhere, since a 1 fits between any two axes."""

    def offset(self, shape: Shape) -> Dim:
        """The product of all that lies before the batch, which a Reshape cannot change."""
        return product(shape[: self.axis]) * self.outer


class StuckError(UnsupportedError):
    """The batch cannot pass a node."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(
            f"the batch cannot pass {node.op} {node.name!r}: {reason}. "
            "Cut the model before it with oh.extract, or say which inputs hold the batch with axes="
        )
        self.node = node


class Plan:
    """The `places` of the batch, and for each node the inputs without one that must be `repeated` to meet it."""

    def __init__(self, scope: Scope, inputs: dict[Value, int]) -> None:
        self.places = {value: Place(axis) for value, axis in inputs.items()}
        self.repeated: dict[Node, list[tuple[int, int]]] = {}  # the position and axis of each
        self.lifted: dict[Node, list[int]] = {}  # inputs that lack the axis on which the others hold the batch
        self._attempts: dict[Node, int] = {}
        self._options: dict[Node, int] = {}
        self._steps_left = _STEPS_PER_NODE * sum(len(each.all_nodes) for each in scope.walk())
        self._follow(scope)

    def _follow(self, scope: Scope) -> None:
        """Go through the nodes, and when stuck go back to the last choice that had a part in it."""
        nodes = scope.nodes
        positions = {node: position for position, node in enumerate(nodes)}
        at, furthest = 0, None
        while at < len(nodes):
            try:
                self._step(nodes[at])
                at += 1
            except StuckError as error:
                if furthest is None or at > furthest[0]:
                    furthest = at, error
                touched = [*nodes[at].reads, *nodes[at].outputs]
                choices = [self.places[value].chosen_at for value in touched if value in self.places]
                retries = [positions[node] for node in choices if node in positions and self._has_other_option(node)]
                if not retries or self._steps_left < 0:
                    raise furthest[1] from None
                for node in nodes[max(retries) + 1 : at + 1]:
                    self._attempts.pop(node, None)
                at = max(retries)
                self._attempts[nodes[at]] = self._attempts.get(nodes[at], 0) + 1

    def _has_other_option(self, node: Node) -> bool:
        return self._attempts.get(node, 0) + 1 < self._options[node]

    def _step(self, node: Node) -> None:
        self._steps_left -= 1
        self.repeated.pop(node, None)
        self.lifted.pop(node, None)
        self._put(node.outputs, [])
        found: list[Place | None] = []
        if node.op not in ("Shape", "Size") and any(value in self.places for value in node.reads):
            try:
                found = self._through(node)
            except UnknownError as error:
                raise StuckError(node, str(error)) from None
        self._put(node.outputs, found)
        for value, place in zip(node.outputs, found, strict=False):
            if value and place and place.outer != 1 and node.scope.editor.main in value.exits:
                raise StuckError(node, f"the samples would be interleaved in the output {value.name!r}")

    def _put(self, values: list[Value | None] | list[Value], places: list[Place | None]) -> None:
        for value, place in zip(values, [*places, *[None] * len(values)], strict=False):
            if value and place:
                self.places[value] = place
            elif value:
                self.places.pop(value, None)

    def _through(self, node: Node) -> list[Place | None]:
        if node.op in RESHAPES:
            return [self._reshaped(node)]
        if node.op == "If":
            return self._branched(node)
        if node.op in ("Loop", "Scan"):
            return self._looped(node)
        if node.op == "Gather" and self.gathers_within_samples(node):
            return [Place(0)]
        if node.op == "CastLike" and node.inputs[0] not in self.places:
            return []
        if node.op == "DynamicQuantizeLinear":
            raise StuckError(node, "it would take one range from all the samples")
        if node.op not in ROUTERS:
            advice = "; if it is a local function, call oh.inline_functions first" if "." in node.op else ""
            raise StuckError(node, f"it is not known whether this operator keeps samples apart{advice}")
        place = self._routed(node)
        first = place._replace(axis=2) if node.op in RECURRENT and place.axis else place
        return [first, *[place] * len(node.outputs)]

    def gathers_within_samples(self, node: Node) -> bool:
        """Whether a Gather picks from a first axis that has the batch folded into it, as from a flattened mask."""
        data, indices = node.inputs
        if not data or not indices or indices in self.places or self.places[data][:2] != (0, 1):
            return False
        size, *rest = _shape(data)
        return (
            node.param("axis") % (1 + len(rest)) == 0 and size != 1 and is_static(rest) and _shape(indices)[:1] == (1,)
        )

    def _routed(self, node: Node) -> Place:
        routes = ROUTERS[node.op](node)
        arrivals: dict[int, tuple[Place, Dim]] = {}
        for position, value in enumerate(node.inputs[:1] if node.op == "CastLike" else node.inputs):
            if value and (place := self.places.get(value)):
                route = routes[position] if position < len(routes) else ()
                if place.axis >= len(route) or (axis := route[place.axis]) is None:
                    raise StuckError(node, f"it would mix the samples on axis {place.axis} of {value.name!r}")
                arrivals[position] = place._replace(axis=axis), _shape(value)[place.axis]
        place, size = min(arrivals.values(), key=lambda arrival: arrival[0].axis)
        for position, (value, route) in enumerate(zip(node.inputs, routes, strict=False)):
            if value and position not in arrivals and place.axis in route:
                axis = route.index(place.axis)
                if _shape(value)[axis] == 1 and node.op in BROADCASTS:
                    continue
                if _shape(value)[axis] != size or place.outer != 1:
                    raise StuckError(node, f"{value.name!r} varies along the axis that holds the samples")
                self.repeated.setdefault(node, []).append((position, axis))
            elif value and position in arrivals:
                other, length = arrivals[position]
                if (other[:2], length) == (place[:2], size):
                    continue
                if node.op not in BROADCASTING or size != 1 or place.axis in route or not is_static(value.shape):
                    raise StuckError(node, "its inputs hold the samples in different places, so it would mix them")
                self.lifted.setdefault(node, []).append(position)
        return place

    def _reshaped(self, node: Node) -> Place:
        x = node.inputs[0]
        if x is None or any(value in self.places for value in node.inputs[1:]):
            raise StuckError(node, "the shape that it gives depends on the sample")
        place, shape = self.places[x], _shape(node.output)
        before = place.offset(_shape(x))
        options = []
        for axis, size in enumerate(shape):
            outer = exact_quotient(before, product(shape[:axis]))
            if outer is not None and exact_quotient(size, outer) is not None:
                options.append(Place(axis, outer, node))
        natural = natural_axis(node, place.axis)
        likely = place.axis if natural is None else natural
        options.sort(key=lambda option: (shape[option.axis] != 1, option.axis != likely, option.outer != 1))
        can_move = is_static((*_shape(x), *shape)) and 0 not in shape
        if can_move:  # at batch 1 a Transpose that moves only the batch is a Reshape, and simplifiers make it one
            moves = [Place(axis, 1, node) for axis in range(len(shape))]
            options += sorted((move for move in moves if move not in options), key=lambda move: shape[move.axis] != 1)
        if not options:
            raise StuckError(node, "no axis of its result can hold the samples whole")
        self._options[node] = len(options)
        chosen = options[min(self._attempts.get(node, 0), len(options) - 1)]
        return chosen if can_move or self._has_other_option(node) else chosen._replace(chosen_at=place.chosen_at)

    def _branched(self, node: Node) -> list[Place | None]:
        if node.inputs[0] in self.places:
            raise StuckError(node, "each sample could take another branch")
        first, second = (self._body_results(body, []) for body in node.bodies)
        if not _agree(first, second):
            raise StuckError(node, "its branches hold the samples in different places")
        return first

    def _looped(self, node: Node) -> list[Place | None]:
        given = [self.places.get(value) if value else None for value in node.inputs]
        if node.op == "Loop":
            results = self._body_results(node.bodies[0], given)
            if any(given[:2]) or results[0]:
                raise StuckError(node, "each sample could take another number of iterations")
            states, results, stacking = given[2:], results[1:], [0] * len(results)
        else:
            states = given[: len(given) - node.attrs["num_scan_inputs"]]
            axes = node.attrs.get("scan_input_axes") or [0] * len(given)
            scanned = zip(node.inputs[len(states) :], axes, strict=False)
            slices = [self._sliced(node, value, axis) for value, axis in scanned if value]
            results = self._body_results(node.bodies[0], states + slices)
            stacking = node.attrs.get("scan_output_axes") or [0] * len(results)
        if not _agree(states, results[: len(states)]):
            raise StuckError(node, "a carried tensor holds the samples in another place after an iteration")
        stacked = zip(results[len(states) :], stacking, node.outputs[len(states) :], strict=False)
        return states + [
            place._replace(axis=place.axis + (axis % len(_shape(value)) <= place.axis)) if place and value else None
            for place, axis, value in stacked
        ]

    def _sliced(self, node: Node, value: Value, axis: int) -> Place | None:
        if (place := self.places.get(value)) is None:
            return None
        axis %= len(_shape(value))
        if axis == place.axis:
            raise StuckError(node, f"it would scan through the samples of {value.name!r}")
        return place._replace(axis=place.axis - (axis < place.axis))

    def _body_results(self, body: Scope, given: list[Place | None]) -> list[Place | None]:
        self._put(body.inputs, given)
        self._follow(body)
        return [self.places.get(value) for value in body.outputs]


def natural_axis(node: Node, axis: int) -> int | None:
    """Where a Squeeze, Unsqueeze or Flatten puts an axis of its input if it is left as it is."""
    if node.op == "Reshape" or node.inputs[0] is None:
        return None
    before, after = len(_shape(node.inputs[0])), len(_shape(node.output))
    if node.op == "Flatten":
        return int(axis >= len(range(before)[: node.param("axis")]))
    named = {each % max(before, after) for each in setting(node, "axes") or ()}
    others = [each for each in range(max(before, after)) if each not in named]
    if node.op == "Unsqueeze":
        return others[axis]
    return others.index(axis) if named and axis in others else None


def _shape(value: Value) -> Shape:
    if value.shape is None:
        raise UnknownError(f"the rank of {value.name!r} is not known")
    return value.shape


def _agree(a: list[Place | None], b: list[Place | None]) -> bool:
    return [place and place[:2] for place in a] == [place and place[:2] for place in b]
