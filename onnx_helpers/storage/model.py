"""A proto together with the data of its stubs."""

from onnx import ModelProto

from .weights import WeightStore


class StoredModel:
    """While `lazy`, the proto may hold stubs and must not leave the library; `complete` ends that."""

    def __init__(self, proto: ModelProto, weights: WeightStore | None = None, *, lazy: bool = False) -> None:
        self.proto = proto
        self.weights = WeightStore() if weights is None else weights
        self.lazy = lazy

    def complete(self) -> ModelProto:
        """The proto with all its weights in it, fit to hand to a user."""
        if self.lazy:
            self.weights.fill(self.proto)
            self.weights.clear()
            self.lazy = False
        return self.proto

    def derive(self, proto: ModelProto) -> "StoredModel":
        """A new model, built from copies of this one's parts, that can read the same stubs."""
        weights = WeightStore()
        weights.share(self.weights)
        return StoredModel(proto, weights, lazy=True)

    def copy(self) -> "StoredModel":
        """An independent copy. Weights on disk stay there."""
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return self.derive(proto)
