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
        # The multiprocessors, and the shared memory of a block and of a multiprocessor.
        Architecture("sm_120", 128, 99 * _KIB, 100 * _KIB),
        Architecture("sm_100", 148, 227 * _KIB, 228 * _KIB),
        Architecture("sm_90", 132, 227 * _KIB, 228 * _KIB, wgmma=True),
        Architecture("sm_80", 108, 99 * _KIB, 100 * _KIB, overlaps=False, portable=True),
    )
}
