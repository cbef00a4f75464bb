"""The layouts of AWQ and GPTQ, which store a matrix as `qweight`, `qzeros` and `scales`.

             qweight                     qzeros                      scales
GPTQ         [packed inputs, outputs]    [groups, packed outputs]    [groups, outputs]
AWQ's GEMM   [inputs, packed outputs]    [groups, packed outputs]    [groups, outputs]
AWQ's GEMV   [outputs, packed inputs]    [outputs, packed groups]    [outputs, groups], with spare groups
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gorgon.checkpoints.quantized.matrix import QuantizedMatrix, group_size_of, packed_rows
from gorgon.checkpoints.quantized.schemes import Scheme
from gorgon.checkpoints.quantized.tensors import Malformed, StoredTensors, unpack_down
from gorgon.support.arithmetic import ceil_div

_AWQ_BITS = 4
_AWQ_FIELDS = 8  # of a word
_GEMM_ORDER = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # a word holds the even outputs first


def qweight_matrix(stored: StoredTensors, scheme: Scheme, name: str) -> tuple[str, QuantizedMatrix] | None:
    """If a stored tensor holds a matrix's codes, returns that matrix with the name that transformers has for it."""
    if not name.endswith(".qweight"):
        return None
    module = name.removesuffix(".qweight")
    layout = {"awq-gemm": _awq_gemm, "awq-gemv": _awq_gemv}.get(scheme.layout, _gptq)
    matrix = layout(stored, scheme, module)
    # In an MLP without a gate, AWQ divides the activation's outputs by scales that it cannot fold into a matrix.
    if module.endswith(".c_proj") and (divisors := module.removesuffix("c_proj") + "act.scales") in stored:
        matrix = replace(matrix, divisors=stored.take(divisors, (1, matrix.inputs), "float"))
    return f"{module}.weight", matrix


def _awq_gemm(stored: StoredTensors, scheme: Scheme, module: str) -> QuantizedMatrix:
    inputs, words = stored.shape(f"{module}.qweight", 2)
    groups, _ = stored.shape(f"{module}.scales", 2)
    outputs = words * _AWQ_FIELDS
    codes = stored.take(f"{module}.qweight", (words, inputs), "int32", transposed=True)
    scales = stored.take(f"{module}.scales", (outputs, groups), "float", transposed=True)
    zeros = None
    if scheme.asymmetric or f"{module}.qzeros" in stored:
        packed_zeros = stored.take(f"{module}.qzeros", (words, groups), "int32", transposed=True)
        zeros = partial(unpack_down, packed_zeros, _AWQ_BITS, order=_GEMM_ORDER)
    return QuantizedMatrix(
        (outputs, inputs),
        "int",
        _AWQ_BITS,
        partial(unpack_down, codes, _AWQ_BITS, order=_GEMM_ORDER),
        scales.floats,
        group_size_of(scales.name, inputs, groups, scheme.group_sizes),
        zeros,
    )


def _awq_gemv(stored: StoredTensors, scheme: Scheme, module: str) -> QuantizedMatrix:
    outputs, words = stored.shape(f"{module}.qweight", 2)
    _, zero_words = stored.shape(f"{module}.qzeros", 2)
    inputs = words * _AWQ_FIELDS
    [group_size] = scheme.group_sizes or (inputs,)
    groups = ceil_div(inputs, group_size)
    zero_words = max(zero_words, ceil_div(groups, _AWQ_FIELDS))
    codes = stored.take(f"{module}.qweight", (outputs, words), "int32")
    zeros = stored.take(f"{module}.qzeros", (outputs, zero_words), "int32")
    scales = stored.take(f"{module}.scales", (outputs, zero_words * _AWQ_FIELDS), "float")
    return QuantizedMatrix(
        (outputs, inputs),
        "int",
        _AWQ_BITS,
        packed_rows(codes, _AWQ_BITS, inputs),
        lambda *rows: scales.floats(*rows)[:, :groups],
        group_size,
        packed_rows(zeros, _AWQ_BITS, groups),
    )


def _gptq(stored: StoredTensors, scheme: Scheme, module: str) -> QuantizedMatrix:
    words, outputs = stored.shape(f"{module}.qweight", 2)
    groups, zero_words = stored.shape(f"{module}.qzeros", 2)
    codes = stored.take(f"{module}.qweight", (outputs, words), "int", transposed=True)
    zeros = stored.take(f"{module}.qzeros", (zero_words, groups), "int", transposed=True)
    scales = stored.take(f"{module}.scales", (outputs, groups), "float", transposed=True)
    bits = next((bits for bits in scheme.bits if ceil_div(outputs * bits, zeros.item_bits) == zero_words), None)
    if bits is None:
        raise Malformed(f"{zeros.name!r} does not hold {outputs} zero points of {scheme.bits[0]} bits for each group")

    inputs = words * codes.item_bits // bits
    order = None
    if f"{module}.g_idx" in stored:
        [inputs] = stored.shape(f"{module}.g_idx", 1)
        order = stored.take(f"{module}.g_idx", (1, inputs), "int")
        if ceil_div(inputs * bits, codes.item_bits) != words:
            raise Malformed(f"{codes.name!r} does not hold the {inputs} inputs of {order.name!r}")

    def zero_points(expert: int, start: int, stop: int) -> np.ndarray:
        fields = unpack_down(zeros, bits, expert, start, stop)
        # The first format stores one less than the zero point, modulo the field's range.
        return (fields + 1) & (2**bits - 1) if scheme.layout == "gptq-v1" else fields

    group_size = group_size_of(scales.name, inputs, groups, scheme.group_sizes)
    rows = packed_rows(codes, bits, inputs)
    return QuantizedMatrix((outputs, inputs), "int", bits, rows, scales.floats, group_size, zero_points, order)
