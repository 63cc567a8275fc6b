"""Keeping what a model declares of its tensors true."""

from onnx import ValueInfoProto, helper

from ..core.tensors import to_element_type
from ..index.fields import arrange
from ..index.node import Value
from ..index.scope import Scope


def remove_stale_value_info(scope: Scope) -> None:
    """Keep the entries that inference confirms, and those for operators that it does not know."""
    for each in scope.walk():
        field = each.proto.value_info
        if stale := [info for info in field if not _holds(info, each.values.get(info.name))]:
            each.editor.remember(field)
            arrange(field, drop=stale)


def mend_bodies(scope: Scope) -> None:
    """See to what the checker asks of a body once tensors have become initializers, or nodes have moved."""
    for body in list(scope.walk())[1:]:
        # A node in a body may reuse the name of an outer tensor only while that is defined later.
        for name, value in list(body.values.items()):
            if value.producer and body.parent and (outer := body.parent.get(name)) and outer.is_defined:
                body.rename(value, body.editor.names.fresh(name))
        # An output needs no declared type unless it is an initializer.
        for listed, value in zip(body.proto.output, body.outputs, strict=True):
            if (tensor := value.initializer) is not None and not listed.type.tensor_type.elem_type:
                body.editor.journal(listed.ParseFromString, listed.SerializeToString())
                listed.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))


def _holds(info: ValueInfoProto, value: Value | None) -> bool:
    if value is None or not value.is_defined:
        return False
    if value.producer and value.producer.signature is None:
        return True
    tensor, dtype, shape = info.type.tensor_type, value.dtype, value.fact.declared_shape()
    if dtype is None or tensor.elem_type != to_element_type(dtype):
        return False
    if not tensor.HasField("shape"):
        return True
    stated = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim]
    if shape is None or len(shape) != len(stated):
        return False
    return all(said in (None, found) for said, found in zip(stated, shape, strict=True))
