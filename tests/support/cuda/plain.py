"""Runs the vendor-neutral defaults of `GpuBuilder`, which CUDA's own builder replaces, on the emulated GPU."""

from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.schedules import CudaSchedules
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.schedules import GpuSchedules


def is_shared(stage):
    """Returns whether a stage of a schedule is one that any GPU can run."""
    return not stage.__module__.startswith("gorgon.tir_kernels.cuda.")


class _PlainBuilder(GpuBuilder):
    warp_barrier = CudaBuilder.warp_barrier  # TVM's CUDA generator drops the default


class _SharedSchedules(GpuSchedules):
    builder_class = _PlainBuilder


class PlainSchedules(CudaSchedules):
    """Only the stages on tensor cores get CUDA's builder."""

    def _kernel(self, name, stage, operator):
        if is_shared(stage):
            return _SharedSchedules(self.limits, self.capacity)._kernel(name, stage, operator)
        return super()._kernel(name, stage, operator)
