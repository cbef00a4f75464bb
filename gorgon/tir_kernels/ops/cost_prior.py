"""What the planner expects steps to cost before it has timed one: a roofline of the model on a typical device.

Time is counted in bytes of weights that the device could read meanwhile, since only ratios matter.
"""

from dataclasses import dataclass

import numpy as np

from gorgon.tir_kernels.ops.planner_memory import KNOTS

_SHARED_ROUTING = 0.75  # neighbouring tokens share experts, so n rows wake about as many as n**0.75 unrelated ones
_LEVEL_OVERHEADS = 5  # a drafter's pass also grows the tree and waits for the host, which is like that many matmuls


@dataclass(frozen=True)
class DevicePrior:
    """Describes a typical device of a back end. Real steps correct it, so a factor of two costs little."""

    quantized_balance: float  # multiply-adds with quantised weights in the time that reading a byte takes
    float_balance: float  # the same for floats, which attention uses too
    matmul_overhead: float  # the fixed time of a matmul and of the small kernels around it, in bytes
    overlap: float  # reading and arithmetic add up in this norm: 1 if they take turns, and more as they overlap


@dataclass(frozen=True)
class Workload:
    """The work of one forward pass. Multiply-adds are per row."""

    matmuls: float = 0.0
    dense_bytes: float = 0.0  # of the weights that every pass reads
    expert_bytes: float = 0.0  # of all experts
    active_bytes: float = 0.0  # of the experts that one row uses
    quantized_multiply_adds: float = 0.0
    float_multiply_adds: float = 0.0
    attention_multiply_adds: float = 0.0  # for each token of context

    def time(self, device: DevicePrior, rows: int) -> float:
        """Returns the time of a pass of that many rows without context, in bytes."""
        idle_share = 1 - self.active_bytes / self.expert_bytes if self.expert_bytes else 1.0
        reading = self.dense_bytes + self.expert_bytes * (1 - idle_share ** (rows**_SHARED_ROUTING))
        per_row = self.quantized_multiply_adds / device.quantized_balance
        per_row += self.float_multiply_adds / device.float_balance
        overlapped = np.linalg.norm([reading, rows * per_row], device.overlap)
        return float(overlapped) + self.matmuls * device.matmul_overhead


@dataclass(frozen=True)
class CostPrior:
    """Costs, in units of a step of one row."""

    knot_costs: tuple[float, ...]
    attention: float  # for each row and token of context
    level: float  # of a drafter's pass over one row
    has_drafter: bool

    @classmethod
    def of(cls, device: DevicePrior, target: Workload, drafter: Workload) -> "CostPrior":
        unit = target.time(device, 1)
        level = drafter.time(device, 1) + _LEVEL_OVERHEADS * device.matmul_overhead
        return cls(
            knot_costs=tuple(target.time(device, 2**knot) / unit for knot in range(KNOTS)),
            attention=max(target.attention_multiply_adds, 1) / device.float_balance / unit,  # it must have a logarithm
            level=level / unit,
            has_drafter=drafter.matmuls > 0,
        )
