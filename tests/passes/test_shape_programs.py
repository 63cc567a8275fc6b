"""Random programs on shapes, as exporters might write them, keep their results at every size."""

import random

import numpy as np
import pytest

from onnx_helpers import oh
from tests.support import assert_same, copy, ops, parse

SIZES = [(2, 5, 3), (1, 1, 1), (7, 2, 9), (3, 0, 2)]


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = ["e = Exp(x)", "j = Concat<axis=1>(x, e)", "t = Transpose(j)"]
        self.constants = {}
        self.lengths = {}  # None for a scalar
        for _ in range(self.random.randint(4, 25)):
            self.random.choice([self.shape, self.gather, self.gather, self.arithmetic, self.arithmetic, self.join])()

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.array(value)
        return name

    def add(self, text, length):
        name = f"v{len(self.lengths)}"
        self.lines.append(f"{name} = {text}")
        self.lengths[name] = length
        return name

    def pick(self, *lengths):
        fitting = [name for name, length in self.lengths.items() if (length in lengths if lengths else length)]
        return self.random.choice(fitting) if fitting else None

    def shape(self):
        tensor = self.random.choice("xzejt")
        return self.add(f"Shape({tensor})", 2 if tensor == "z" else 3)

    def gather(self):
        source = self.pick() or self.shape()
        length = self.random.choice([None, None, 1, 2])
        places = [self.random.randrange(-1, self.lengths[source]) for _ in range(length or 1)]
        self.add(f"Gather({source}, {self.constant(places if length else places[0])})", length)

    def arithmetic(self):
        if left := self.pick(None, 1, 2):
            op = self.random.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
            right = op not in ("Div", "Mod") and self.random.random() < 0.5 and self.pick(None, self.lengths[left])
            right = right or self.constant(self.random.choice([-2, 1, 2, 3, 4]))
            self.add(f"{op}({left}, {right})", self.lengths[left])

    def join(self):
        parts = [self.pick(None, 1, 2) for _ in range(3)]
        if all(parts):
            axes = self.constant([0])
            parts = [each if self.lengths[each] else self.add(f"Unsqueeze({each}, {axes})", 1) for each in parts]
            length = sum(map(self.lengths.get, parts)) + 1
            parts.insert(self.random.randint(0, 3), self.constant([4]))
            self.add(f"Concat<axis=0>({', '.join(parts)})", length)

    def model(self):
        """Some results are outputs themselves, and some are read by a node that inference cannot follow."""
        lines, outputs = [*self.lines], []
        for name in self.random.sample(list(self.lengths) or [self.shape()], min(len(self.lengths), 5)):
            dims = f"[{self.lengths[name]}]" if self.lengths[name] else ""
            if self.random.random() < 0.2:
                outputs.append(f"int64{dims} {name}")
            else:
                lines.append(f"f{name} = Cast<to=10>({name})")
                outputs.append(f"float16{dims} f{name}")
        text = f"(float[N,T,4] x, float[M,6] z) => ({', '.join(outputs)}) {{{' '.join(lines)}}}"
        return parse(text, opset=self.random.choice([13, 17]), **self.constants)


def check(seed):
    program = Program(seed)
    if not program.lengths:
        return 0
    model = program.model()
    result = copy(model)
    oh.simplify(result)
    feeds = [{"x": np.ones((n, t, 4), "f"), "z": np.ones((m, 6), "f")} for n, t, m in SIZES]
    assert_same(model, result, feeds, tolerance=0)
    assert len(ops(result)) <= len(ops(model))
    assert not oh.simplify(result)
    return len(ops(model)) - len(ops(result))


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_results_are_kept(first):
    assert sum(check(seed) for seed in range(first, first * 2 + 150)) > 500
