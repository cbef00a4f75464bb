"""int8 dot products on x86-64."""

from collections.abc import Sequence

from tvm import tirx

from gorgon.tir_kernels.builder import Builder, Expr, cast
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.vector import splat


class WithF16c(Isa):
    def to_float(self, k: Builder, value: Expr) -> Expr:
        return cast(value, "float32")


class Avx512Vnni(WithF16c):
    lanes = 16
    matmul_columns = 2
    matmul_rows = 4
    attention_lanes = 64
    attention_queries = 6

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        return (k.let(self.view(weights, 8)),)

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        name = "llvm.x86.avx512.vpdpbusd.512"
        return tirx.call_llvm_pure_intrin(self.integers(32), name, dot, weights[0], self.view(values, 8))


class Avx2(WithF16c):
    """vpmaddubsw saturates at 16 bits: a whole 4-bit group fits, and 8-bit weights go in as magnitudes."""

    lanes = 8
    matmul_rows = 4
    attention_queries = 5

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        if bits == 4:
            return (k.let(self.view(weights, 8)),)
        signed = k.let(self.view(weights ^ (0x80808080 - 2**32), 8))
        return k.let(self._call(8, "psign.b", signed, signed)), signed

    def start(self, offset: Expr, bits: int) -> Expr:
        return splat(0, 16, "int16") if bits == 4 else splat(0, 8, "int32")

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        values = self.view(values, 8)
        if bits == 4:
            return dot + self._call(16, "pmadd.ub.sw", weights[0], values)
        magnitudes, signed = weights
        return dot + self._widen(self._call(16, "pmadd.ub.sw", magnitudes, self._call(8, "psign.b", values, signed)))

    def finish(self, dot: Expr, offset: Expr, bits: int) -> Expr:
        return self._widen(dot) + offset if bits == 4 else dot

    def _widen(self, halves: Expr) -> Expr:
        return self._call(32, "pmadd.wd", halves, splat(1, 16, "int16"))

    def _call(self, result_bits: int, name: str, *operands: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(self.integers(result_bits), f"llvm.x86.avx2.{name}", *operands)
