"""How the time of `oh.simplify` grows: `python growth.py NODES` prints the seconds for a graph of that size."""

import sys
import time

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_helpers import oh

# Something for each kind of pass: a constant to fold, shape arithmetic, a duplicate, no-ops, algebra and a fusion.
BLOCK = """
    two# = Constant<value = float {2}>()
    gain# = Sqrt(two#)
    scaled# = Mul(x#, gain#)
    product# = MatMul(scaled#, w#)
    shape# = Shape(product#)
    front# = Gather(shape#, leading)
    target# = Concat<axis=0>(front#, heads)
    split# = Reshape(product#, target#)
    turned# = Transpose<perm=[0,2,1,3]>(split#)
    relu# = Relu(turned#)
    back# = Transpose<perm=[0,2,1,3]>(relu#)
    joined# = Reshape(back#, shape#)
    copy# = Identity(joined#)
    divided# = Div(copy#, gain#)
    erf# = Erf(divided#)
    shifted# = Add(erf#, one)
    gated# = Mul(copy#, shifted#)
    gelu# = Mul(gated#, half)
    twin# = Mul(gated#, half)
    x+ = Sub(gelu#, twin#)
"""
NODES_PER_BLOCK = len(BLOCK.strip().splitlines())


def model_of(nodes):
    blocks = nodes // NODES_PER_BLOCK
    text = "".join(BLOCK.replace("#", str(index)).replace("+", str(index + 1)) for index in range(blocks))
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 20]>
        chain (float[N,T,8] x0) => (float[N,T,8] x{blocks})
        <int64[2] leading = {{0, 1}}, int64[2] heads = {{2, 4}}, float one = {{1}}, float half = {{0.5}}> {{{text}}}""")
    weights = np.random.default_rng(0).normal(size=(blocks, 8, 8)).astype("float32")
    model.graph.initializer.extend(numpy_helper.from_array(each, f"w{index}") for index, each in enumerate(weights))
    return model


if __name__ == "__main__":
    oh.simplify(model_of(100))  # imports
    model = model_of(int(sys.argv[1]))
    start = time.process_time()
    oh.simplify(model)
    print(time.process_time() - start)
