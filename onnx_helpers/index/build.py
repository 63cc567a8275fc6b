"""Turning expressions into nodes, in the form that the model's opset wants."""

import contextlib
from typing import Any

import numpy as np
from onnx import NodeProto, defs

from ..core.attributes import make_attribute
from ..core.errors import Error, UnsupportedError, UsageError, not_found
from ..core.schemas import Signature, all_signatures, signature, split_op
from ..core.tensors import Array, DType, is_float
from .expression import Expression, Output
from .node import Node, Value
from .scope import Scope

_VECTORS = frozenset({"axes", "starts", "ends", "steps", "shape", "repeats"})


class Build:
    """Adds expressions to a scope, beside the node `near` and named after its place."""

    def __init__(self, scope: Scope, near: Node | None = None) -> None:
        self.scope = scope
        self.near = near if near and near.scope is scope else None
        self.prefix = "".join(near.name.rpartition("/")[:2]) if near else ""
        self.nodes: list[Node] = []
        self.unnamed: list[Node] = []
        self._consts: list[Value] = []
        self.succeeds: Node | None = None  # a node on its way out, whose names the new ones may ask for

    def value(self, operand: Any) -> Value:
        """The tensor for an expression, a name, a node or an array."""
        pending = [operand]
        while pending:  # no recursion: an expression may be a long chain
            expression = _expression_in(pending[-1])
            if expression is None or self._is_built(expression):
                pending.pop()
                continue
            parts = map(_expression_in, (*expression.inputs, *expression.attrs.values()))
            if missing := [part for part in parts if part and not self._is_built(part)]:
                pending += reversed(missing)
            else:
                expression.built = self._node(expression)
        found = self._existing(operand)
        return found if isinstance(found, Value) else self._const(literal_array(found), f"{self.prefix}const")

    def discard(self) -> None:
        """Take out all that was built."""
        for node in reversed(self.nodes):
            self.scope.remove(node)
        self.scope.prune(self._consts)

    def _const(self, array: Array, stem: str) -> Value:
        self._consts.append(self.scope.add_const(array, stem))
        return self._consts[-1]

    def _is_built(self, expression: Expression) -> bool:
        node = expression.built
        return node is not None and node.alive and node.scope is self.scope

    def _existing(self, operand: Any) -> Any:
        """The `Value` that an operand stands for; a literal stays as it is."""
        if isinstance(operand, str):
            return self.scope[operand] if operand else None
        if isinstance(operand, NodeProto):
            return self.scope[operand.output[0]]
        if isinstance(operand, Node):
            return operand.output
        if expression := _expression_in(operand):
            assert expression.built
            return expression.built.outputs[operand.position if isinstance(operand, Output) else 0]
        return operand

    def _node(self, expression: Expression) -> Node:
        scope, fresh = self.scope, self.scope.editor.names.fresh
        domain, op_type = split_op(expression.op)
        schema = self._signature(expression.op)
        inputs = [self._existing(operand) for operand in expression.inputs]
        attrs = {key: value for key, value in expression.attrs.items() if value is not None}
        if schema:
            self._fit(expression, schema, inputs, attrs)
        while inputs and inputs[-1] is None and len(inputs) > (schema.min_inputs if schema else 0):
            inputs.pop()
        name = fresh(expression.name or self.prefix + op_type)
        if expression.name not in ("", name) and scope.editor.names.nodes_named(expression.name, scope) in (
            [],
            [self.succeeds],
        ):
            name = expression.name  # only a tensor or a removed node had it
        proto = NodeProto(name=name, op_type=op_type, domain=domain or None)
        kinds = schema.attribute_kinds if schema else {}
        proto.attribute.extend(make_attribute(key, value, kinds.get(key)) for key, value in attrs.items())
        for position, item in enumerate(inputs):
            if item is not None and not isinstance(item, Value):
                formal = schema.inputs[min(position, len(schema.inputs) - 1)] if schema else position
                item = self._const(_typed(expression.op, schema, inputs, position), f"{name}_{formal}")
            if item is not None and item.scope is not scope:
                scope.unshadow(item)
            proto.input.append(item.name if item else "")
        outputs = enumerate(expression.outputs)
        leaving = [None, *filter(None, self.succeeds.proto.output if self.succeeds else ())]
        proto.output.extend(
            fresh(f"{name}_output_{index}") if given in leaving else given or "" for index, given in outputs
        )
        node = scope.add(proto, self.near)
        self.nodes.append(node)
        if not expression.name:
            self.unnamed.append(node)
        return node

    def _signature(self, op: str) -> Signature | None:
        editor, (domain, _) = self.scope.editor, split_op(op)
        if domain and domain not in editor.opsets:
            editor.import_opset(domain, 1)
        schema = signature(op, editor.opsets.get(domain, 0))
        if schema or domain:
            return schema
        if versions := list(all_signatures(op)):
            raise UnsupportedError(f"{op} needs opset {versions[-1].since}, and the model has {editor.opset}")
        raise not_found("operator", op, (known.name for known in defs.get_all_schemas()))

    def _fit(self, expression: Expression, schema: Signature, inputs: list[Any], attrs: dict[str, Any]) -> None:
        """Move settings between inputs and attributes, to where this version of the operator has them."""
        op, opset = expression.op, self.scope.editor.opset
        if len(inputs) > len(schema.inputs) and not schema.variadic:
            formals = next(iter(all_signatures(op))).inputs
            if len(inputs) > len(formals):
                raise UsageError(f"{op} takes at most {len(formals)} inputs, not {len(inputs)}")
            named = dict(zip(map(str.lower, formals[1:]), inputs[1:], strict=False))
            attrs.update({key: value for key, value in named.items() if value is not None})
            del inputs[1:]
        for key in list(attrs):
            if key in schema.attribute_kinds:
                attrs[key] = self._setting(op, key, attrs[key])
            elif (position := schema.position(key)) is not None:
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = self._existing(attrs.pop(key))
            elif not _is_later_default(op, key, attrs.pop(key)):
                raise _unknown_setting(op, key, schema, opset)
        if op == "TopK" and len(inputs) > 1 and isinstance(inputs[1], int):
            inputs[1] = [inputs[1]]
        if op == "Split" and "num_outputs" in schema.attribute_kinds and not any(x is not None for x in inputs[1:]):
            attrs.setdefault("num_outputs", len(expression.outputs))
        if op == "Resize" and schema.since == 11:  # this version alone needs its placeholders
            inputs += [None] * (3 - len(inputs))
            inputs[1:3] = [np.zeros(0, np.float32) if item is None else item for item in inputs[1:3]]
        absent = [key for i, key in enumerate(schema.inputs[: schema.min_inputs]) if i >= len(inputs)]
        if absent := absent + sorted(schema.required_attributes - attrs.keys()):
            raise UsageError(f"{op} needs {' and '.join(absent)} in opset {opset}")

    def _setting(self, op: str, key: str, given: Any) -> Any:
        value = self._existing(given) if _expression_in(given) else given
        if not isinstance(value, Value):
            return value
        if not value.is_const:
            opset = self.scope.editor.opset
            raise UnsupportedError(f"{key!r} of {op} must be constant in opset {opset}, and {value.name!r} is not")
        return value.const


def build(scope: Scope, operand: Any, near: Node | None = None) -> Value:
    """Add an expression to a scope, and give its tensor."""
    return Build(scope, near).value(operand)


def _expression_in(operand: Any) -> Expression | None:
    return operand if isinstance(operand, Expression) else operand.expression if isinstance(operand, Output) else None


def _is_later_default(op: str, key: str, value: Any) -> bool:
    """`allowzero=0` is no fault in an opset that has no `allowzero`."""
    return any(key in schema.defaults and schema.defaults[key] == value for schema in all_signatures(op))


def _unknown_setting(op: str, key: str, schema: Signature, opset: int) -> Error:
    if any(key in other.attribute_kinds or key in other.inputs for other in all_signatures(op)):
        return UnsupportedError(f"{op} has no {key!r} in opset {opset}")
    return not_found(f"attribute or input of {op}", key, [*schema.attribute_kinds, *schema.inputs])


def checked_array(literal: Any) -> Array:
    """`np.asarray`, for what can be a tensor. Strings must come as an array, since a list of them looks like names."""
    with contextlib.suppress(ValueError):
        array = np.asarray(literal)
        is_text = isinstance(literal, np.ndarray) and all(isinstance(item, str | bytes) for item in array.flat)
        if array.dtype.kind not in "OUS" or is_text:
            return array
    raise UsageError(f"{literal!r:.80} is not a tensor; give a name, a node, an expression, an array or a number")


def array_like(literal: Any, value: Value) -> Array:
    """A literal that is to stand for `value`. Numbers and lists take its dtype, and so does float64 among floats."""
    array, dtype = checked_array(literal), value.dtype
    loose = not isinstance(literal, np.ndarray | np.generic) or (array.dtype == float and is_float(dtype))
    return converted(array, dtype) if loose and dtype is not None else literal_array(literal)


def literal_array(literal: Any) -> Array:
    """An array as it is; Python floats as float32, and ints as int64."""
    array = checked_array(literal)
    if isinstance(literal, np.ndarray | np.generic):
        return array
    return array.astype({"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype))


def _typed(op: str, schema: Signature | None, inputs: list[Any], position: int) -> Array:
    """A literal input as an array of the type that the operator wants there."""
    literal = inputs[position]
    if (
        schema
        and position < len(schema.inputs)
        and position
        and schema.inputs[position] in _VECTORS
        and np.ndim(literal) == 0
    ):
        literal = np.reshape(literal, 1) if isinstance(literal, np.ndarray | np.generic) else [literal]
    array = literal_array(literal)
    if schema is None:
        return array
    types = [schema.input_types[min(index, len(schema.input_types) - 1)] for index in range(len(inputs))]
    variable = types[0] if op == "Pow" and not isinstance(literal, np.ndarray | np.generic) else types[position]
    alike = [item for item, kind in zip(inputs, types, strict=True) if kind == variable]
    peers = [item for item in alike if isinstance(item, Value)]
    dtype = next((peer.dtype for peer in peers if peer.dtype is not None), None)
    if not peers and len(alike) > 1 and not isinstance(literal, np.ndarray | np.generic):
        arrays = [item.dtype for item in alike if isinstance(item, np.ndarray | np.generic)]
        dtype = arrays[0] if arrays else np.dtype(np.float32) if float in map(type, alike) else None
    if dtype is None:
        allowed = schema.allowed_types[types[position]]
        if allowed == {"tensor(float)"}:
            dtype = np.dtype(np.float32)
        elif allowed <= {"tensor(int32)", "tensor(int64)"} and (array.dtype != np.int32 or len(allowed) == 1):
            dtype = np.dtype(np.int64 if "tensor(int64)" in allowed else np.int32)
        elif peers and not isinstance(literal, np.ndarray | np.generic):
            raise UnsupportedError(f"the type of {peers[0].name!r} is unknown, so give {op} an array for {literal!r}")
        else:
            return array
    return converted(np.asarray(literal), dtype)


def converted(array: Array, dtype: DType) -> Array:
    """`array` in `dtype`. Floats may round, though not all to zero; anything else that changes a value is refused."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    vanishes = is_float(dtype) and array.any() and not result.any()
    if vanishes or not np.array_equal(
        *((np.isfinite(result), np.isfinite(array)) if is_float(dtype) else (result, array))
    ):
        raise UnsupportedError(f"the constant {np.array2string(array, threshold=6)} does not fit in {dtype}")
    return result
