"""The CPU, on which every model runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from gorgon.formats.backends import CPU, Target
from gorgon.formats.bundle import ModelFiles
from gorgon.runtime.backends.base import Device
from gorgon.runtime.backends.cpu.library import CpuLibrary
from gorgon.runtime.scheduling.memory import MemoryPlan, MemoryPolicy
from gorgon.support.host import address_space, available_cores, available_memory, default_isa

# Memory is committed as it is touched, so the prefix cache is what makes an idle process grow.
_PREFIX_CACHE_BYTES = 96 * 2**20
# Of a limited address space, Python and its threads keep this much, but half at most. The tokenizer and the library
# each start a thread for each core, with a stack of 8 MiB, and glibc reserves 64 MiB of heap for one that allocates.
_PROCESS_ADDRESS_BYTES = 768 * 2**20
_CORE_ADDRESS_BYTES = 80 * 2**20
_RESERVED_SEQUENCES = 64  # a full batch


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
        policy = MemoryPolicy(budget or self.free_memory(), prefix_cache_bytes=budget or _PREFIX_CACHE_BYTES)
        space = address_space()
        if space is None:
            return policy
        # The pools now count in full whether or not they are touched, so they must leave room for another engine.
        policy = replace(policy, typical_sequences=_RESERVED_SEQUENCES)
        reservable = space - min(_PROCESS_ADDRESS_BYTES + available_cores() * _CORE_ADDRESS_BYTES, space // 2)
        if reservable < policy.available:
            return replace(policy, available=reservable, cure="raise the limit of `ulimit -v` or -d")
        return policy

    def load(self, files: ModelFiles, memory: MemoryPlan, threads: int | None) -> CpuLibrary:
        return CpuLibrary(files, threads, memory.blocks)


DEVICE = CpuDevice
