"""What is known about a tensor without running the model."""

from dataclasses import dataclass
from typing import TypeAlias

from ..core.tensors import DType

Dim: TypeAlias = int


@dataclass(frozen=True, slots=True)
class Fact:
    """A tensor's dtype and shape; None where unknown."""

    dtype: DType | None = None
    shape: tuple[Dim, ...] | None = None
    values: tuple[Dim, ...] | None = None

    def declared_shape(self) -> list[int | str | None] | None:
        """The shape as a model declares it: a size, a name or expression, or None for each dimension."""
        return None if self.shape is None else list(self.shape)
