"""What `oh.simplify` did, and what it nearly did."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..core.report import Report, Table
from ..core.text import counted
from ..patterns.driver import Refusal

_ROWS_SHOWN = 20


@dataclass
class NearMiss:
    """The `nodes` at which a rule's pattern held, and the `reason` that it was not applied at the first of them."""

    rule: str
    nodes: list[str]
    reason: str


@dataclass(repr=False)
class SimplifyReport(Report):
    """Node counts (through bodies, without Constant), how often each rule or pass `fired`, and the `near_misses`.

    Truthy when anything fired.
    """

    _kind = "simplify"
    nodes_before: int
    nodes_after: int
    fired: dict[str, int]
    near_misses: list[NearMiss]

    def __bool__(self) -> bool:
        return bool(self.fired)

    def _headline(self) -> str:
        return f"{counted(self.nodes_before, 'node')} -> {self.nodes_after:,}"

    def _tables(self) -> Iterable[Table]:
        yield Table("", ("rule", "fired"), list(self.fired.items()))
        rows = [(miss.rule, len(miss.nodes), miss.nodes[0], miss.reason) for miss in self.near_misses[:_ROWS_SHOWN]]
        more = f" (the first {_ROWS_SHOWN}; see near_misses)" if len(self.near_misses) > _ROWS_SHOWN else ""
        yield Table(f"Nearly done{more}", ("rule", "places", "first at", "what stopped it"), rows)


def near_misses(refusals: Iterable[Refusal], too_large: dict[str, int]) -> list[NearMiss]:
    """Refusals with those of one cause together, and first the ones that another opset would mend."""
    found: dict[tuple[str, ...], NearMiss] = {}
    for refusal in sorted(refusals, key=lambda each: each.kind != "opset"):
        rule, reason = refusal.rule, refusal.reason
        if refusal.kind == "opset":
            reason = f"it is spelled out, and {reason}; pass opset={rule.since}"
        cause = (rule.name, *reason.split("'")[::2])  # without the names
        found.setdefault(cause, NearMiss(rule.name, [], reason)).nodes.append(refusal.node.name)
    misses = list(found.values())
    if too_large:
        reason = f"the file would grow by {counted(sum(too_large.values()), 'byte')}"
        misses.append(NearMiss("fold_constants", list(too_large), reason))
    return misses
