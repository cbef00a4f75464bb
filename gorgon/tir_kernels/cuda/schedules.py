"""CUDA's schedule for each operator: those of any GPU, and those that need tensor cores."""

from typing import ClassVar

from gorgon.tir_kernels.cuda import attention, dense_attention, experts, matmul
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.gpu.experts import combine, dispatch
from gorgon.tir_kernels.gpu.schedules import GpuSchedules
from gorgon.tir_kernels.ops.attention import PagedAttention
from gorgon.tir_kernels.ops.base import Operator
from gorgon.tir_kernels.ops.encoder import DenseAttention
from gorgon.tir_kernels.ops.experts import ExpertMatmul
from gorgon.tir_kernels.ops.linear import Matmul
from gorgon.tir_kernels.schedules import Schedule


class CudaSchedules(GpuSchedules):
    table: ClassVar[dict[type[Operator], Schedule]] = {
        **GpuSchedules.table,
        DenseAttention: dense_attention.dense_attention,
        ExpertMatmul: (dispatch, experts.up, experts.down, combine),
        Matmul: matmul.matmul,
        PagedAttention: attention.paged_attention,
    }
    builder_class = CudaBuilder
