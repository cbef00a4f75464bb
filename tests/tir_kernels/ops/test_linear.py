from dataclasses import replace

import numpy as np

from gorgon.formats.state import IMAGE_ROW, Place
from gorgon.formats.weights import INTEGER_FORMATS, PANEL, WEIGHT_FORMATS, Codes
from gorgon.formats.weights.base import interleave, pad
from gorgon.tir_kernels.ops.activations import GATE_FUNCTIONS, ClampedSwiglu, is_gated
from gorgon.tir_kernels.ops.linear import Activate, Dequantize, Embed, Matmul, PackInput
from gorgon.tir_kernels.ops.norms import Norm
from tests.support.numerics import normal
from tests.support.programs import CAPACITY
from tests.tir_kernels.ops.cases import Case, Chain, on
from tests.tir_kernels.ops.lockstep import FLOAT32_ERROR
from tests.tir_kernels.ops.rounding import exactly_packed

INPUTS = 77  # fills no group
OUTPUTS = 70  # fills no panel
ONE_OF_EACH_KIND = ("f16", "q4", "q4_offset", "q6_halves", "iq4")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "sigmoid", "tanh")
ACTIVATIONS += (*GATE_FUNCTIONS, ClampedSwiglu(1.3, 1.5))
EXACT = {"rtol": 0, "atol": 0}

# A GPU has a kernel for up to 8, 16, 32 and 64 rows, and each is slow to compile for the emulator.
FEW_ROWS = replace(CAPACITY, rows=8)
MANY_ROWS = replace(CAPACITY, rows=136)
ROW_COUNTS = (1, 2, 3, 7, 8, 9, 16, 25, 33, 64, 65, 130, 136)


def matmul(format, outputs=OUTPUTS, inputs=INPUTS, bias=False, activation=None, **options):
    op = Matmul(WEIGHT_FORMATS[format], outputs, inputs, bias, activation)
    capacity = options.pop("capacity", FEW_ROWS)
    chain = Chain(PackInput(inputs, op.format.input_packing), op)
    return Case(chain, name=f"{op.label}-{capacity.rows}rows", capacity=capacity, **options)


def random_weights(rng, op):
    """Returns the packed matrix and the padded bias."""
    matrix = normal(rng, op.out_features, op.in_features) * 2 / op.in_features**0.5
    bias = normal(rng, op.out_features) * op.bias
    if is_gated(op.activation):
        matrix = interleave(*np.split(matrix, 2))
        bias = interleave(*np.split(bias, 2))
    return {"weight": op.format.encode(matrix), "bias": pad(bias, PANEL)}


def every_code(rng, format):
    """Returns a packed matrix with the codes that rounding never gives, too, and with scales of either sign."""
    codes = rng.integers(2**format.bits, size=(OUTPUTS, INPUTS), dtype=np.uint8)
    scales, offsets = normal(rng, 2, OUTPUTS, -(-INPUTS // format.scale_group))
    return format.repack(Codes(format.name, codes, scales, offsets if format.has_offsets else None))


PLAIN_MATMULS = {format: matmul(format) for format in WEIGHT_FORMATS}


@on(
    *PLAIN_MATMULS.values(),
    matmul("f32", 65, capacity=MANY_ROWS),
    matmul("f32", 7, bias=True, activation="silu"),
    matmul("f16", bias=True, capacity=MANY_ROWS),
    matmul("f16", 64, activation="geglu_tanh"),
    matmul("q8", 7, bias=True, activation="gelu"),
    # So many inputs that a GPU divides them among warps, and among blocks (split-K).
    matmul("q4", 42, 530, bias=True, activation="swiglu", capacity=MANY_ROWS),
    *(matmul(format, inputs=530, capacity=MANY_ROWS, slow=True) for format in WEIGHT_FORMATS),
    *(matmul("q8", 42, activation=each, slow=True) for each in ACTIVATIONS),
    # So many outputs that a GPU takes its tallest tiles.
    *(matmul(format, 12000, 130, capacity=MANY_ROWS, slow=True) for format in ONE_OF_EACH_KIND),
    # So many inputs that blocks divide them for few rows too.
    matmul("q4", 100, 8500, capacity=MANY_ROWS, slow=True),
)
def test_matmul(run, case, rounding, rng):
    op = case.operator(Matmul)
    weights = random_weights(rng, op)
    most = exactly_packed(rng, case.capacity.rows, op.in_features)
    whole = run(x=most, **weights, rtol=1e-6, atol=rounding.matmul_error(op, most, 0, **weights))["result"]
    for rows in [count for count in ROW_COUNTS if count < case.capacity.rows]:
        assert (run(x=most[-rows:], **weights, compare=False)["result"] == whole[-rows:]).all(), rows

    x = normal(rng, 8, op.in_features)
    x_error = rounding.packing_error(x, op.format.input_packing)
    run(x=x, **weights, rtol=1e-6, atol=rounding.matmul_error(op, x, x_error, **weights))


@on(*(PLAIN_MATMULS[format] for format in INTEGER_FORMATS))
def test_each_weight_of_a_matmul_alone(run, case, rounding, rng):
    op = case.operator(Matmul)
    weight = every_code(rng, op.format)
    for x in np.array_split(127 * np.eye(INPUTS, dtype=np.float32), -(-INPUTS // case.capacity.rows)):
        error = rounding.matmul_error(op, x, 0, weight)
        run(x=x, weight=weight, rtol=1e-6, atol=error)


def unpacked(packer):
    """Follows an operator that packs with a matmul by the identity, which either format holds exactly."""
    format = WEIGHT_FORMATS["q4" if packer.packing == "quantized" else "f16"]
    return Case(Chain(packer, Matmul(format, INPUTS, INPUTS)), name=packer.label, capacity=FEW_ROWS)


def identity(case):
    return case.operator(Matmul).format.encode(np.eye(INPUTS, dtype=np.float32))


@on(unpacked(PackInput(INPUTS, "float")), unpacked(PackInput(INPUTS, "quantized")))
def test_packing_keeps_tiny_and_huge_rows(run, case, op, rounding, rng):
    x = normal(rng, 8, INPUTS) * np.logspace(-8, 8, 8, dtype=np.float32)[:, None]
    x[4, 32:64] = 0
    x[5] = 0
    run(x=x, weight=identity(case), rtol=1e-6, atol=rounding.packing_error(x, op.packing))


@on(
    unpacked(Norm("rms", INPUTS, 1e-2, packing="float")),
    unpacked(Norm("rms", INPUTS, 1e-2, addend_scale=1.0, packing="quantized")),
    unpacked(Norm("layer", INPUTS, 1e-2, packing="quantized")),
)
def test_a_norm_packs_its_result(run, case, op, rounding, rng):
    inputs = {name: normal(rng, 7, INPUTS) for name in op.inputs if name in ("x", "addend")}
    inputs |= {name: normal(rng, INPUTS) for name in op.inputs if name in ("weight", "bias")}
    error = rounding.packing_error(op.reference(**inputs)["result"], op.packing) + FLOAT32_ERROR
    run(**inputs, matmul_weight=identity(case), rtol=1e-6, atol={"total": 0, "result": error})


@on(*(Case(Activate(each, 21), capacity=FEW_ROWS) for each in ACTIVATIONS))
def test_activation(run, op, rng):
    x = normal(rng, 8, op.inputs["x"].shape[1]) * 3
    x[0, :4] = (200, -200, 0, 1e-30)
    run(x=x)


@on(*(Dequantize(format, OUTPUTS, INPUTS) for format in WEIGHT_FORMATS.values()))
def test_dequantize(run, op, rng):
    run(weight=op.format.encode(normal(rng, OUTPUTS, INPUTS)), **EXACT)
    if op.format.name in INTEGER_FORMATS:
        run(weight=every_code(rng, op.format), **EXACT)


@on(*(Case(Embed(format, OUTPUTS, INPUTS, image_entry=3), capacity=MANY_ROWS) for format in WEIGHT_FORMATS.values()))
def test_embed(run, op, step, rng):
    step.row_count[0] = OUTPUTS + 2
    step.row_token[: step.rows] = [*rng.permutation(OUTPUTS), IMAGE_ROW, 5000]  # a drafter's table may be short
    run(table=op.format.encode(normal(rng, OUTPUTS, INPUTS)), **EXACT)


@on(Case(Embed(WEIGHT_FORMATS["f16"], OUTPUTS, 300, by_position=True), capacity=FEW_ROWS))
def test_embed_by_position(run, op, step, rng):
    step.row_count[0] = 5
    step.row_place[:5, Place.POSITION] = (33, 0, 69, 70, 200)
    run(table=op.format.encode(normal(rng, op.entries, op.width)), **EXACT)
