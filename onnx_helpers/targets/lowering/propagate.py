"""Taking a whole graph to 4-D: each node is computed anew beside the old one, which then has no readers left."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress

from ...index.build import Build
from ...index.cleanup import remove_dead
from ...index.expression import Operand
from ...index.node import Node, Value
from ...index.replace import inherit, replace_all
from ...index.scope import Scope
from ...patterns.rule import Unmet, need
from ..faults import judged
from ..profile import Target, conditions
from .channels import wanted_channels
from .edges import entering, leaving
from .elementwise import ELEMENTWISE
from .indexing import INDEXING
from .layout import Layout
from .placement import Host, place
from .products import PRODUCTS
from .reductions import REDUCTIONS
from .reshaping import RESHAPING
from .slicing import SLICING
from .spatial import SPATIAL
from .moves import TRANSPOSE_COST
from .views import Handler, Held, Site, static_shape

HANDLERS: dict[str, Handler] = {**RESHAPING, **ELEMENTWISE, **PRODUCTS, **REDUCTIONS, **SLICING, **INDEXING, **SPATIAL}

_DEVICE_TYPES = ("float32", "float16")  # onnxruntime has no other Conv, so nothing else could be checked


def propagate(
    scope: Scope, target: Target, batch: int, host: Host, heads: Collection[Value]
) -> tuple[Host, dict[Node, str]]:
    """Lower all that the host does not take. Gives the host's nodes, and why each of the others was left as it was.

    `batch` is the first dimension of the real tensors. The `heads` come out in their own shapes.
    """
    nodes = scope.nodes
    site = Site(scope, target, batch, wanted_channels(nodes))
    hopeless = {node for node in nodes if _is_hopeless(node, target)}
    host = place(nodes, hopeless, host, tail=_final_joins(nodes))
    host.pre.update(_first_reshapes(nodes, host, site))
    reasons: dict[Node, str] = {}
    made: dict[Node, list[Node]] = {}
    for node in (node for node in nodes if node not in host.pre and node not in host.post):
        site.near, mark = node, len(scope.all_nodes)
        try:
            _lower(node, site)
            made[node] = scope.all_nodes[mark:]
        except Unmet as unmet:
            reasons[node] = str(unmet)
            _adopt(node, site)
    host.pre.update(site.entrances)
    _connect(site, made, host, heads)
    return Host(*({node for node in nodes if node.alive} for nodes in host)), reasons


def _is_hopeless(node: Node, target: Target) -> bool:
    """Whether the target refuses a node however its tensors lie."""
    found = judged(node, target)
    if node.op not in HANDLERS or (node.op in ELEMENTWISE and conditions(target, node.op) is None):
        return bool(found)
    tensors = [value for value in (*node.inputs, *node.outputs) if value and not value.is_const]
    is_odd = any(value.dtype is None or value.dtype.name not in _DEVICE_TYPES for value in tensors)
    return any(fault.key == "static" or is_odd for fault in found)


def _final_joins(nodes: Sequence[Node]) -> list[Node]:
    """The Concats that only pack flattened results. Apart, each of those has a quantisation scale of its own."""
    packing: set[Node] = set()
    for node in reversed(nodes):
        is_join = node.op == "Concat" and node.output.rank != 4
        if (is_join or node.op in RESHAPING) and packing.issuperset(node.output.readers):
            packing.add(node)
    return [node for node in packing if node.op == "Concat"]


def _first_reshapes(nodes: Sequence[Node], host: Host, site: Site) -> set[Node]:
    """The nodes that only reshape what the host has. It must lay that out anyway, unless it is a feature map."""
    found = set(host.pre)
    for node in nodes:
        if node.op in RESHAPING and node not in host.post and (x := node.input(0)):
            is_map = x.rank == 4 and site.channels.get(x, -3) == -3
            is_ready = all(not value.producer or value.producer in found for value in node.reads)
            if is_ready and not is_map:
                found.add(node)
    return found


def _lower(node: Node, site: Site) -> None:
    need(node.op in HANDLERS, "")
    for value in filter(None, node.outputs):
        need(all(static_shape(value)), "a tensor is empty")
        is_float = value.dtype is not None and value.dtype.name in _DEVICE_TYPES
        need(
            is_float or (value.dtype is not None and (node.op in ELEMENTWISE or node.op in RESHAPING)),
            f"it works on {value.dtype}",
        )
    need(node.op == "Concat" or all(static_shape(node.input(0))), "a tensor is empty")
    results = HANDLERS[node.op](node, site)
    for value, held in zip(node.outputs, [results] if isinstance(results, Held) else results, strict=False):
        if value:
            site.held[value] = held


def _adopt(node: Node, site: Site) -> None:
    """What a node that stays in place computes comes back in row-major order, which takes at most a Reshape."""
    for value in filter(None, node.outputs):
        with suppress(Unmet):
            shape = static_shape(value)
            if all(shape) and value.dtype is not None:
                layout = Layout.plain(shape, site.batch_in(shape))
                site.held[value] = site.hold(entering(value, shape, layout), layout, shape)


def _connect(site: Site, made: dict[Node, list[Node]], host: Host, heads: Collection[Value]) -> None:
    """Have the nodes that stay, and the outputs, take what they need from the real tensors. Names are handed on."""
    scope, fresh = site.scope, {node for nodes in made.values() for node in nodes}
    lowered = [value for node in made for value in node.outputs if value]
    exits: dict[Value, Operand] = {}
    builder = Build(scope)
    for value in lowered:
        readers = [reader for reader in value.readers if reader not in made]
        if readers or value.is_kept:
            site.near = value.producer
            on_device = value in heads or any(each not in host.post or each in fresh for each in readers)
            real, layout = _exit(site[value], on_device=on_device)
            mark = len(builder.nodes)
            exits[value] = builder.value(leaving(real, layout, site[value].shape))
            host.post.update(() if on_device else builder.nodes[mark:])
    names = _names(site, [value for value in lowered if value not in exits], exits)
    if exits:
        replace_all(exits, builder)
    remove_dead(scope)
    for node, nodes in made.items():
        inherit(nodes[::-1], [node])
    for real, name in names.items():
        if real.producer and real.producer in fresh and not real.is_kept:
            scope.rename(real, name if not (scope.get(name) or real).is_defined else scope.editor.names.fresh(name))


def _exit(held: Held, *, on_device: bool) -> tuple[Value, Layout]:
    """The real tensor from which a tensor is put together again. The device does it where that is little trouble."""
    first = held.layouts[0]
    plain = Layout.plain(held.shape, first.n)
    is_easy = len(held.shape) == 4 and held.cost(plain) < TRANSPOSE_COST * math.prod(held.shape)
    layout = plain if on_device or is_easy else first
    return held.real(layout), layout


def _names(site: Site, inner: list[Value], exits: Collection[Value]) -> dict[Value, str]:
    """A real tensor takes the name of the tensor that it is, or else of the one that the host makes from it."""
    names = {view.real: f"{value.name}_4d" for value in exits for view in site[value].views}
    for value in inner:
        held = site[value]
        if len(held.shape) == 4:
            names.update((view.real, value.name) for view in held.views if view.layout == Layout.natural(held.shape))
    return names
