"""Attributes as Python values: int, float, str, lists of those, arrays and graphs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from .errors import UsageError
from .tensors import Array, to_array, to_element_type, to_tensor

_FLOAT_KINDS = (AttributeProto.FLOAT, AttributeProto.FLOATS)


def attribute_value(attribute: AttributeProto, read: Callable[[TensorProto], Array] = to_array) -> Any:
    """The Python value of an attribute; `read` fetches tensors."""
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return attribute.ints[:]
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.STRING:
            return attribute.s.decode(errors="surrogateescape")
        case AttributeProto.STRINGS:
            return [item.decode(errors="surrogateescape") for item in attribute.strings]
        case AttributeProto.TENSOR:
            return read(attribute.t)
    return helper.get_attribute_value(attribute)


def make_attribute(name: str, value: Any, kind: int | None = None) -> AttributeProto:
    """An attribute from a Python value, of the `kind` that the schema asks for: `alpha=1` becomes a float."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = to_element_type(value)
    elif isinstance(value, np.ndarray | np.generic):
        as_tensor = kind == AttributeProto.TENSOR or (kind is None and isinstance(value, np.ndarray))
        value = to_tensor(np.asarray(value)) if as_tensor else value.tolist()
    if kind in (AttributeProto.INTS, AttributeProto.FLOATS) and isinstance(value, int | float):
        value = [value]
    try:
        if kind in _FLOAT_KINDS:
            value = np.asarray(value, float).tolist()
        return helper.make_attribute(name, _encoded(value), attr_type=kind)
    except (TypeError, ValueError, AssertionError) as error:
        wanted = "a number, a string, a list of those or an array"
        if kind is not None:
            wanted = AttributeProto.AttributeType.Name(kind).lower()
        raise UsageError(f"attribute {name!r} cannot be {value!r}; give {wanted}") from error


def _encoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encoded(item) for item in value]
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value
