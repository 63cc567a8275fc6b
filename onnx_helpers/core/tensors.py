"""Element types, and tensors to and from arrays. Types are numpy dtypes everywhere in the library."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper, numpy_helper

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]


def to_dtype(element_type: int) -> DType:
    """The dtype of an ONNX element type. Strings are `object`."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def to_element_type(dtype: DTypeLike) -> int:
    """The ONNX element type of a dtype."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_float(dtype: DType | None) -> bool:
    """Whether this is a floating-point type; numpy's own test misses bfloat16 and the 8-bit ones."""
    return dtype is not None and (dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name))


def to_array(tensor: TensorProto) -> Array:
    """The value of a tensor that holds its own data. For any tensor of a model, use `WeightStore.read`."""
    return numpy_helper.to_array(tensor)


def to_tensor(array: Array, name: str = "") -> TensorProto:
    """A tensor that holds `array`."""
    return numpy_helper.from_array(array, name)


def byte_size(tensor: TensorProto) -> int:
    """The size of a tensor's data, from its dimensions: reading `raw_data` would copy it."""
    return math.prod(tensor.dims) * to_dtype(tensor.data_type).itemsize
