"""The rules and passes that `simplify` runs."""

from collections.abc import Callable

from ...index.scope import Scope
from ...patterns.rule import Rule
from . import arithmetic, casts, linear, logic, noops, padding, reshapes, transposes

_FAMILIES = (noops, casts, padding, linear, arithmetic, transposes, reshapes, logic)

RULES: tuple[Rule, ...] = tuple(
    each for family in _FAMILIES for each in vars(family).values() if isinstance(each, Rule)
)
"""In the order in which they are tried: by family, and within one as its file has them."""

PASSES: tuple[Callable[[Scope], int], ...] = ()
"""Rewrites with several roots. Each covers bodies too, and returns how many changes it made."""
