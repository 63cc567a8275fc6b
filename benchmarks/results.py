"""Judging simplified files without the library: `python results.py FOLDER FILE...` prints what it finds of each.

FOLDER has the original `model.onnx` and its feeds.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

TOLERANCE = 1e-3
LATENCY_SECONDS = 3
FEWEST_ROUNDS = 5


def count_nodes(graph):
    bodies = (body for node in graph.node for each in node.attribute for body in (each.g, *each.graphs) if body.node)
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count_nodes, bodies))


def session(path, optimised):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or idle sessions slow the others
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def outputs(path, feeds):
    running = session(path, optimised=False)
    return [output for feed in feeds for output in running.run(None, feed)]


def agrees(want, got):
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return False
    return np.allclose(got, want, rtol=0, atol=TOLERANCE * np.abs(want).max() if want.dtype.kind == "f" else 0)


def is_right(path, feeds, expected):
    try:
        return all(agrees(want, got) for want, got in zip(expected, outputs(path, feeds), strict=True))
    except Exception:  # onnxruntime's errors have no common base
        return False


def latencies(paths, feed):
    """Each file's time over the first one's. They take turns, so that a slow spell of the machine hits them all."""
    sessions = [session(path, optimised=True) for path in paths]
    rounds, end = [], time.perf_counter() + LATENCY_SECONDS
    while len(rounds) <= FEWEST_ROUNDS or time.perf_counter() < end:
        seconds = {}
        for position in np.roll(range(len(paths)), len(rounds)):
            start = time.perf_counter()
            sessions[position].run(None, feed)
            seconds[position] = time.perf_counter() - start
        rounds.append([seconds[position] / seconds[0] for position in range(len(paths))])
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def judge(folder, paths):
    original = folder / "model.onnx"
    feeds = [dict(np.load(path)) for path in sorted(folder.glob("feeds_*.npz"))]
    expected = outputs(original, feeds)
    found = {path: {"nodes": count_nodes(onnx.load(path).graph)} for path in (original, *paths)}
    for path in found:
        found[path]["right"] = path == original or is_right(path, feeds, expected)
    right = [path for path in found if found[path]["right"]]
    for path, ratio in zip(right, latencies(right, feeds[0]), strict=True):
        found[path]["latency"] = ratio
    return {path.stem: entry for path, entry in found.items()}


if __name__ == "__main__":
    print(json.dumps(judge(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])))
