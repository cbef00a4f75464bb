"""An NVIDIA GPU as a device: which code it runs, and how much of its memory a model takes."""

from collections.abc import Sequence
from typing import Self

from gorgon.errors import GorgonError
from gorgon.formats.backends import Target
from gorgon.formats.bundle import ModelFiles
from gorgon.runtime.backends.base import Device
from gorgon.runtime.backends.cuda.driver import (
    PORTABLE_VARIANT,
    CudaError,
    GpuContext,
    find_gpu,
    has_gpu,
    wants_portable_variant,
)
from gorgon.runtime.backends.cuda.library import CudaLibrary
from gorgon.runtime.scheduling.memory import Footprint, MemoryPlan, MemoryPolicy, megabytes

# A fixed amount and a share of the free memory are left for machine code, graphs, stacks and the driver's rounding.
_RESERVED_BYTES = 512 * 2**20
_RESERVED_SHARE = 0.02
_TYPICAL_SEQUENCES = 64  # for which the pools have room, unless a budget allows more


class CudaDevice(Device):
    backend = CudaLibrary.device
    kind = "GPU"
    compile_target = "cuda"
    reserves_memory = True

    def __init__(self, gpu: GpuContext) -> None:
        self._gpu = gpu
        self.name = gpu.name

    @classmethod
    def probe(cls) -> Self:
        return cls(find_gpu())

    @classmethod
    def is_installed(cls) -> bool:
        return has_gpu()

    def target(self, variants: Sequence[str]) -> Target:
        gpu = self._gpu
        if wants_portable_variant():
            return Target(self.backend, (PORTABLE_VARIANT,), toolchain_version=gpu.driver_major)
        return Target(self.backend, (gpu.own_variant,), toolchain_version=gpu.driver_major, card=gpu.card)

    def free_memory(self) -> int:
        return self._gpu.free_memory()

    def memory_policy(self, budget: int | None) -> MemoryPolicy:
        free = self.free_memory()
        usable = _usable_memory(free)
        available = min(budget or usable, usable)
        return MemoryPolicy(
            available,
            prefix_cache_bytes=budget or free,
            typical_sequences=None if budget else _TYPICAL_SEQUENCES,
            unit="MB of GPU memory",
            cure="raise max_memory" if available == budget else "free some",
        )

    def load(self, files: ModelFiles, memory: MemoryPlan, threads: int | None) -> CudaLibrary:
        try:
            return CudaLibrary(self._gpu, files, memory.blocks)
        except CudaError as error:
            if not error.out_of_memory:
                raise
            footprint = Footprint.of(files.manifest)
            weights = megabytes(footprint.weights)
            workspace = megabytes(footprint.workspace)
            pools = megabytes(footprint.pool_bytes(memory.blocks))
            raise GorgonError(
                f"{self.name} ran out of memory while loading {weights + workspace + pools} MB (weights {weights} + "
                f"workspace {workspace} + K/V and state {pools}); lower max_memory, or stop what else uses the GPU"
            ) from error

    def describe(self, memory: MemoryPlan) -> str:
        return f"{self.name}, with room for {memory.context} tokens" if memory.shortened else self.name


def _usable_memory(free: int) -> int:
    return max(free - _RESERVED_BYTES - int(free * _RESERVED_SHARE), 0)


DEVICE = CudaDevice
