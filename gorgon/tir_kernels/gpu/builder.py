"""The kernel builder for GPUs: what threads compute together, and the steps that some GPUs have instructions for.

Every method has a default in plain TIR, and a back end's subclass overrides those that it can do faster.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tvm
from tvm import tirx

from gorgon.formats.weights import WeightFormat
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Combine
from gorgon.tir_kernels.dsl.expressions import Expr, Index, bits, cast, constant, dtype_of, equal, select
from gorgon.tir_kernels.dsl.names import mark_as_plumbing
from gorgon.tir_kernels.gpu import decoders, kv_pages
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.simt import SimtBuilder
from gorgon.tir_kernels.ops.attention import CacheShape
from gorgon.tir_kernels.ops.cost_prior import DevicePrior

if TYPE_CHECKING:
    from gorgon.tir_kernels.gpu.linear_recurrence import ScanOperands

mark_as_plumbing(__name__)

ALL_LANES = tirx.const(2**WARP - 1, "uint32")  # the mask of a shuffle in which the whole warp takes part

# TIR has no atomics, so a back end's code generator lowers these two. Each takes an address and an int32.
ATOMIC_ADD = "gorgon.atomic_add"
ATOMIC_EXCHANGE = "gorgon.atomic_exchange"
for _name in (ATOMIC_ADD, ATOMIC_EXCHANGE):
    tvm.ir.register_op_attr(_name, "TCallEffectKind", tirx.CallEffectKind.Opaque.value)
    tvm.ir.register_op_attr(_name, "TScriptPrinterName", _name)

_LARGEST_INT32 = 2**31 - 1


class GpuBuilder(SimtBuilder):
    # From an H100's steps: tensor cores take floats whatever the weights' format, and a matmul's launches take 6 us.
    device_prior = DevicePrior(quantized_balance=90.0, float_balance=90.0, matmul_overhead=17e6, overlap=1.0)

    # Formats

    def decoder(self, format: WeightFormat) -> decoders.GpuDecoder[WeightFormat]:
        """Returns this back end's decoder for a weight format."""
        return decoders.find_decoder(decoders.DECODERS, format)(self, format)

    def kv_codec(self, cache: CacheShape) -> kv_pages.GpuKvCodec:
        """Declares the operand `pages`, and returns this back end's codec for it."""
        return kv_pages.find_codec(kv_pages.CODECS, cache.format)(self, cache, cache.format)

    # Recurrences

    def scan_long_chains(self, operands: "ScanOperands") -> int | None:
        """A back end may add launches that take long chains through a linear recurrence in a faster way.

        It then returns the length of the shortest that they take. They apply such a sequence's backlog too.
        """
        return None

    # Shuffles and reductions. All lanes of the warp, or all threads of the block, must reach them.

    def shuffle(self, value: Expr, lane: Index) -> Expr:
        """Returns that lane's `value`."""
        return self.let(tirx.op.tvm_warp_shuffle(ALL_LANES, value, lane, WARP, WARP))

    def shuffle_xor(self, value: Expr, mask: int) -> Expr:
        """Returns the `value` of lane `self.lane ^ mask`. Not all of TVM's generators know `tvm_warp_shuffle_xor`."""
        return self.shuffle(value, self.lane ^ mask)

    def warp_reduce(self, value: Expr, combine: Combine, lanes: int = WARP) -> Expr:
        """Folds each aligned run of that many lanes by a butterfly, which leaves the result in all of them."""
        value = self.let(value)
        while lanes := lanes // 2:
            value = self.let(combine(value, self.shuffle_xor(value, lanes)))
        return value

    def warp_sums(self, values: Sequence[Expr]) -> Expr:
        """Sums each of n values over the warp, and returns the sum of value `lane % n`. n is a power of two.

        Each round halves the values that a lane holds, so this takes about n shuffles in place of 5 n.
        """
        mask = 1
        while len(values) > 1:
            is_odd = self.let((self.lane & mask) > 0)
            values = [
                self.let(select(is_odd, odd, even) + self.shuffle_xor(self.let(select(is_odd, even, odd)), mask))
                for even, odd in zip(values[::2], values[1::2], strict=True)
            ]
            mask *= 2
        [total] = values
        while mask < WARP:
            total = self.let(total + self.shuffle_xor(total, mask))
            mask *= 2
        return total

    def all_reduce(self, value: Expr, combine: Combine) -> Expr:
        """Each warp folds its own lanes, and then all the warps' results."""
        value = self.warp_reduce(value, combine)
        warps = self.thread_count // WARP
        if warps == 1:
            return value
        by_warp = self.shared(dtype_of(value), warps)
        self.barrier()
        with self._out_of_lockstep(), self.when(equal(self.lane, 0)):
            by_warp[self.warp] = value
        self.barrier()
        if warps.bit_count() == 1:
            return self.warp_reduce(by_warp[self.lane & (warps - 1)], combine, warps)
        value = by_warp[0]
        for warp in range(1, warps):
            value = self.let(combine(value, by_warp[warp]))
        return value

    def all_argmax(self, index: Expr, score: Expr) -> tuple[Expr, Expr]:
        best = self.all_reduce(score, tirx.max)
        candidate = select(score >= best, constant(index, "int32"), _LARGEST_INT32)
        return self.all_reduce(candidate, tirx.min), best

    # Atomics, on int32 in global or shared memory

    def atomic_add(self, array: Array, index: Index, value: Index) -> Expr:
        """Adds to an element, and returns what it held before."""
        return self.let(tirx.call_intrin("int32", ATOMIC_ADD, array.address(index), constant(value, "int32")))

    def atomic_exchange(self, array: Array, index: Index, value: Index) -> Expr:
        """Replaces an element, and returns what it held before."""
        return self.let(tirx.call_intrin("int32", ATOMIC_EXCHANGE, array.address(index), constant(value, "int32")))

    # Copies from global to shared memory, which some GPUs run in the background

    def copy_async(self, target: Array, source: Array, start: Expr, words: int) -> None:
        """Starts to copy one word, or an aligned run of four, from `start` of the source to `start` of the target."""
        target[start] = source.load(start, words)

    def commit_copies(self) -> None:
        """Makes a group of the copies that this thread has started since the last group."""

    def await_copies(self, pending: int = 0) -> None:
        """Waits for all of this thread's groups of copies but the newest `pending`."""

    def prefetch(self, source: Array, words: Index) -> None:
        """Starts to bring whole vectors into the cache that all multiprocessors share, on a GPU that can."""

    # Arithmetic

    def fast_exp2(self, x: Expr) -> Expr:
        """Returns 2**x within a few ulps. A subnormal result may become zero."""
        return self.let(tirx.exp2(x))

    def fast_reciprocal(self, x: Expr) -> Expr:
        """Returns 1 / x within a few ulps. A subnormal x may count as zero."""
        return self.let(1.0 / x)

    def pack_halves(self, low: Expr, high: Expr) -> Expr:
        """Rounds two floats to float16, and returns them as the halves of an int32."""

        def half_bits(value: Expr) -> Expr:
            return cast(tirx.reinterpret("uint16", cast(value, "float16")), "uint32")

        return self.let(bits(half_bits(low) | (half_bits(high) << 16), "int32"))

    def unpack_half(self, word: Expr) -> Expr:
        """Returns the float16 in the low half of an int32, as a float32."""
        return self.let(cast(tirx.reinterpret("float16", cast(word, "uint16")), "float32"))
