"""`oh.simplify`: every pass and stock rule, in turn, until none changes anything."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from ..core.errors import UnsupportedError, not_found
from ..core.limits import MAX_REWRITES_PER_NODE
from ..graph.access import Model, editing
from ..index.cleanup import remove_dead
from ..index.node import Value
from ..index.scope import Scope
from ..patterns.driver import Refusal, apply_rules
from ..patterns.rule import Rule
from .catalog import rules
from .control_flow import inline_ifs, inline_loops
from .dead_code import remove_unused_outputs
from .declarations import remove_stale_value_info
from .duplicates import Merger
from .fold import Folder, lift_constants
from .fusions.stock import FUSIONS
from .rules.stock import PASSES, RULES
from .sequences import unpack_sequences
from .shape_arithmetic import rebuild_shape_arithmetic
from .simplify_report import SimplifyReport, near_misses
from .symbolic import SYMBOLIC

Step = tuple[str, Callable[[], int]]


def simplify(
    model: Model,
    *,
    input_shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    opset: int | None = None,
    keep: Iterable[str] = (),
    skip: Iterable[str] = (),
) -> SimplifyReport:
    """Fold, merge, fuse and remove what can be, in bodies too, so that the model computes the same with less.

    `input_shapes` fixes inputs' dimensions first. `opset` raises the opset, which lets more fuse. `keep` names
    tensors that must survive, and `skip` names rules and passes to leave out, as the report calls them.

    >>> model = oh.sample_model()
    >>> report = oh.simplify(model)
    >>> report.nodes_after < report.nodes_before, bool(oh.compare(oh.sample_model(), model))
    (True, True)
    """
    with editing(model) as scope:
        simplifier = _Simplifier(scope, _listed(skip), None)
        pinned = _pin(scope, _listed(keep))
        if input_shapes:
            from ..graph.shapes import fix_input_shapes

            fix_input_shapes(scope, input_shapes)
        if opset is not None:
            from .opsets.convert import convert_opset

            simplifier.inline_functions()
            convert_opset(scope, opset)
        report = simplifier.run()
        for value in pinned:
            value.pinned = False
    return report


def simplify_scope(scope: Scope, *, skip: Collection[str] = (), budget: float | None = None) -> SimplifyReport:
    """`simplify` inside a block of edits. `budget` is the bytes that folding may add; `math.inf` lifts it."""
    return _Simplifier(scope, skip, budget).run()


def _listed(names: Iterable[str | Rule]) -> list[str]:
    return [names] if isinstance(names, str) else [each.name if isinstance(each, Rule) else each for each in names]


def _pin(scope: Scope, names: list[str]) -> list[Value]:
    """Returns what was not pinned before. A tensor in a body survives only if the body does."""
    values = []
    for name in names:
        found = [value for each in scope.walk() if (value := each.values.get(name)) and value.is_defined]
        for value in found or [scope[name]]:
            values.append(value)
            while value.scope.owner:
                value = value.scope.owner.output
                values.append(value)
    fresh = [value for value in values if not value.pinned]
    for value in fresh:
        value.pinned = True
    return fresh


def _count(scope: Scope) -> int:
    return sum(node.op != "Constant" for each in scope.walk() for node in each.unsorted_nodes)


def _forget_unknowns(scope: Scope) -> bool:
    """What was unknown in the graph as it was may be known in the graph as it is, and a second run would see that."""
    outputs = (node.output for each in scope.walk() for node in each.unsorted_nodes)
    unresolved = [value for value in outputs if not value.fact.is_resolved]
    scope.editor.inference.forget(unresolved)
    return bool(unresolved)


class _Simplifier:
    def __init__(self, scope: Scope, skip: Collection[str], budget: float | None) -> None:
        self._scope = scope
        self._skip = set(skip)
        self._before = _count(scope)
        self._fired: Counter[str] = Counter()
        self._refused: list[Refusal] = []
        self._folder = Folder(scope, budget, keep_names=False)
        merger = Merger(scope)
        self._tidying: list[Step] = [
            ("fold_constants", self._folder.run),
            *self._steps([inline_ifs, inline_loops, unpack_sequences, remove_unused_outputs]),
            ("remove_duplicates", lambda: merger.merge_constants() + merger.merge_nodes()),
            ("", partial(self._rewrite, SYMBOLIC)),
            *self._steps([rebuild_shape_arithmetic]),
        ]
        self._passes = self._steps(PASSES)
        known = [*(name for name, _ in self._tidying + self._passes), *(rule.name for rule in rules)]
        known += ["inline_functions", "remove_dead"]
        for name in skip:
            if name not in known:
                raise not_found("rule or pass", name, known)

    def _steps(self, passes: Iterable[Callable[[Scope], int]]) -> list[Step]:
        return [(each.__name__, partial(each, self._scope)) for each in passes]

    def run(self) -> SimplifyReport:
        self.inline_functions()
        self._do(("remove_dead", partial(remove_dead, self._scope)))
        self._settle(self._tidying)
        self._rewrite(FUSIONS)  # before algebra takes their patterns apart
        steps = [("", partial(self._rewrite, [*FUSIONS, *RULES])), *self._tidying, *self._passes]
        self._settle(steps)
        while _forget_unknowns(self._scope) and self._settle(steps):
            pass
        self._do(("remove_dead", partial(remove_dead, self._scope)))
        if "fold_constants" not in self._skip:
            lift_constants(self._scope)
        remove_stale_value_info(self._scope)
        refused = [each for each in self._refused if each.node.alive and _is_worth_telling(each)]
        fired = dict((+self._fired).most_common())
        return SimplifyReport(self._before, _count(self._scope), fired, near_misses(refused, self._folder.too_large))

    def inline_functions(self) -> None:
        if self._scope.editor.model.functions:
            from .functions import inline_calls

            self._do(("inline_functions", lambda: inline_calls(self._scope).total()))

    def _do(self, step: Step) -> int:
        name, function = step
        changes = 0 if name in self._skip else function()
        if name:
            self._fired[name] += changes
        return changes

    def _settle(self, steps: list[Step]) -> bool:
        """Go round the steps until each has run since the last change. Says whether there was one."""
        quiet = 0
        for turn in range(len(steps) * (self._before + 1) * MAX_REWRITES_PER_NODE):
            quiet = 0 if self._do(steps[turn % len(steps)]) else quiet + 1
            if quiet == len(steps):
                return turn >= quiet
        busiest = " and ".join(repr(name) for name, _ in self._fired.most_common(2))
        raise UnsupportedError(f"simplifying does not end, as {busiest} keep firing; name one of them in skip")

    def _rewrite(self, chosen: Iterable[Rule]) -> int:
        outcome = apply_rules(self._scope, [rule for rule in chosen if rule.name not in self._skip])
        self._fired += outcome.fired
        if chosen is not SYMBOLIC:
            self._refused = outcome.refused
        return outcome.fired.total()


def _is_worth_telling(refusal: Refusal) -> bool:
    """Most refusals only say that an everyday node is not a special case."""
    return refusal.rule in FUSIONS or refusal.kind in ("outside", "opset")
