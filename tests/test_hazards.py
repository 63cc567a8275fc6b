import subprocess
import sys


def test_every_trap_and_chance(shared):
    command = [sys.executable, shared / "hazards" / "judge.py", "onnx_helpers:oh.simplify"]
    judged = subprocess.run(command, capture_output=True, text=True, check=False)
    assert judged.returncode == 0, judged.stdout + judged.stderr
    assert judged.stdout.startswith("traps ")
