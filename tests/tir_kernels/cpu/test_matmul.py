from typing import get_args

import numpy as np
import pytest

from gorgon.formats.state import Capacity
from gorgon.formats.weights import INTEGER_FORMATS, PANEL, WEIGHT_FORMATS, InputPacking
from gorgon.formats.weights.base import interleave, pad
from gorgon.tir_kernels.cpu.isa import ISAS
from gorgon.tir_kernels.cpu.isa.base import RECORD_HALF_OFFSET
from gorgon.tir_kernels.ops.linear import Embed, Matmul, PackInput
from gorgon.tir_kernels.ops.norms import Norm
from tests.support.numerics import assert_close, assert_same_bits, normal
from tests.tir_kernels.cpu.harness import Library
from tests.tir_kernels.steps import neutral_step

INPUTS = 77
OUTPUTS = 70
CAPACITY = Capacity(sequences=1, rows=80, context=64, vocabulary=OUTPUTS)
MATMULS = {
    "f32": Matmul(WEIGHT_FORMATS["f32"], 65, INPUTS),
    "f16": Matmul(WEIGHT_FORMATS["f16"], OUTPUTS, INPUTS, bias=True),
    **{name: Matmul(WEIGHT_FORMATS[name], OUTPUTS, INPUTS) for name in INTEGER_FORMATS},
    "f32_silu": Matmul(WEIGHT_FORMATS["f32"], 7, INPUTS, bias=True, activation="silu"),
    "q4_swiglu": Matmul(WEIGHT_FORMATS["q4"], 42, INPUTS, bias=True, activation="swiglu"),
    "f16_swiglu": Matmul(WEIGHT_FORMATS["f16"], 64, INPUTS, activation="swiglu"),
}
NORMS = {
    "norm": Norm("rms", INPUTS, 1e-2),
    "add_norm": Norm("rms", INPUTS, 1e-2, addend_scale=1.0),
    "norm_pack": Norm("rms", INPUTS, 1e-2, packing="float"),
    "add_norm_pack": Norm("rms", INPUTS, 1e-2, addend_scale=1.0, packing="quantized"),
}
ROUNDING_ERRORS = {4: 0.115, 5: 0.05, 6: 0.025}  # of weights and inputs together, by bits; others stay within 0.01


@pytest.fixture(scope="module")
def run(every_isa):
    packers = {f"pack_{packing}": PackInput(INPUTS, packing) for packing in get_args(InputPacking)}
    embeddings = {f"embed_{name}": Embed(format, OUTPUTS, INPUTS) for name, format in WEIGHT_FORMATS.items()}
    return Library(every_isa, packers | MATMULS | embeddings | NORMS, CAPACITY)


def integers_of(packed):
    return packed[..., :8].copy().view(np.int8)


def unpack(packed):
    """Returns the rows that a matmul sees, padding included."""
    if packed.dtype == np.int32:
        scales = packed[..., 8:9].view(np.float32)
        packed = integers_of(packed) * scales.astype(float)
    return packed.transpose(1, 0, 2).reshape(packed.shape[1], -1)


def multiply(run, name, x, weight, bias=None):
    """Returns the product, and the rows as they were packed for it."""
    packing = MATMULS[name].format.input_packing
    result = run(name, rows=len(x), x=run(f"pack_{packing}", x=x), weight=weight, bias=bias)
    return result, unpack(run(f"pack_{packing.removesuffix('_8bit')}", x=x))[:, :INPUTS]


def test_pack(run, rng):
    x = normal(rng, 9, INPUTS) * np.logspace(-8, 8, 9, dtype=np.float32)[:, None]
    x[4, 32:64] = 0
    assert_same_bits(unpack(run("pack_float", x=x)), pad(x, 1, 8))

    packed = run("pack_quantized", x=x)
    padded = pad(x, 1, 32)
    steps = np.abs(padded).reshape(9, 3, 32).max(axis=-1).repeat(32, axis=1) / 127
    assert (np.abs(unpack(packed) - padded) <= 0.5001 * steps).all()
    for bits, word in ISAS[run.isa].offset_words.items():
        assert (packed[..., word] == integers_of(packed).sum(axis=-1) * -(2 ** (bits - 1))).all()
    first_half = integers_of(packed)[..., :16].sum(axis=-1)
    assert (packed[..., RECORD_HALF_OFFSET] == first_half * -(2 ** (ISAS[run.isa].halves_bits - 1))).all()


@pytest.mark.parametrize("name", MATMULS)
def test_matmul(run, rng, name):
    op = MATMULS[name]
    matrix = normal(rng, op.out_features, INPUTS) / 4
    bias = normal(rng, op.out_features) * op.bias
    x = normal(rng, 130, INPUTS)
    if op.activation == "swiglu":
        matrix = interleave(*np.split(matrix, 2))
        bias = interleave(*np.split(bias, 2))
    exact = x.astype(float) @ matrix.T + bias
    weights = {"weight": op.format.encode(matrix), "bias": pad(bias, PANEL)}

    result, seen = multiply(run, name, x, **weights)
    assert_close(result, op.reference(seen, **weights)["result"], 2e-5)
    sums = Matmul(op.format, len(matrix), INPUTS, bias=True).reference(seen, **weights)["result"]
    assert np.linalg.norm(sums - exact) < ROUNDING_ERRORS.get(op.format.bits, 0.01) * np.linalg.norm(exact)

    for rows in (1, 2, 3, 4, 5, 9, 25):
        assert_same_bits(multiply(run, name, x[-rows:], **weights)[0], result[-rows:])
    for threads in (2, 5):
        with run.threads(threads):
            assert_same_bits(multiply(run, name, x, **weights)[0], result)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_extreme_integers_do_not_saturate(run, rng, name):
    extremes = (0x00, 0xFF)
    weight = np.zeros(WEIGHT_FORMATS[name].packed_shape(OUTPUTS, INPUTS), np.int32)
    panels = weight.view(np.uint8)
    panels[0] = extremes[0]
    panels[1] = extremes[1]
    panels[2] = rng.choice(extremes, panels[2].shape)
    weight[..., INTEGER_FORMATS[name].scales_start :].view(np.float16)[:] = 1  # the scales and the offsets
    x = rng.choice(np.float32([-127, 127]), (25, INPUTS))
    x[0] = 127
    x[1] = -127
    x[2, 1::3] = 0
    for rows in (x, x[:5], x[:4], x[:3], x[:1]):
        assert (multiply(run, name, rows, weight)[0] == MATMULS[name].reference(rows, weight)["result"]).all()


@pytest.mark.parametrize("name", ["f16", "q8", "q4"])
def test_subnormal_halves_keep_their_value(run, rng, name):
    weight = WEIGHT_FORMATS[name].encode(normal(rng, OUTPUTS, INPUTS) * 2e-5)
    result, seen = multiply(run, name, normal(rng, 3, INPUTS) * 1e4, weight, np.zeros(3 * PANEL, np.float32))
    assert_close(result, MATMULS[name].reference(seen, weight)["result"])


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_embed(run, rng, name):
    step = neutral_step(CAPACITY)
    step.row_count[0] = OUTPUTS + 1
    step.row_token[: step.rows] = [*rng.permutation(OUTPUTS), 5000]  # a drafter's table may be short
    table = WEIGHT_FORMATS[name].encode(normal(rng, OUTPUTS, INPUTS))
    expected = run.operators[f"embed_{name}"].reference(step, table)["result"]
    assert (run(f"embed_{name}", step, table=table) == expected).all()


@pytest.mark.parametrize("name", NORMS)
def test_a_fused_norm_gives_the_bits_of_its_parts(run, rng, name):
    op = NORMS[name]
    x = normal(rng, 9, INPUTS)
    addend = normal(rng, 9, INPUTS) * op.adds
    weight = normal(rng, INPUTS)
    x[2] = 0
    addend[2] = 0
    result = run(name, x=x, addend=addend, weight=weight)
    total = x + addend
    if op.adds:
        written, result = result
        assert (written == total).all()
    plain = run("norm", x=total, weight=weight)
    assert_close(plain, NORMS["norm"].reference(total, weight)["result"])
    assert_same_bits(result, run(f"pack_{op.packing}", x=plain) if op.packing else plain)
