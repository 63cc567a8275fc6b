"""A parsed pattern."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any


class Term:
    """A part of a pattern. `span` is where it stands in the text."""

    span = (0, 0)
    parts: Sequence[Term] = ()

    def walk(self) -> Iterator[Term]:
        """This term and all inside it."""
        yield self
        for part in self.parts:
            yield from part.walk()


class Name(Term):
    """Any tensor or setting, the same one wherever the name recurs. `_` binds nothing."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_const = False
        self.is_optional = False


class Literal(Term):
    """A constant that holds this number everywhere, or a setting with this value."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Call(Term):
    """An output of a node."""

    def __init__(self, ops: Sequence[str], inputs: Sequence[Term]) -> None:
        self.ops = frozenset(ops)
        self.parts = inputs
        self.rest: Name | None = None
        self.settings: dict[str, Name | Literal] = {}
        self.output = 0
        self.is_chain = False  # `a * b * c`, however the graph groups it
        self.is_named = False  # the rule sees the node, so it answers for the attributes
        self.is_shared = False  # it may have readers outside the match

    def walk(self) -> Iterator[Term]:
        yield from super().walk()
        yield from self.settings.values()
        if self.rest:
            yield self.rest


class Either(Term):
    """`a | b`."""

    def __init__(self, options: Sequence[Term]) -> None:
        self.parts = options


class Named(Term):
    """`name := term`."""

    def __init__(self, name: Name, term: Term) -> None:
        self.name = name
        self.parts = (term,)

    def walk(self) -> Iterator[Term]:
        yield from super().walk()
        yield self.name


def tops(term: Term) -> list[Term]:
    """The terms that can stand at the top of this one."""
    return [top for part in term.parts for top in tops(part)] if isinstance(term, Either | Named) else [term]


def size(term: Term) -> int:
    """The most nodes that a match can hold."""
    inner = [size(part) for part in term.parts]
    if isinstance(term, Call):
        return sum(inner) + (len(inner) - 1 if term.is_chain else 1)
    return max(inner, default=0)
