import numpy as np
import pytest

from gorgon.formats.state import Capacity
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.formats.weights.base import interleave, pad
from gorgon.tir_kernels.ops.linear import Embed, Matmul, PackInput
from gorgon.tir_kernels.ops.norms import Norm
from tests.support.packed_weights import decode_weights
from tests.tir_kernels.harness import Library, Loop, assert_close, assert_same_bits, normal

INPUTS, EPSILON = 77, 1e-2
CAPACITY = Capacity(1, 80, 64, 70)
CASES = {  # format, outputs, bias, activation
    "f32": ("f32", 65, False, None),
    "f16": ("f16", 70, True, None),
    "q8": ("q8", 70, False, None),
    "q4": ("q4", 70, False, None),
    "q5": ("q5", 70, False, None),
    "q6": ("q6", 70, False, None),
    "f32_silu": ("f32", 7, True, "silu"),
    "q4_swiglu": ("q4", 42, True, "swiglu"),
    "f16_swiglu": ("f16", 64, False, "swiglu"),
}
PACKINGS = {None: None, False: "float", True: "quantized"}
NORMS = [(False, None), (True, None), (False, False), (True, True)]


@pytest.fixture(scope="module")
def run(matmul_isa):
    kernels = {f"pack_{quantized}": PackInput(INPUTS, PACKINGS[quantized]) for quantized in (False, True)}
    kernels |= {name: Matmul(WEIGHT_FORMATS[f], n, INPUTS, *rest) for name, (f, n, *rest) in CASES.items()}
    kernels |= {f"embed_{name}": Embed(format, 70, INPUTS) for name, format in WEIGHT_FORMATS.items()}
    kernels |= {
        f"norm_{add}_{quantized}": Norm("rms", INPUTS, EPSILON, 1.0 if add else None, PACKINGS[quantized])
        for add, quantized in NORMS
    }
    return Library(matmul_isa, kernels, CAPACITY)


def decode_rows(packed):
    if packed.dtype == np.int32:
        packed = packed[..., :8].copy().view(np.int8) * packed[..., 8:9].view(np.float32).astype(float)
    return packed.transpose(1, 0, 2).reshape(packed.shape[1], -1)


def multiply(run, case, x, weight, bias=None):
    packed = run(f"pack_{case.startswith('q')}", rows=len(x), x=x)
    return run(case, rows=len(x), x=packed, weight=weight, bias=bias), decode_rows(packed)


def test_pack(run, rng):
    x = normal(rng, 9, INPUTS) * np.logspace(-8, 8, 9, dtype=np.float32)[:, None]
    x[4, 32:64] = 0
    assert_same_bits(decode_rows(run("pack_False", rows=9, x=x)), np.pad(x, [(0, 0), (0, 3)]))
    packed, wide = run("pack_True", rows=9, x=x), np.pad(x, [(0, 0), (0, 19)])
    steps = np.abs(wide).reshape(9, 3, 32).max(-1).repeat(32, 1) / 127
    assert (np.abs(decode_rows(packed) - wide) <= 0.5001 * steps).all()
    sums = packed[..., :8].copy().view(np.int8).sum(-1, keepdims=True)
    assert (packed[..., 9:] == sums * [-128, -8]).all()


@pytest.mark.parametrize("case", CASES)
def test_matmul(run, rng, case):
    name, outputs, biased, activation = CASES[case]
    matrix, bias, x = normal(rng, outputs, INPUTS) / 4, normal(rng, outputs) * biased, normal(rng, 130, INPUTS)
    exact = x.astype(float) @ matrix.T + bias
    if activation == "swiglu":
        matrix, bias = interleave(*np.split(matrix, 2)), interleave(*np.split(bias, 2))
    weight, bias = WEIGHT_FORMATS[name].encode(matrix), pad(bias, 32)
    result, seen = multiply(run, case, x, weight, bias)
    sums = seen @ decode_weights(weight, name).T + bias
    if activation == "swiglu":
        halves = sums.reshape(130, -1, 2, 16).transpose(2, 0, 1, 3).reshape(2, 130, -1)
        sums = np.hstack(halves[..., : outputs // 2])
    sums = sums[:, :outputs]
    assert np.linalg.norm(sums - exact) < {"q4": 0.1, "q5": 0.05, "q6": 0.025}.get(name, 0.01) * np.linalg.norm(exact)
    gate, up = np.split(sums, 2, 1) if activation == "swiglu" else (sums, 1)
    assert_close(result, gate / (1 + np.exp(-gate)) * up if activation else sums, 2e-5)

    for rows in (1, 2, 3, 4, 9):
        assert_same_bits(multiply(run, case, x[-rows:], weight, bias)[0], result[-rows:])
    for threads in (2, 5):
        with run.threads(threads):
            assert_same_bits(multiply(run, case, x, weight, bias)[0], result)


@pytest.mark.parametrize(("name", "extremes"), [("q8", (1, 255)), ("q4", (0x00, 0xFF))])
def test_extreme_integers_do_not_saturate(run, rng, name, extremes):
    weight = np.zeros(WEIGHT_FORMATS[name].packed_shape(70, INPUTS), np.int32)
    raw = weight.view(np.uint8)
    raw[0], raw[1], raw[2] = *extremes, rng.choice(extremes, raw[2].shape)
    raw[..., -64:] = np.ones(32, np.float16).view(np.uint8)
    x = rng.choice(np.float32([-127, 127]), (5, INPUTS))
    x[0], x[1] = 127, -127
    for rows in (x, x[:3]):
        assert (multiply(run, name, rows, weight)[0] == rows @ decode_weights(weight, name)[:70, :INPUTS].T).all()


@pytest.mark.parametrize("name", ["f16", "q8", "q4"])
def test_subnormal_halves_keep_their_value(run, rng, name):
    weight = WEIGHT_FORMATS[name].encode(normal(rng, 70, INPUTS) * 2e-5)
    result, seen = multiply(run, name, normal(rng, 3, INPUTS) * 1e4, weight, np.zeros(96, np.float32))
    assert_close(result, seen @ decode_weights(weight, name)[:70].T)


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_embed(run, rng, name):
    s, table = Loop(CAPACITY), WEIGHT_FORMATS[name].encode(normal(rng, 70, INPUTS))
    s.row_token[:71] = [*rng.permutation(70), 5000]  # a drafter's table may be shorter than the vocabulary
    expected = decode_weights(table, name)[np.minimum(s.row_token[:71], 69), :INPUTS]
    assert (run(f"embed_{name}", s, rows=71, table=table) == expected).all()


@pytest.mark.parametrize(("add", "quantized"), NORMS)
def test_rms_norm(run, rng, add, quantized):
    x, addend, weight = normal(rng, 9, INPUTS), normal(rng, 9, INPUTS) * add, normal(rng, INPUTS)
    x[2] = addend[2] = 0
    result = run(f"norm_{add}_{quantized}", rows=9, x=x, addend=addend, weight=weight)
    total = x + addend
    if add:
        written, result = result
        assert (written == total).all()
    plain = run("norm_False_None", rows=9, x=total, weight=weight)
    assert_close(plain, total / np.sqrt((total.astype(float) ** 2).mean(1, keepdims=True) + EPSILON) * weight)
    assert_same_bits(result, plain if quantized is None else run(f"pack_{quantized}", rows=9, x=plain))
