import numpy as np
import pytest
import torch

from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl import maths, vector
from tests.tir_kernels.cpu.harness import Library

FUNCTIONS = (maths.exp, maths.log, maths.silu, maths.sigmoid, maths.gelu, maths.gelu_tanh)


def elementwise(function):
    k = CpuBuilder(function.__name__)
    size = k.scalar("size")
    x = k.tensor("x", "float32", ("size",))
    result = k.tensor("result", "float32", ("size",), output=True)
    with k.loop(0, size, vector.LANES) as start:
        result[start] = function(k, x.load(start, vector.LANES))
    return k.finish()


@pytest.fixture(scope="module")
def run(isa):
    return Library(isa, {function.__name__: elementwise(function) for function in FUNCTIONS})


def test_exp(run):
    x = np.linspace(-87, 88, 1 << 18, dtype=np.float32)
    np.testing.assert_allclose(run("exp", size=x.size, x=x), np.exp(x.astype(float)), rtol=3e-7)
    edges = np.float32([0, -88.01, maths.LOWEST, -np.inf] * 4)
    assert run("exp", size=16, x=edges).tolist() == [1, 0, 0, 0] * 4


def test_log(run):
    x = np.concatenate([np.geomspace(2e-38, 3e38, 1 << 16), np.linspace(0.5, 2, 1 << 16)]).astype(np.float32)
    np.testing.assert_allclose(run("log", size=x.size, x=x), np.log(x.astype(float)), rtol=4e-7)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sigmoid", torch.sigmoid),
        ("gelu", torch.nn.GELU()),
        ("gelu_tanh", torch.nn.GELU("tanh")),
    ],
)
def test_activations(run, name, reference):
    x = np.float32([*np.linspace(-30, 30, 4092), 0, 1e-30, 1e18, -1e18])
    np.testing.assert_allclose(run(name, size=x.size, x=x), reference(torch.tensor(x).double()), 1e-6, 1e-6)


def test_silu(run):
    x = np.linspace(-200, 200, 4096, dtype=np.float32)
    np.testing.assert_allclose(run("silu", size=x.size, x=x), x / (1 + np.exp(-x.astype(float))), 1e-6, 1e-30)
