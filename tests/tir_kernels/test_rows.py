import numpy as np
import pytest
import torch

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl import maths, vector
from gorgon.tir_kernels.ops.norms import Norm
from gorgon.tir_kernels.ops.rows import Add, Concat, GatherOutputs, Rescale
from tests.tir_kernels.harness import Library, Loop, normal

CAPACITY = Capacity(1, 12, 64, 32)
FUNCTIONS = (maths.exp, maths.log, maths.silu, maths.sigmoid, maths.gelu, maths.gelu_tanh)


def elementwise(function):
    k = CpuBuilder(function.__name__)
    size = k.scalar("size")
    x, result = k.tensor("x", "float32", ("size",)), k.tensor("result", "float32", ("size",), output=True)
    with k.loop(0, size, vector.LANES) as start:
        result[start] = function(k, x.load(start, vector.LANES))
    return k.finish()


@pytest.fixture(scope="module")
def run(isa):
    kernels = {"gather": GatherOutputs(37), "concat": Concat((17, 3, 32)), "add": Add(37)}
    kernels |= {"cap": Rescale(37, 0.5, 30.0), "layer_norm": Norm("layer", 37, 1e-5, addend_scale=0.5)}
    return Library(isa, kernels | {f.__name__: elementwise(f) for f in FUNCTIONS}, CAPACITY)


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


def test_soft_cap(run, rng):
    x = normal(rng, 12, 37) * np.geomspace(1e-3, 1e30, 12, dtype=np.float32)[:, None]
    np.testing.assert_allclose(run("cap", rows=12, x=x), 30 * np.tanh(x.astype(float) / 60), 1e-6, 1e-5)


def test_layer_norm_far_from_zero(run, rng):
    x, addend, weight, bias = normal(rng, 12, 37) + 300, normal(rng, 12, 37), normal(rng, 37), normal(rng, 37)
    total, normed = run("layer_norm", rows=12, x=x, addend=addend, weight=weight, bias=bias)
    assert np.array_equal(total, x + addend / 2)
    centred = total - total.mean(1, float, keepdims=True)
    np.testing.assert_allclose(
        normed, centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * weight + bias, atol=3e-4
    )


def test_silu(run):
    x = np.linspace(-200, 200, 4096, dtype=np.float32)
    np.testing.assert_allclose(run("silu", size=x.size, x=x), x / (1 + np.exp(-x.astype(float))), 1e-6, 1e-30)
