"""int8 dot products on 64-bit ARM."""

from gorgon.tir_kernels.builder import Builder, Expr, cast
from gorgon.tir_kernels.cpu.isa import Isa


class Neon(Isa):
    attention_queries = 5

    def to_float(self, k: Builder, value: Expr) -> Expr:
        return cast(value, "float32")
