"""What the kernels know of the hardware. Needs no TVM."""

from dataclasses import dataclass

from gorgon.support.arithmetic import round_up

WARP = 32  # lanes
MAX_BLOCK_THREADS = 1024


@dataclass(frozen=True)
class GpuLimits:
    """Describes one generation of GPUs."""

    name: str
    multiprocessors: int  # of a large card; grids are sized to fill that many
    shared_bytes: int  # that a block may have on every card of the generation
    shared_bytes_per_multiprocessor: int  # for all its resident blocks, including what the driver keeps for each


def block_threads(wanted: int) -> int:
    """Returns the size of a block that has whole warps for that many threads, or else the largest size."""
    return min(round_up(wanted, WARP), MAX_BLOCK_THREADS)
