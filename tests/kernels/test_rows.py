import numpy as np
import pytest

from gorgon.tir_kernels import rows, vector
from gorgon.tir_kernels.builder import Builder
from gorgon.tir_kernels.state import Capacity
from tests.kernels.harness import Library, Loop, normal

CAPACITY = Capacity(1, 12, 64, 32)


def elementwise(function):
    k = Builder(function.__name__)
    size = k.scalar("size")
    x, result = k.tensor("x", "float32", (size,)), k.tensor("result", "float32", (size,), output=True)
    with k.loop(0, size, vector.LANES) as start:
        result[start] = function(k, x.load(start, vector.LANES))
    return k.finish()


@pytest.fixture(scope="module")
def run(isa):
    kernels = {"gather": rows.gather_outputs(CAPACITY, 37), "concat": rows.concat([17, 3, 32]), "add": rows.add(37)}
    return Library(isa, kernels | {f.__name__: elementwise(f) for f in (vector.exp, vector.log, vector.silu)})


def test_gather_concat_and_add(run, rng):
    s, x, addend = Loop(CAPACITY), normal(rng, 12, 37), normal(rng, 12, 37)
    s.output_row[:] = rng.permutation(12)
    assert np.array_equal(run("gather", s, outputs=9, x=x), x[s.output_row[:9]])
    assert np.array_equal(run("add", rows=12, x=x, addend=addend), x + addend)
    parts = {f"part{index}": normal(rng, 9, size) for index, size in enumerate([17, 3, 32])}
    assert np.array_equal(run("concat", rows=9, **parts), np.hstack(list(parts.values())))


def test_exp(run):
    x = np.linspace(-87, 88, 1 << 18, dtype=np.float32)
    np.testing.assert_allclose(run("exp", size=x.size, x=x), np.exp(x.astype(float)), rtol=3e-7)
    edges = np.float32([0, -88.01, vector.LOWEST, -np.inf] * 4)
    assert run("exp", size=16, x=edges).tolist() == [1, 0, 0, 0] * 4


def test_log(run):
    x = np.concatenate([np.geomspace(2e-38, 3e38, 1 << 16), np.linspace(0.5, 2, 1 << 16)]).astype(np.float32)
    np.testing.assert_allclose(run("log", size=x.size, x=x), np.log(x.astype(float)), rtol=4e-7)


def test_silu(run):
    x = np.linspace(-200, 200, 4096, dtype=np.float32)
    np.testing.assert_allclose(run("silu", size=x.size, x=x), x / (1 + np.exp(-x.astype(float))), 1e-6, 1e-30)
