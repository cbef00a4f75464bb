"""What the schedules know of each generation of NVIDIA's GPUs. Needs no TVM."""

from dataclasses import dataclass

from gorgon.tir_kernels.gpu.limits import GpuLimits

_KIB = 1024


@dataclass(frozen=True)
class Architecture(GpuLimits):
    overlaps: bool = True  # whether it has programmatic dependent launch: a kernel starts while the last one ends
    wgmma: bool = False  # whether it has Hopper's warpgroup matrix instructions
    portable: bool = False  # whether its PTX is kept too, for GPUs that have no variant of their own

    @property
    def compiler_name(self) -> str:
        """wgmma exists only in the target that is specific to its architecture, such as sm_90a."""
        return f"{self.name}a" if self.wgmma else self.name


ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("sm_120", multiprocessors=128, shared_bytes=99 * _KIB),
        Architecture("sm_100", multiprocessors=148, shared_bytes=227 * _KIB),
        Architecture("sm_90", multiprocessors=132, shared_bytes=227 * _KIB, wgmma=True),
        Architecture("sm_80", multiprocessors=108, shared_bytes=99 * _KIB, overlaps=False, portable=True),
    )
}
