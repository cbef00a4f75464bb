"""What the compiler asks of a back end's kernels: a schedule for every operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.dsl.builder import Builder, Kernel
from gorgon.tir_kernels.ops.base import Operator

# A stage takes the back end's builder and an operator, and writes one kernel.
Stage: TypeAlias = Callable[[Any, Any], None]
# A schedule of several stages runs them in order. Each finds the outputs of those before it by name.
Schedule: TypeAlias = Stage | tuple[Stage, ...]


class Schedules(ABC):
    """The kernels of one variant of one back end, such as AVX2, for a library of that capacity."""

    table: ClassVar[Mapping[type[Operator], Schedule]]
    commit_layers: ClassVar[int] = 1  # the most that the schedule of `CommitState` takes at once

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity

    @abstractmethod
    def builder(self, name: str, operator: Operator | None = None) -> Builder:
        """Starts a kernel."""

    def kernels(self, operator: Operator) -> list[Kernel]:
        """Builds the kernels that compute `operator`, in the order in which they run."""
        schedule = self.table[type(operator)]
        if not isinstance(schedule, tuple):
            return [self._kernel(operator.label, schedule, operator)]
        return [self._kernel(f"{operator.label}_{stage.__name__}", stage, operator) for stage in schedule]

    def _kernel(self, name: str, stage: Stage, operator: Operator) -> Kernel:
        builder = self.builder(name, operator)
        stage(builder, operator)
        return builder.finish()
