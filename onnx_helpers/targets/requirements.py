"""What a condition asks of the values that a node gives."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Requirement(NamedTuple):
    """A test for each value of a list. A tuple among `among` or `never` stands for the whole list."""

    among: tuple[Any, ...] | None = None
    never: tuple[Any, ...] = ()
    min: float | None = None
    max: float | None = None
    multiple_of: float | None = None

    def accepts(self, values: Sequence[Any]) -> bool:
        """Whether all of `values` pass. Text is compared without regard to case."""
        whole = tuple(value.lower() if isinstance(value, str) else value for value in values)
        if _has(self.never, whole):
            return False
        return _has(self.among or (), whole) or all(map(self._accepts_one, whole))

    def _accepts_one(self, value: Any) -> bool:
        if (self.among is not None and not _has(self.among, value)) or _has(self.never, value):
            return False
        if self.min is None and self.max is None and self.multiple_of is None:
            return True
        return (
            isinstance(value, int | float)
            and (self.min is None or value >= self.min)
            and (self.max is None or value <= self.max)
            and (self.multiple_of is None or value % self.multiple_of == 0)
        )

    def for_rank(self, rank: int) -> "Requirement":
        """This requirement on axes, with the negative ones counted from the end."""

        def positive(axis: Any) -> Any:
            if isinstance(axis, tuple):
                return tuple(map(positive, axis))
            return axis + rank if isinstance(axis, int) and axis < 0 else axis

        return Requirement(*map(positive, self))

    def __str__(self) -> str:
        parts = [] if self.among is None else [_either(self.among) or "absent"]
        bounds = {"at least": self.min, "at most": self.max, "a multiple of": self.multiple_of}
        parts += [f"{words} {shown(bound)}" for words, bound in bounds.items() if bound not in (None, -math.inf)]
        parts += [f"other than {_either(self.never)}"] if self.never else []
        return " and ".join(parts) or "a number"


def _has(choices: tuple[Any, ...], value: Any) -> bool:
    if isinstance(value, float):  # a model's floats are single precision, and a file's are double
        return any(isinstance(each, int | float) and math.isclose(each, value, rel_tol=1e-7) for each in choices)
    if isinstance(value, str):
        return any(isinstance(each, str) and each.lower() == value for each in choices)
    return value in choices


def _either(choices: tuple[Any, ...]) -> str:
    return " or ".join(map(shown, choices))


def shown(value: Any) -> str:
    """A value as a profile would spell it."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(shown, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
