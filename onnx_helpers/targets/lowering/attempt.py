"""One go at a prepared model: replace operators, propagate layouts, and share the nodes out."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...index.costs import multiply_accumulates
from ...index.expression import op
from ...index.node import Node, Value
from ...index.order import downstream
from ...index.replace import replace
from ...index.scope import Scope
from ...passes.fold import Folder
from ...passes.rules.linear import fold_output_shift
from ...patterns.driver import apply_rules
from ...patterns.rule import Rule
from ...surgery.split import working_nodes
from ..faults import Fault, judged
from ..profile import Target
from ..segments import pieces
from .heads.cut import cut_heads
from .masks import masks_to_arithmetic
from .placement import Host, place
from .propagate import propagate
from .replacements.apply import LAYOUT_FAULTS, replace_refused
from .replacements.catalog import REPLACEMENTS


class Job(NamedTuple):
    """What the caller asked for."""

    target: Target
    heads: str | None
    rules: Sequence[Rule]
    approximations: Sequence[Rule]


class Attempt:
    """Lowers a graph in place. `batch` is the first dimension on the device; None leaves all layouts as they are."""

    def __init__(self, scope: Scope, job: Job, batch: int | None) -> None:
        self.scope = scope
        self.fired: Counter[str] = Counter()
        self.reasons: dict[Node, str] = {}
        self._job = job
        self._work = sum(map(multiply_accumulates, scope.nodes))
        self.heads = _named(cut_heads(scope, job.heads)) if job.heads else []
        self.host = Host(set(), downstream(self.heads))
        self._rewrite(batch)
        nodes = working_nodes(scope)
        self.faults = {
            node: found for node in nodes if self._is_for_device(node) and (found := judged(node, job.target))
        }
        self.host = place(nodes, self.faults, self.host)
        self.device = [node for node in nodes if self._is_for_device(node)]
        if not self.device:  # nothing can be gained, and a device model there must be
            self.host, self.device = Host(set(), set()), nodes
        self.refused = [node for node in scope.nodes if self._is_for_device(node) and judged(node, job.target)]

    def _is_for_device(self, node: Node) -> bool:
        return node not in self.host.pre and node not in self.host.post

    def _rewrite(self, batch: int | None) -> None:
        scope, (target, _, own, approximations) = self.scope, self._job
        rules = (*own, *REPLACEMENTS, *approximations)
        if batch is not None:
            self._replace(own)
            self._replace(rules, before_layouts=True)
        self.fired += masks_to_arithmetic(scope, target)
        if batch is None:
            self._replace(rules)
            return
        self._propagate(batch)
        if self._replace(rules, before_layouts=True) or self.reasons and self._replace(own):  # some apply only in 4-D
            self._propagate(batch)
        apply_rules(scope, [fold_output_shift], where=self._is_for_device)
        self._replace(rules)

    def _replace(self, rules: Sequence[Rule], *, before_layouts: bool = False) -> bool:
        def is_excused(node: Node, fault: Fault) -> bool:
            return not self._is_for_device(node) or (before_layouts and LAYOUT_FAULTS(node, fault))

        fired = replace_refused(self.scope, self._job.target, rules, is_excused) if rules else Counter()
        self.fired += fired
        return bool(fired)

    def _propagate(self, batch: int) -> None:
        Folder(self.scope, math.inf).run()
        self.host, self.reasons = propagate(self.scope, self._job.target, batch, self.host, self.heads)

    @property
    def shortfall(self) -> tuple[float, int, int, int]:
        """How far it is from the goal, weightiest first: work that the device does not do, segments, findings."""
        missed = sum(map(multiply_accumulates, (*self.host.pre, *self.host.post, *self.refused)))
        runs = set(self.device).difference(self.refused)
        segments = sum(piece.on_device for piece in pieces(self.scope, runs.__contains__))
        return round(missed / max(self._work, 1), 2), abs(segments - 1), len(self.refused), len(self.reasons)


def _named(heads: dict[str, Value]) -> list[Value]:
    """The heads under their contract's names, as far as the model's own inputs and outputs leave those free."""
    named = []
    for name, value in heads.items():
        scope, rival = value.scope, value.scope.get(name)
        if value.is_kept and value.name != name:  # the host hands it on under its old name
            (value,) = replace(value, op.Identity(value)).producer.reads  # type: ignore[union-attr]
        if rival and rival is not value and not (rival.is_kept or rival.is_input):
            scope.rename(rival, scope.editor.names.fresh(name))
        if not scope.get(name):
            scope.rename(value, name)
        value.pinned = True
        named.append(value)
    return named
