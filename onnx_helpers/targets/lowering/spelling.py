"""Operators that are spelled out in simpler ones before layouts are propagated, whatever the target makes of those."""

from typing import Any

import numpy as np

from ...index.expression import op
from ...index.node import Node, Value
from ...passes.opsets.spelled_attention import unfuse_attention, unfuse_rotary_embedding
from ...patterns.rule import Const, need, rule
from ..measures import dilations, pads, strides
from .recurrent import unroll_recurrence
from .views import static_shape


@rule("node := Conv(x, weight, *bias)")
def conv_3d_as_2d(node: Node, x: Value, weight: Const, bias: list[Value]) -> Any:
    """The frames under the kernel become channels, and each frame of the result is one more image."""
    need(weight.ndim == 5, "it is not 3-D")
    (batch, channels, _, *sides), (_, features, frames, *result) = static_shape(x), static_shape(node.output)
    margins, steps, gaps = pads(node), strides(node), dilations(node)
    padded = op.Pad(x, [0, 0, margins[0], 0, 0, 0, 0, margins[3], 0, 0]) if margins[0] or margins[3] else x
    taps = np.arange(frames)[:, None] * steps[0] + np.arange(weight.shape[2]) * gaps[0]
    stacked = op.Transpose(op.Gather(padded, taps.astype(np.int64), axis=2), perm=[0, 2, 1, 3, 4, 5])
    images = op.Reshape(stacked, [batch * frames, channels * weight.shape[2], *sides])
    settings = {"strides": steps[1:], "dilations": gaps[1:], "pads": margins[1:3] + margins[4:]}
    maps = op.Conv(
        images, weight.reshape(features, -1, *weight.shape[3:]), *bias, group=node.param("group"), **settings
    )
    return op.Transpose(op.Reshape(maps, [batch, frames, features, *result]), perm=[0, 2, 1, 3, 4])


@rule("node := Einsum(a, b, c, *rest)")
def einsum_in_pairs(node: Node, a: Value, b: Value, c: Value, rest: list[Value]) -> Any:
    """The first two operands are multiplied first."""
    given, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    need(arrow and "." not in given, "its equation is not explicit")
    first, second, *others = given.split(",")
    kept = "".join(letter for letter in dict.fromkeys(first + second) if letter in "".join(others) + result)
    product = op.Einsum(a, b, equation=f"{first},{second}->{kept}")
    return op.Einsum(product, c, *rest, equation=f"{','.join([kept, *others])}->{result}")


SPELLINGS = (unfuse_attention, unfuse_rotary_embedding, conv_3d_as_2d, einsum_in_pairs, unroll_recurrence)
