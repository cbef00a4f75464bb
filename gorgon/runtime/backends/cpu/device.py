"""The CPU, on which every model runs."""

from collections.abc import Sequence
from typing import Self

from gorgon.formats.backends import CPU, Target
from gorgon.formats.bundle import ModelFiles
from gorgon.runtime.backends.base import Device
from gorgon.runtime.backends.cpu.library import CpuLibrary
from gorgon.runtime.scheduling.memory import MemoryPlan, MemoryPolicy
from gorgon.support.host import available_memory, default_isa

# Memory is committed as it is touched, so the prefix cache is what makes an idle process grow.
_PREFIX_CACHE_BYTES = 96 * 2**20


class CpuDevice(Device):
    backend = CPU
    kind = "CPU"
    compile_target = "host"
    reserves_memory = False
    name = "the CPU"

    @classmethod
    def probe(cls) -> Self:
        return cls()

    def target(self, variants: Sequence[str]) -> Target:
        return Target(CPU, (default_isa(),))

    def free_memory(self) -> int:
        return available_memory()

    def memory_policy(self, budget: int | None) -> MemoryPolicy:
        return MemoryPolicy(budget or self.free_memory(), prefix_cache_bytes=budget or _PREFIX_CACHE_BYTES)

    def load(self, files: ModelFiles, memory: MemoryPlan, threads: int | None) -> CpuLibrary:
        return CpuLibrary(files, threads, memory.blocks)


DEVICE = CpuDevice
