"""What the schedules know of each generation of NVIDIA's GPUs. Needs no TVM."""

import re
from dataclasses import asdict, dataclass, replace

from gorgon.formats.backends import Card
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


# Each has the multiprocessors of a large card, and the shared memory of a block and of a multiprocessor.
GENERATIONS = (  # between them they serve every GPU, newest first
    Architecture("sm_120", 128, 99 * _KIB, 100 * _KIB),
    Architecture("sm_100", 148, 227 * _KIB, 228 * _KIB),
    Architecture("sm_90", 132, 227 * _KIB, 228 * _KIB, wgmma=True),
    Architecture("sm_80", 108, 99 * _KIB, 100 * _KIB, overlaps=False, portable=True),  # sm_86 has less than an A100
)
_MEMBERS = (
    Architecture("sm_121", 48, 99 * _KIB, 100 * _KIB),  # DGX Spark
    Architecture("sm_110", 20, 227 * _KIB, 228 * _KIB),  # Jetson Thor
    Architecture("sm_89", 128, 99 * _KIB, 100 * _KIB, overlaps=False),  # RTX 40
    Architecture("sm_87", 16, 163 * _KIB, 164 * _KIB, overlaps=False),  # Jetson Orin
    Architecture("sm_86", 82, 99 * _KIB, 100 * _KIB, overlaps=False),  # RTX 30
)
ARCHITECTURES = {each.name: each for each in (*GENERATIONS, *_MEMBERS)}


def capability_number(name: str) -> int:
    """Returns 86 for "sm_86", and 0 for a name of another form."""
    match = re.fullmatch(r"sm_(\d+)", name)
    return int(match[1]) if match else 0


def find_architecture(name: str, card: Card | None = None) -> Architecture | None:
    """Returns what is known of a compute capability. One without a preset is like the newest generation before it."""
    earlier = [each for each in GENERATIONS if capability_number(each.name) <= capability_number(name)]
    if not earlier:
        return None
    architecture = ARCHITECTURES.get(name) or replace(earlier[0], name=name, wgmma=False, portable=False)
    return replace(architecture, **asdict(card)) if card else architecture
