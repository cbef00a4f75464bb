"""A matmul's input on a CPU: [group][row][record], padded with zeros, so that one block of weights meets all rows."""

from abc import ABC, abstractmethod

from tvm import tirx

from gorgon.formats.weights import InputPacking
from gorgon.formats.weights.floats import FLOAT_GROUP
from gorgon.formats.weights.planes import INPUT_WORDS, QUANTIZED_GROUP
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.isa import flips
from gorgon.tir_kernels.cpu.isa.base import RECORD_HALF_OFFSET, RECORD_SCALE, RECORD_WORDS
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, bits, cast, select
from gorgon.tir_kernels.dsl.maths import absolute, round_to_int
from gorgon.tir_kernels.dsl.vector import max_lanes, padded, sum_lanes, take_lanes
from gorgon.tir_kernels.ops.linear import PackInput

_LARGEST_INT8 = 127
_SMALLEST_PEAK = 1e-30  # a group below it is all zeros, since its reciprocal scale could overflow


class Packer(ABC):
    group_size: int
    dtype: str
    record_size: int

    def groups(self, width: int) -> int:
        return ceil_div(width, self.group_size)

    def declare(self, k: CpuBuilder, name: str, width: int) -> Array:
        """Declares an operand that holds packed rows."""
        return k.operand(name, self.dtype, (self.groups(width), "rows", self.record_size))

    def pack_row(self, k: CpuBuilder, values: Array, packed: Array, row: Index) -> None:
        size = self.group_size
        whole, rest = divmod(values.extent(), size)
        with k.loop(whole) as group:
            self.write_record(k, values.load(group * size, size), packed.view(group, row))
        if rest:
            self.write_record(k, padded(k, values.load(whole * size, rest), 0.0, size), packed.view(whole, row))

    @abstractmethod
    def write_record(self, k: CpuBuilder, group: Expr, record: Array) -> None:
        """Stores one group, which is a vector of floats."""


class FloatPacker(Packer):
    group_size = FLOAT_GROUP
    dtype = "float32"
    record_size = FLOAT_GROUP

    def write_record(self, k: CpuBuilder, group: Expr, record: Array) -> None:
        record[0] = group


class Int8Packer(Packer):
    """Dynamic absmax quantisation to int8, with a scale for each group. `isa.base` describes the record."""

    group_size = QUANTIZED_GROUP
    dtype = "int32"
    record_size = RECORD_WORDS

    def write_record(self, k: CpuBuilder, group: Expr, record: Array) -> None:
        values = k.let(group)
        peak = max_lanes(k, absolute(values))
        integers = k.let(round_to_int(values * select(peak > _SMALLEST_PEAK, float(_LARGEST_INT8) / peak, 0.0)))
        record[RECORD_SCALE] = bits(peak * (1 / _LARGEST_INT8), "int32")
        self.write_integers(k, integers, record)

    def write_integers(self, k: CpuBuilder, integers: Expr, record: Array) -> None:
        record[0] = tirx.reinterpret(f"int32x{INPUT_WORDS}", cast(integers, "int8"))
        half = QUANTIZED_GROUP // 2
        first_half = sum_lanes(k, take_lanes(integers, range(half)))
        total = sum_lanes(k, integers)
        record[RECORD_HALF_OFFSET] = first_half * -(2 ** (k.isa.halves_bits - 1))
        for weight_bits, index in k.isa.offset_words.items():
            record[index] = total * -(2 ** (weight_bits - 1))


class FlippingPacker(Int8Packer):
    def write_integers(self, k: CpuBuilder, integers: Expr, record: Array) -> None:
        flips.write(k, cast(integers, "int8"), record)


def packer_for(k: CpuBuilder, packing: InputPacking) -> Packer:
    if packing == "float":
        return FloatPacker()
    return FlippingPacker() if packing == "quantized_8bit" and k.isa.flips_signs else Int8Packer()


def pack_input(k: CpuBuilder, op: PackInput) -> None:
    packer = packer_for(k, op.packing)
    x = k.operand("x")
    packed = packer.declare(k, "packed", op.width)
    with k.each_row(k.scalar("rows")) as row:
        packer.pack_row(k, x.view(row), packed, row)
