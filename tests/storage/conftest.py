import pytest

from tests.support import parse


@pytest.fixture
def model():
    """Two weights that stay on disk and one that does not."""
    text = "(float[2,32] x) => (float[2,8] y) { h = MatMul(x, a) m = MatMul(h, b) y = Add(m, c) }"
    return parse(text, a=(32, 64), b=(64, 8), c=(8,))
