"""Measure `oh.simplify` beside its peers on the corpus, and write the tables into docs/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import onnx
import page
from tools import TOOLS

HERE = Path(__file__).resolve().parent
CORPUS = Path(os.environ.get("ONNX_CORPUS", Path.home() / ".cache" / "onnx-corpus"))
MOST_RUNS, REPEAT_SECONDS, TIMEOUT_SECONDS = 3, 1.5, 300
GROWTH_RUNS = {10_000: 5, 100_000: 1}


def child(script, *arguments):
    """What a script prints last, as JSON."""
    command = [sys.executable, HERE / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def measure(tool, source, target):
    """The fastest of a few runs. There is nothing to report of a peer that fails."""
    runs = []
    try:
        while len(runs) < MOST_RUNS and sum(run["seconds"] for run in runs) < REPEAT_SECONDS:
            target.unlink(missing_ok=True)
            runs.append(child("tools.py", tool, source, target))
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        if tool not in page.PEERS:
            sys.exit(f"{error}\n{error.stderr}")
        return {}
    return min(runs, key=lambda run: run["seconds"])


def measure_model(folder, scratch):
    targets = {tool: scratch / f"{tool}.onnx" for tool in TOOLS}
    found = {tool: measure(tool, folder / "model.onnx", target) for tool, target in targets.items()}
    judged = child("results.py", folder, *(targets[tool] for tool in TOOLS if found[tool] and tool != "copy"))
    return {tool: entry | judged.get(tool, {}) for tool, entry in found.items()} | {"original": judged["model"]}


def cache_bytecode(scratch):
    """Have every tool compile its modules once, whatever the environment says and wherever it is installed."""
    from onnx_helpers import oh

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    onnx.save(oh.sample_model(), scratch / "sample.onnx")
    for tool in TOOLS:
        child("tools.py", tool, scratch / "sample.onnx", scratch / "warm.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="measure only these, and print the tables instead")
    chosen = parser.parse_args().models
    names = chosen or sorted(path.parent.name for path in CORPUS.glob("*/model.onnx"))
    if not names or not all((CORPUS / name / "model.onnx").exists() for name in names):
        parser.error(f"{CORPUS} lacks the models; set ONNX_CORPUS to a folder of <name>/model.onnx and feeds_<k>.npz")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        cache_bytecode(Path(scratch))
        for name in names:
            print(name, file=sys.stderr, flush=True)
            results[name] = measure_model(CORPUS / name, Path(scratch))
        growth = {size: median(child("growth.py", size) for _ in range(runs)) for size, runs in GROWTH_RUNS.items()}
    text = page.markdown(results, growth)
    print(text)
    if not chosen:
        page.write(text)


if __name__ == "__main__":
    main()
