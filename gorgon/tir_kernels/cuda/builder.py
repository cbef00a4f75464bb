"""The kernel builder for NVIDIA GPUs, which replaces the defaults of `GpuBuilder` with CUDA's own means."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx

from gorgon.formats.weights import WeightFormat
from gorgon.tir_kernels.cuda import chunked_scan, decoders, kv_pages, ptx
from gorgon.tir_kernels.cuda.architectures import Architecture
from gorgon.tir_kernels.dsl.arrays import Array, flat_buffer
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, Index, select, vector_type
from gorgon.tir_kernels.dsl.names import mark_as_plumbing, receiver_name
from gorgon.tir_kernels.gpu.builder import ALL_LANES, GpuBuilder
from gorgon.tir_kernels.gpu.decoders import find_decoder
from gorgon.tir_kernels.gpu.kv_pages import find_codec
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.linear_recurrence import ScanOperands
from gorgon.tir_kernels.gpu.simt import ALIGNMENT
from gorgon.tir_kernels.gpu.vectors import VECTOR
from gorgon.tir_kernels.ops.attention import CacheShape

mark_as_plumbing(__name__)

_DYNAMIC_SHARED = "shared.dyn"
_WORD_BYTES = 4
_VECTOR_BYTES = VECTOR * _WORD_BYTES


class CudaBuilder(GpuBuilder):
    limits: Architecture

    # Formats

    def decoder(self, format: WeightFormat) -> decoders.TensorCoreDecoder[WeightFormat]:
        return find_decoder(decoders.DECODERS, format)(self, format)

    def kv_codec(self, cache: CacheShape) -> kv_pages.TensorCoreKvCodec:
        return find_codec(kv_pages.CODECS, cache.format)(self, cache, cache.format)

    # Recurrences

    def scan_long_chains(self, operands: ScanOperands) -> int | None:
        return chunked_scan.scan_long_chains(self, operands)

    # Memory

    def alias(self, array: Array, dtype: str, shape: Sequence[int]) -> Array:
        """Returns an array of another type in the memory of a shared one."""
        buffer = self._buffer_at(array.address(0), self._value_name(receiver_name()), dtype, _DYNAMIC_SHARED)
        return Array(self, buffer, dtype, shape)

    def access(self, buffer: Any, start: Expr, lanes: int) -> tuple[Any, Index]:
        """A cast of the pointer states a vector's alignment, and costs no arithmetic."""
        if lanes == 1:
            return buffer, start
        address = tirx.address_of(tirx.BufferLoad(buffer, [start]))
        dtype = vector_type(str(buffer.dtype), lanes)
        return self._buffer_at(address, f"{buffer.name}_vector", dtype, buffer.scope()), 0

    def _shared_buffer(self, name: str, dtype: str, size: int) -> Any:
        """Static shared memory ends at 48 KB, so all arrays are parts of the launch's one dynamic allocation."""
        if not self._shared_allocations:
            pool = tirx.decl_buffer(
                (0,), "uint8", "shared_pool", scope=_DYNAMIC_SHARED, data_alignment=ALIGNMENT, layout=None
            )
            self._shared_allocations.append(tirx.AllocBuffer(pool))
        pool = self._shared_allocations[0].buffer
        buffer = flat_buffer(name, dtype, size, _DYNAMIC_SHARED)
        address = tirx.op.ptr_byte_offset(pool.data, self._shared_bytes, dtype)
        self._shared_allocations.append(tirx.DeclBuffer(buffer, data=address))
        return buffer

    def _buffer_at(self, address: Expr, name: str, dtype: str, scope: str) -> Any:
        """Declares a buffer that starts at `address`. Nothing checks a buffer's extent, so that is left at one."""
        buffer = flat_buffer(name, dtype, 1, scope)
        pointer = tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype), scope), address)
        self.emit(tirx.DeclBuffer(buffer, data=pointer))
        return buffer

    # Synchronisation and shuffles

    def await_inputs(self) -> None:
        if self.limits.overlaps:
            ptx.await_inputs(self)
            ptx.release_next(self)

    def release_next_launch(self) -> None:
        if self.limits.overlaps:
            ptx.release_next(self)

    def warp_barrier(self) -> None:
        """TVM prints nothing for its own, as if a warp's lanes could not drift apart. Since Volta they can."""
        self.evaluate(tirx.call_extern("void", "__syncwarp"))

    def shuffle_xor(self, value: Expr, mask: int) -> Expr:
        return self.let(tirx.op.tvm_warp_shuffle_xor(ALL_LANES, value, mask, WARP, WARP))

    # cp.async

    def copy_async(self, target: Array, source: Array, start: Expr, words: int) -> None:
        if words == VECTOR:
            self.copy_vector_async(target.address(start), source.address(start))
        else:
            ptx.copy_word_async(self, target.address(start), source.address(start))

    def copy_vector_async(self, target: Expr, source: Expr, exists: Condition = True, once: bool = False) -> None:
        """Starts to copy 16 bytes between two addresses. Unless the source `exists`, zeros come in their place.

        What is read only `once` leaves the L2 cache first, so that it does not displace code and activations.
        """
        size = _VECTOR_BYTES if exists is True else select(exists, _VECTOR_BYTES, 0)
        copy = ptx.copy_once_async if once else ptx.copy_async
        copy(self, target, source, size)

    def commit_copies(self) -> None:
        ptx.commit_copies(self)

    def await_copies(self, pending: int = 0) -> None:
        ptx.await_copies[pending](self)

    def prefetch(self, source: Array, words: Index) -> None:
        if self.limits.overlaps:  # both came with compute capability 9.0
            ptx.prefetch(self, source.address(0), words * _WORD_BYTES)

    # Arithmetic

    def fast_exp2(self, x: Expr) -> Expr:
        return ptx.exp2(self, x)[0]

    def fast_reciprocal(self, x: Expr) -> Expr:
        return ptx.reciprocal(self, x)[0]

    def pack_halves(self, low: Expr, high: Expr) -> Expr:
        return ptx.to_halves(self, low, high)[0]

    def unpack_half(self, word: Expr) -> Expr:
        return ptx.from_half(self, word)[0]
