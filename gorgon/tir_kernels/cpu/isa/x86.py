"""int8 dot products on x86-64."""

import functools
import operator
from collections.abc import Sequence

from tvm import tirx

from gorgon.formats.weights.layout import RECORD_OFFSET, RECORD_VALUES, WeightFormat
from gorgon.tir_kernels.cpu.isa.base import Held, Isa
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, cast
from gorgon.tir_kernels.dsl.vector import splat


class WithF16c(Isa):
    def to_float(self, k: Builder, value: Expr) -> Expr:
        return cast(value, "float32")


class Avx512Vnni(WithF16c):
    lanes = 16
    matmul_columns = 2
    matmul_rows = 4
    attention_lanes = 64
    attention_queries = 6
    prefetches = (2, 6144), (1, 1152)  # the near one keeps loads from queueing behind the far one

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        return (k.let(self.view(weights, 8)),)

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        name = "llvm.x86.avx512.vpdpbusd.512"
        return tirx.call_llvm_pure_intrin(self.integers(32), name, dot, weights[0], self.view(values, 8))


class Avx2(WithF16c):
    """vpmaddubsw saturates at 16 bits. Narrow weights leave room to add several words before widening, and 8-bit ones
    go in as magnitudes."""

    lanes = 8
    attention_queries = 6

    def decoded_bits(self, format: WeightFormat) -> int:
        return format.bits

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        if bits < 8:
            return (k.let(self.view(weights, 8)),)
        signed = k.let(self.view(weights ^ (0x80808080 - 2**32), 8))
        return k.let(self._call(8, "psign.b", signed, signed)), signed

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int) -> list[list[Expr]]:
        return [[self._dot(k, column, record, bits) for column in zip(*weights, strict=True)] for record in records]

    def _dot(self, k: Builder, weights: Sequence[Sequence[Expr]], record: Array, bits: int) -> Expr:
        inputs, run = self.broadcasts(k, record, RECORD_VALUES), 2 ** max(7 - bits, 0)
        dot = splat(0 if bits == 8 else record[RECORD_OFFSET[4]], self.lanes, "int32") * 2 ** (bits - 4)
        for first in range(0, RECORD_VALUES, run):
            halves = functools.reduce(operator.add, map(self._products, weights[first : first + run], inputs))
            dot = k.let(dot + self._call(32, "pmadd.wd", halves, splat(1, 16, "int16")))
        return dot

    def _products(self, weights: Sequence[Expr], values: Expr) -> Expr:
        magnitudes, *signs = weights
        values = self._call(8, "psign.b", self.view(values, 8), *signs) if signs else self.view(values, 8)
        return self._call(16, "pmadd.ub.sw", magnitudes, values)

    def _call(self, result_bits: int, name: str, *operands: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(self.integers(result_bits), f"llvm.x86.avx2.{name}", *operands)
