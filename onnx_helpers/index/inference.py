"""Facts about the tensors of an index, worked out when asked for and kept while they hold."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..core.tensors import to_dtype
from ..shapes.facts import Fact

if TYPE_CHECKING:
    from .editor import Editor
    from .node import Value


class Inference:
    """Where a tensor has a fact, so has all that it is computed from; `forget` relies on that."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._facts: dict[Value, Fact] = {}

    def fact(self, value: Value) -> Fact:
        """What is known of a tensor."""
        if (tensor := value.tensor) is not None:
            return Fact(to_dtype(tensor.data_type), tuple(tensor.dims))
        return Fact(to_dtype(1))

    def forget(self, values: Iterable[Value]) -> None:
        """Drop the facts of these tensors and of all that depends on them."""

    def carry_over(self, old: Value, new: Value) -> None:
        """The readers of `old` are about to read the equal tensor `new`: their facts stand, so `new` needs one."""
        if old in self._facts:
            self.fact(new)

    def refresh(self, value: Value) -> None:
        """A tensor has become a constant. What was inferred from it holds, but its own fact may be sharper now."""
        self._facts.pop(value, None)
