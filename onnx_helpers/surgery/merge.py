"""`oh.merge`: joining models by tensor name."""

import json
from collections.abc import Iterable, Sequence
from typing import overload

from onnx import ModelProto

from ..core.errors import UsageError
from ..graph.access import Model, Path, Source, as_graph, copied, same_kind, stored
from ..graph.graph import Graph
from ..index.fields import arrange
from ..storage.model import StoredModel
from .extract import shell
from .joining import Joiner
from .split import WHOLE_KEY


@overload
def merge(parts: Iterable[ModelProto]) -> ModelProto: ...
@overload
def merge(parts: Iterable[Graph | Path]) -> Graph: ...
def merge(parts: Iterable[Source]) -> Model:
    """One model from several. An input reads the output of that name; inputs that share a name become one.

    The outputs are those that no other part reads; parts that `oh.split` made get the whole's interface back.
    Other names that clash get a suffix, equal constants of one name are kept once, and older opsets are raised.

    >>> whole = oh.merge(oh.split(oh.sample_model(), parts=3))
    >>> bool(oh.compare(oh.sample_model(), whole, exact=True))
    True
    """
    if isinstance(parts, str) or not isinstance(parts, Iterable) or not (sources := list(parts)):
        raise UsageError("merge takes a list of models, such as oh.merge([first, second])")
    graphs = in_order([copied(source) for source in sources])
    joiner = joiner_for(graphs)
    offered: dict[str, list[str]] = {}  # the present names of the outputs that had this name
    read: set[str] = set()
    for graph in graphs:
        links = {name: _only_source(name, offered[name], read) for name in graph.inputs if name in offered}
        outputs, passed = graph.outputs, set(graph.inputs)
        read.update(links.values())
        renamed = joiner.add(graph, links)
        for name in outputs:
            if name in passed:
                read.discard(renamed.get(name, name))
            else:
                offered.setdefault(name, []).append(renamed.get(name, name))
    joiner.close(read)
    return same_kind(sources[0], as_graph(joiner.stored))


def joiner_for(graphs: Sequence[Graph]) -> "_Merger":
    """An empty model to add these to, in which the names of their inputs and outputs are spoken for."""
    empty = StoredModel(shell(stored(graphs[0]).proto), lazy=True)
    del empty.proto.opset_import[:], empty.proto.metadata_props[:]
    if opset := max(graph.opset for graph in graphs):
        empty.proto.opset_import.add(domain="", version=opset)
    return _Merger(empty, reserved={name for graph in graphs for name in (*graph.inputs, *graph.outputs)})


class _Merger(Joiner):
    def close(self, read: set[str]) -> None:
        """Drop the outputs that were read, bar those that the whole had before it was split."""
        model, graph = self.stored.proto, self.stored.proto.graph
        notes = [entry for entry in model.metadata_props if entry.key == WHOLE_KEY]
        whole: list[list[str]] = json.loads(notes[-1].value) if notes else [[], []]
        inputs, outputs = whole
        arrange(model.metadata_props, drop=notes)
        self.drop_outputs(read - set(outputs))
        for field, names in ((graph.input, inputs), (graph.output, outputs)):
            by_name = {declared.name: declared for declared in field}
            arrange(field, [by_name[name] for name in names if name in by_name])


def in_order(graphs: list[Graph]) -> list[Graph]:
    """Each part after those that it reads from. Where two read from each other, the order given decides."""
    makes = {graph: set(graph.outputs) - set(graph.inputs) for graph in graphs}
    takes = {graph: set(graph.inputs) for graph in graphs}
    ordered: list[Graph] = []
    while graphs:
        made = {name for graph in graphs for name in makes[graph]}
        ordered.append(next((graph for graph in graphs if not takes[graph] & made), graphs[0]))
        graphs.remove(ordered[-1])
        for graph in graphs:
            takes[graph] -= makes[ordered[-1]]
    return ordered


def _only_source(name: str, candidates: list[str], read: set[str]) -> str:
    unread = [candidate for candidate in candidates if candidate not in read]
    if len(unread) > 1:
        raise UsageError(f"{len(unread)} parts have an output {name!r}, which another reads; rename all but one")
    return (unread or candidates)[-1]
