"""Names that are not UTF-8. Protobuf lets them through as `bytes`, which nothing downstream expects."""

from functools import cache

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto

_NAMES = frozenset({"name", "input", "output", "op_type", "domain", "overload", "dim_param", "ref_attr_name"})


def has_readable_names(data: bytes) -> bool:
    """Whether all names in a serialized model are text. A second parse is much quicker than a walk in Python."""
    try:
        _strict_model().FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return False
    return True


@cache
def _strict_model() -> type[Message]:
    """`ModelProto` in proto3, whose parser checks strings. Doc strings and metadata may stay in any encoding."""
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    for message in file.message_type:
        for field in message.field:
            if field.type == field.TYPE_STRING and field.name not in _NAMES:
                field.type = field.TYPE_BYTES
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(ModelProto.DESCRIPTOR.full_name))
