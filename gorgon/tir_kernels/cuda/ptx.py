"""The GPU instructions that CUDA C has no name for. Each becomes a one-line function ahead of the generated kernels."""

import functools
import re
from dataclasses import dataclass

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Register
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr

# By operand code: the C type and the constraint. "s" is a pointer into shared memory.
_OPERANDS = {"r": ("int", "r"), "f": ("float", "f"), "l": ("const void*", "l"), "s": ("const void*", "r")}
_DTYPES = {"r": "int32", "f": "float32"}
_DEFINED: dict[str, "Instruction"] = {}


@dataclass(frozen=True)
class Instruction:
    """Operands are numbered in the order of the fields."""

    name: str
    text: str
    outputs: str = ""
    updates: str = ""
    inputs: str = ""
    ordered: bool = True  # it stays where it is among loads and stores

    def __post_init__(self) -> None:
        _DEFINED[self.name] = self

    def __call__(self, k: Builder, *operands: Expr | Register) -> list[Expr]:
        """Takes the registers that it updates, then its inputs. Returns its outputs."""
        outputs = [k.register(0, _DTYPES[code]) for code in self.outputs]
        arguments = [each.live if isinstance(each, Register) else each for each in (*outputs, *operands)]
        k.evaluate(tirx.call_extern("void", self.name, *arguments))
        return [register.value for register in outputs]

    @property
    def definition(self) -> str:
        parameters, written, read = list[str](), list[str](), list[str]()
        kinds = [("=", self.outputs), ("+", self.updates), ("", self.inputs)]
        for index, (mode, code) in enumerate((mode, code) for mode, codes in kinds for code in codes):
            c_type, constraint = _OPERANDS[code]
            value = f"(unsigned)__cvta_generic_to_shared(a{index})" if code == "s" else f"a{index}"
            parameters.append(f"{c_type}{'&' if mode else ''} a{index}")
            (written if mode else read).append(f'"{mode}{constraint}"({value})')
        operands = f"{', '.join(written)} : {', '.join(read)}" + (' : "memory"' if self.ordered else "")
        statement = f'asm{" volatile" * self.ordered}("{self.text}" : {operands});'
        return f"__device__ __forceinline__ void {self.name}({', '.join(parameters)}) {{ {statement} }}"


def definitions(source: str) -> list[str]:
    """Of the instructions that `source` uses."""
    return [_DEFINED[name].definition for name in sorted(set(re.findall(r"\bptx_\w+", source)))]


def _list(start: int, count: int) -> str:
    return "{" + ", ".join(f"%{index}" for index in range(start, start + count)) + "}"


def _pure(name: str, text: str, outputs: str, inputs: str) -> Instruction:
    return Instruction(name, text, outputs, inputs=inputs, ordered=False)


# Pairs of float16 values in an int32, the first in its low half.
to_halves = _pure("ptx_to_halves", "cvt.rn.f16x2.f32 %0, %2, %1;", "r", "ff")
from_half = _pure("ptx_from_half", "{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, a;}", "f", "r")
multiply_halves = _pure("ptx_multiply_halves", "mul.rn.f16x2 %0, %1, %2;", "r", "rr")
fma_halves = _pure("ptx_fma_halves", "fma.rn.f16x2 %0, %1, %2, %3;", "r", "rrr")
and_or = _pure("ptx_and_or", "lop3.b32 %0, %1, %2, %3, 0xEA;", "r", "rrr")
permute = _pure("ptx_permute", "prmt.b32 %0, %1, %2, %3;", "r", "rrr")
exp2 = _pure("ptx_exp2", "ex2.approx.ftz.f32 %0, %1;", "f", "f")
reciprocal = _pure("ptx_reciprocal", "rcp.approx.ftz.f32 %0, %1;", "f", "f")

# 16 bytes to shared memory, in the background. With a size of 0 they are zeros, and nothing is read.
copy_async = Instruction("ptx_copy_async", "cp.async.cg.shared.global [%0], [%1], 16, %2;", inputs="slr")
copy_word_async = Instruction("ptx_copy_word_async", "cp.async.ca.shared.global [%0], [%1], 4;", inputs="sl")
commit_copies = Instruction("ptx_commit_copies", "cp.async.commit_group;")

# Four 8 x 8 matrices of halves, whose rows' addresses the lanes give.
_LOAD_MATRICES = "ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
load_matrices = Instruction("ptx_load_matrices", _LOAD_MATRICES.format(""), "rrrr", inputs="s")
load_transposed = Instruction("ptx_load_transposed", _LOAD_MATRICES.format(".trans"), "rrrr", inputs="s")

# A warp adds [16 x 16] @ [16 x 8] to its sums.
mma = Instruction(
    "ptx_mma",
    f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {_list(0, 4)}, {_list(4, 4)}, {_list(8, 2)}, {_list(0, 4)};",
    updates="ffff",
    inputs="rrrrrr",
    ordered=False,
)

# From compute capability 9.0 on, a kernel may start while the one before it ends.
await_inputs = Instruction("ptx_await_inputs", "griddepcontrol.wait; griddepcontrol.launch_dependents;")

# Hopper's matrix products run in the background, for four warps at once.
show_to_wgmma = Instruction("ptx_show_to_wgmma", "fence.proxy.async.shared::cta;")
begin_wgmma = Instruction("ptx_begin_wgmma", "wgmma.fence.sync.aligned;")
commit_wgmma = Instruction("ptx_commit_wgmma", "wgmma.commit_group.sync.aligned;")
pin = Instruction("ptx_pin", "", updates="f")  # keeps a sum from being read before the wait for it
settle = Instruction("ptx_settle", "", inputs="r")  # has an operand computed before the products begin


@functools.cache
def await_copies(pending: int) -> Instruction:
    return Instruction(f"ptx_await_copies_{pending}", f"cp.async.wait_group {pending};")


@functools.cache
def await_wgmma(pending: int) -> Instruction:
    return Instruction(f"ptx_await_wgmma_{pending}", f"wgmma.wait_group.sync.aligned {pending};")


@functools.cache
def wgmma(columns: int) -> Instruction:
    """Each warp's part is as in `mma`. The last inputs are the halves of a descriptor of the right-hand matrix."""
    sums = columns // 2
    text = (
        f"{{.reg .b64 d; mov.b64 d, {_list(sums + 4, 2)}; wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 "
        f"{_list(0, sums)}, {_list(sums, 4)}, d, 1, 1, 1, 0;}}"
    )
    return Instruction(f"ptx_wgmma_{columns}", text, updates="f" * sums, inputs="rrrrrr")
