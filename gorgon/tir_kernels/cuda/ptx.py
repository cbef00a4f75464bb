"""The PTX instructions that CUDA C has no name for without its headers. Each becomes a one-line device function."""

from dataclasses import dataclass

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Register
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Number
from gorgon.tir_kernels.dsl.names import mark_as_plumbing

mark_as_plumbing(__name__)

MAX_PENDING_COPIES = 4  # groups that a wait can leave in flight


@dataclass(frozen=True)
class _OperandKind:
    c_type: str
    constraint: str  # of inline assembly
    conversion: str = "{}"  # from the argument to the operand


_OPERAND_KINDS = {
    "r": _OperandKind("int", "r"),
    "f": _OperandKind("float", "f"),
    "l": _OperandKind("const void*", "l"),  # an address in global memory
    "s": _OperandKind("const void*", "r", "(unsigned)__cvta_generic_to_shared({})"),  # and in shared memory
}
_RESULT_TYPES = {"r": "int32", "f": "float32"}


@dataclass(frozen=True)
class Instruction:
    """Inline assembly. Each operand is a letter of `_OPERAND_KINDS`, and they are numbered in the fields' order."""

    name: str
    text: str
    outputs: str = ""
    updates: str = ""  # these are both read and written
    inputs: str = ""
    pure: bool = False  # whether the compiler may move it past loads and stores, or drop it

    def __call__(self, k: Builder, *operands: Number | Register) -> list[Expr]:
        """Takes the registers that it updates, then its inputs, and returns its outputs."""
        results = [k.register(0, _RESULT_TYPES[letter]) for letter in self.outputs]
        arguments = [each.live if isinstance(each, Register) else each for each in (*results, *operands)]
        k.evaluate(tirx.call_extern("void", self.function_name, *arguments))
        return [result.value for result in results]

    @property
    def function_name(self) -> str:
        return f"ptx_{self.name}"

    @property
    def definition(self) -> str:
        """The function in CUDA C. It takes what it writes by reference."""
        letters = self.outputs + self.updates + self.inputs
        modifiers = ["="] * len(self.outputs) + ["+"] * len(self.updates) + [""] * len(self.inputs)
        parameters = []
        written: list[str] = []
        read: list[str] = []
        for index, (letter, modifier) in enumerate(zip(letters, modifiers, strict=True)):
            kind = _OPERAND_KINDS[letter]
            name = f"a{index}"
            parameters.append(f"{kind.c_type}& {name}" if modifier else f"{kind.c_type} {name}")
            operands = written if modifier else read
            operands.append(f'"{modifier}{kind.constraint}"({kind.conversion.format(name)})')
        body = f'"{self.text}" : {", ".join(written)} : {", ".join(read)}'
        statement = f"asm({body});" if self.pure else f'asm volatile({body} : "memory");'
        return f"__device__ __forceinline__ void {self.function_name}({', '.join(parameters)}) {{ {statement} }}"


INSTRUCTIONS: list[Instruction] = []  # all of them, for the prelude of the generated source


def _define(
    name: str, text: str, outputs: str = "", updates: str = "", inputs: str = "", pure: bool = False
) -> Instruction:
    INSTRUCTIONS.append(Instruction(name, text, outputs, updates, inputs, pure))
    return INSTRUCTIONS[-1]


def _arithmetic(name: str, text: str, output: str, inputs: str) -> Instruction:
    return _define(name, text, outputs=output, inputs=inputs, pure=True)


def _vector(first: int, count: int) -> str:
    """Returns a vector of consecutive operands, such as {%0, %1}."""
    return "{" + ", ".join(f"%{index}" for index in range(first, first + count)) + "}"


# An int32 holds a pair of float16 values, the first in its low half.
to_halves = _arithmetic("to_halves", "cvt.rn.f16x2.f32 %0, %2, %1;", "r", "ff")
from_half = _arithmetic("from_half", "{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, a;}", "f", "r")
scale_halves = [  # multiplies both by the low or by the high half of a word, which takes one machine instruction
    _arithmetic(
        f"scale_halves_{half}",
        f"{{.reg .b16 h0, h1; .reg .b32 s; mov.b32 {{h0, h1}}, %2; mov.b32 s, {{h{half}, h{half}}}; "
        "mul.rn.f16x2 %0, %1, s;}",
        "r",
        "rr",
    )
    for half in (0, 1)
]
scale_and_offset_halves = [  # the same, and adds that half of another word before it rounds
    _arithmetic(
        f"scale_and_offset_halves_{half}",
        f"{{.reg .b16 h0, h1, g0, g1; .reg .b32 s, o; mov.b32 {{h0, h1}}, %2; mov.b32 s, {{h{half}, h{half}}}; "
        f"mov.b32 {{g0, g1}}, %3; mov.b32 o, {{g{half}, g{half}}}; fma.rn.f16x2 %0, %1, s, o;}}",
        "r",
        "rrr",
    )
    for half in (0, 1)
]
fma_halves = _arithmetic("fma_halves", "fma.rn.f16x2 %0, %1, %2, %3;", "r", "rrr")

and_or = _arithmetic("and_or", "lop3.b32 %0, %1, %2, %3, 0xEA;", "r", "rrr")  # (a & b) | c
# ptxas loads a constant anew for each instruction that needs it in a register. Adding threadIdx.y, which is always
# zero, hides that it is one.
hold_constant = _arithmetic("hold_constant", "{.reg .b32 y; mov.u32 y, %%tid.y; add.s32 %0, %1, y;}", "r", "r")
# C leaves the overflow of an int undefined.
wrapping_add = _arithmetic("wrapping_add", "add.s32 %0, %1, %2;", "r", "rr")
wrapping_subtract = _arithmetic("wrapping_subtract", "sub.s32 %0, %1, %2;", "r", "rr")
# Each of the last input's four lowest nibbles picks one byte of the result from the eight bytes of the first two.
# If the nibble's top bit is set, the result has that byte's top bit eight times instead.
permute = _arithmetic("permute", "prmt.b32 %0, %1, %2, %3;", "r", "rrr")
exp2 = _arithmetic("exp2", "ex2.approx.ftz.f32 %0, %1;", "f", "f")
reciprocal = _arithmetic("reciprocal", "rcp.approx.ftz.f32 %0, %1;", "f", "f")

# Copies 16 bytes to shared memory in the background. With a size of 0 they are zeros, and nothing is read.
copy_async = _define("copy_async", "cp.async.cg.shared.global [%0], [%1], 16, %2;", inputs="slr")
copy_word_async = _define("copy_word_async", "cp.async.ca.shared.global [%0], [%1], 4;", inputs="sl")
copy_once_async = _define(
    "copy_once_async",
    "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
    "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, policy;}",
    inputs="slr",
)
commit_copies = _define("commit_copies", "cp.async.commit_group;")
await_copies = [  # by the number of groups that may stay in flight
    _define(f"await_copies_{pending}", f"cp.async.wait_group {pending};") for pending in range(MAX_PENDING_COPIES + 1)
]

# Starts to bring a multiple of 16 bytes into the L2 cache. It needs compute capability 9.0.
prefetch = _define("prefetch", "cp.async.bulk.prefetch.L2.global [%0], %1;", inputs="lr")

# Loads four 8 x 8 matrices of halves. Lane 8 m + i gives the address of row i of matrix m.
_LDMATRIX = "ldmatrix.sync.aligned.m8n8.x4"
load_matrices = _define("load_matrices", f"{_LDMATRIX}.shared.b16 {_vector(0, 4)}, [%4];", "rrrr", inputs="s")
load_transposed = _define("load_transposed", f"{_LDMATRIX}.trans.shared.b16 {_vector(0, 4)}, [%4];", "rrrr", inputs="s")

# A warp adds A [16 x 16] @ B [16 x 8] to its sums [16 x 8]. Of the sums, lane 4 g + t holds the columns 2 t and
# 2 t + 1 of row g, and then those of row g + 8.
_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
mma = _define(
    "mma",
    f"{_MMA} {_vector(0, 4)}, {_vector(4, 4)}, {_vector(8, 2)}, {_vector(0, 4)};",
    updates="ffff",
    inputs="rrrrrr",
    pure=True,
)

# Programmatic dependent launch: waits for the launch before this one to end, and lets the next one start.
await_inputs = _define("await_inputs", "griddepcontrol.wait;")
release_next = _define("release_next", "griddepcontrol.launch_dependents;")


def _wgmma(columns: int) -> Instruction:
    """Takes the sums, the four registers of A, and the two halves of the descriptor of B in shared memory."""
    sums = columns // 2
    text = (
        f"{{.reg .b64 d; mov.b64 d, {_vector(sums + 4, 2)}; wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 "
        f"{_vector(0, sums)}, {_vector(sums, 4)}, d, 1, 1, 1, 0;}}"
    )
    return _define(f"wgmma_{columns}", text, updates="f" * sums, inputs="rrrrrr")


# On Hopper, four warps add A [64 x 16] @ B [16 x columns] in the background. Each warp's part is as in `mma`.
wgmma = {columns: _wgmma(columns) for columns in (64, 128)}
show_to_wgmma = _define("show_to_wgmma", "fence.proxy.async.shared::cta;")  # the writes to shared memory so far
begin_wgmma = _define("begin_wgmma", "wgmma.fence.sync.aligned;")
commit_wgmma = _define("commit_wgmma", "wgmma.commit_group.sync.aligned;")
await_wgmma = [_define(f"await_wgmma_{pending}", f"wgmma.wait_group.sync.aligned {pending};") for pending in (0, 1)]
# These are no instructions. They keep the compiler from moving the use of a register across a fence or a wait.
fence_sum = _define("fence_sum", "", updates="f")
fence_operand = _define("fence_operand", "", inputs="r")
