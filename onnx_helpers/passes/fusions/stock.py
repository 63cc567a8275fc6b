"""The fusions that `simplify` applies."""

from ...patterns.rule import Rule

FUSIONS: list[Rule] = []
