"""Where large tensors live while a model is edited."""

from google.protobuf.message import Message
from onnx import TensorProto

from ..core.tensors import Array, to_array, to_tensor


class WeightStore:
    """The data of a model's stubs: tensors marked as external, at the location `#<unique key>`."""

    def __len__(self) -> int:
        """The number of stubs that have data here."""
        return 0

    def can_read(self, tensor: TensorProto) -> bool:
        """False for external data that was never loaded, as after `onnx.load(load_external_data=False)`."""
        return tensor.data_location != TensorProto.EXTERNAL

    def clear(self) -> None:
        """Let go of everything, once no stub is left."""

    def read(self, tensor: TensorProto) -> Array:
        """The value of any tensor of the model, stub or not. The array must not be written to."""
        return to_array(tensor)

    def write(self, array: Array, tensor: TensorProto) -> None:
        """Make the empty `tensor` hold `array`: inline if it is small, and otherwise as a stub."""
        tensor.MergeFrom(to_tensor(array))

    def fill(self, message: Message) -> None:
        """Put the data back into every stub inside a model, graph, node or tensor, in place."""

    def share(self, other: "WeightStore") -> None:
        """Make the stubs of `other` readable here too, without copying their data."""
