"""CUDA's codec for each class of K/V format. To a GPU's plain codecs they add the way to the B fragments of `mma`."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from gorgon.formats.kv import FloatKvFormat, KvFormat
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.kv_pages import GpuFloatKvCodec, GpuKvCodec
from gorgon.tir_kernels.ops.attention import CacheShape

if TYPE_CHECKING:
    from gorgon.tir_kernels.cuda.builder import CudaBuilder

# Takes a first cell and a first element. It decodes 16 cells by 16 elements to float16, and returns this lane's two
# registers of one B fragment and then those of another.
FragmentReader: TypeAlias = Callable[[int, int], list[Expr]]


class TensorCoreKvCodec(GpuKvCodec):
    """The methods take the keys or the values of some cells in shared memory, as [cell][word] with padded lines."""

    @abstractmethod
    def key_reader(self, keys: Array) -> FragmentReader:
        """Returns the reader for Q @ K.T. Each of its fragments is [16 elements x 8 cells]."""

    @abstractmethod
    def value_reader(self, values: Array) -> FragmentReader:
        """Returns the reader for P @ V. Each of its fragments is [16 cells x 8 elements]."""


class CudaFloatKvCodec(GpuFloatKvCodec, TensorCoreKvCodec):
    """Cells are float16 already, so one `ldmatrix` is all that it takes. Each lane names eight elements of one cell."""

    def key_reader(self, keys: Array) -> FragmentReader:
        k = self._k
        lane_keys = keys.view((k.lane & 7) + (k.lane >> 4) * 8, (k.lane & 8) >> 1, shape=keys.shape)
        return lambda cell, element: ptx.load_matrices(k, lane_keys.address(cell, element // 2))

    def value_reader(self, values: Array) -> FragmentReader:
        k = self._k
        lane_values = values.view(k.lane & 15, (k.lane >> 4) * 4, shape=values.shape)
        return lambda cell, element: ptx.load_transposed(k, lane_values.address(cell, element // 2))


CODECS: dict[type[KvFormat], Callable[["CudaBuilder", CacheShape, Any], TensorCoreKvCodec]] = {
    FloatKvFormat: CudaFloatKvCodec,
}
