"""What a GPU schedule is made for."""

from dataclasses import dataclass

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.cuda.architectures import Architecture
from gorgon.tir_kernels.cuda.builder import GpuBuilder


@dataclass(frozen=True)
class Gpu:
    architecture: Architecture
    capacity: Capacity

    def builder(self, name: str, team: int = 256) -> GpuBuilder:
        return GpuBuilder(name, self.architecture, self.capacity, team)
