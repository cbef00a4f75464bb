"""int8 dot products on x86-64."""

from collections.abc import Sequence

from tvm import tirx

from gorgon.formats.weights.symmetric import INPUT_WORDS, SymmetricFormat
from gorgon.tir_kernels.cpu.isa.base import RECORD_OFFSET, SIGN_BITS, Held, Isa
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, cast
from gorgon.tir_kernels.dsl.vector import splat


class WithF16c(Isa):
    def to_float(self, k: Builder, value: Expr) -> Expr:
        return cast(value, "float32")


class Avx512Vnni(WithF16c):
    """vpdpbusd multiplies unsigned weights by signed inputs, and adds four products to each 32-bit lane."""

    lanes = 16
    matmul_columns = 2
    matmul_rows = 4
    attention_lanes = 64
    attention_queries = 6
    prefetches = (2, 6144), (1, 1152)  # the near one keeps loads from queueing behind the far one
    quantized_balance = 10.0
    float_balance = 3.0

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        return (k.let(self.as_integers(weights, 8)),)

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        name = "llvm.x86.avx512.vpdpbusd.512"
        return tirx.call_llvm_pure_intrin(self.integer_type(32), name, dot, weights[0], self.as_integers(values, 8))


class Avx2(WithF16c):
    """vpmaddubsw adds pairs of products, and saturates at 16 bits.

    Narrow weights leave room to add several input words before widening. 8-bit ones would overflow with their bias, so
    they go in as magnitudes, and their signs move to the inputs.
    """

    lanes = 8
    quantized_balance = 4.5
    float_balance = 2.0
    attention_queries = 6

    def decoded_bits(self, format: SymmetricFormat) -> int:
        return format.bits

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        if bits < 8:
            return (k.let(self.as_integers(weights, 8)),)
        signed = k.let(self.as_integers(weights ^ SIGN_BITS, 8))
        magnitudes = k.let(self._call(8, "psign.b", signed, signed))
        return magnitudes, signed

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int) -> list[list[Expr]]:
        columns = list(zip(*weights, strict=True))
        return [[self._dot(k, column, record, bits) for column in columns] for record in records]

    def _dot(self, k: Builder, weights: Sequence[Sequence[Expr]], record: Array, bits: int) -> Expr:
        inputs = self.broadcasts(k, record, INPUT_WORDS)
        run = 2 ** max(7 - bits, 0)  # input words whose products fit 16 bits together
        # The bias of 5-bit and 6-bit weights is a multiple of that of 4-bit ones.
        offset = 0 if bits == 8 else record[RECORD_OFFSET[4]]
        dot = splat(offset, self.lanes, "int32") * 2 ** (bits - 4)
        ones = splat(1, 2 * self.lanes, "int16")
        for first in range(0, INPUT_WORDS, run):
            halves = self._products(weights[first], next(inputs))
            for held in weights[first + 1 : first + run]:
                halves = halves + self._products(held, next(inputs))
            dot = k.let(dot + self._call(32, "pmadd.wd", halves, ones))
        return dot

    def _products(self, weights: Sequence[Expr], values: Expr) -> Expr:
        magnitudes, *signs = weights
        inputs = self.as_integers(values, 8)
        if signs:
            inputs = self._call(8, "psign.b", inputs, *signs)
        return self._call(16, "pmadd.ub.sw", magnitudes, inputs)

    def _call(self, result_bits: int, name: str, *operands: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(self.integer_type(result_bits), f"llvm.x86.avx2.{name}", *operands)
