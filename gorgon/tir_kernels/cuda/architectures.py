"""What the schedules know of each generation of GPU. Needs no TVM."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    name: str
    processors: int  # of a large card; grids are sized to fill that many
    shared_bytes: int  # that a block may have on every card of the generation
    overlaps: bool = True  # a kernel may start while the one before it ends
    wgmma: bool = False
    portable: bool = False  # its PTX is kept too, for GPUs that have no variant of their own

    @property
    def compiler_name(self) -> str:
        return self.name + "a" * self.wgmma


ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("sm_120", 128, 99 * 1024),
        Architecture("sm_100", 148, 227 * 1024),
        Architecture("sm_90", 132, 227 * 1024, wgmma=True),
        Architecture("sm_80", 108, 99 * 1024, overlaps=False, portable=True),
    )
}
