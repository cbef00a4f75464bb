"""Micro-kernels, one small class per instruction set."""

from gorgon.tir_kernels.cpu.isa.arm import DotProduct, I8mm, Neon
from gorgon.tir_kernels.cpu.isa.base import Isa
from gorgon.tir_kernels.cpu.isa.x86 import Avx2, Avx512, Avx512Vnni, AvxVnni

ISAS: dict[str, Isa] = {
    "avx512_vnni": Avx512Vnni(),
    "avx_vnni": AvxVnni(),
    "avx512": Avx512(),
    "avx2": Avx2(),
    "i8mm": I8mm(),
    "dotprod": DotProduct(),
    "neon": Neon(),
    "portable": Isa(),
}
