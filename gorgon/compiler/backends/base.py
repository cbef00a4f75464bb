"""What the compiler asks of a back end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gorgon.compiler.dump import IrDump
from gorgon.formats.backends import Target
from gorgon.formats.manifest import encoder_name
from gorgon.formats.state import Capacity

if TYPE_CHECKING:
    from gorgon.compiler.request import LibraryRequest
    from gorgon.tir_kernels.schedules import Schedules


@dataclass(frozen=True)
class VariantBuild:
    """One variant of a library, on its way through a back end."""

    request: "LibraryRequest"
    variant: str
    capacity: Capacity
    tensor_names: tuple[str, ...]  # in the manifest's order
    folder: Path
    dump: IrDump
    is_encoder: bool = False  # whether this is the encoder's code, which stays apart from the loop's

    @property
    def name(self) -> str:
        return encoder_name(self.variant) if self.is_encoder else self.variant


class Backend(ABC):
    """A serving process asks about targets and tools too, so only the methods that compile may import TVM."""

    max_rows: int  # in a step
    max_outputs = 0  # the most rows that get logits, or 0 for all
    embeddable = False  # whether the C runtime can run its libraries
    variants: tuple[str, ...]  # that it can compile for a device of this machine, best first
    target_names: tuple[str, ...]  # that `--target` takes

    @abstractmethod
    def target(self, name: str) -> Target:
        """Returns the target for one of `target_names`."""

    @abstractmethod
    def check(self, target: Target, quantization: str) -> None:
        """Refuses what it cannot compile."""

    @abstractmethod
    def check_tools(self, target: Target) -> None:
        """Names a missing tool, before any time is spent on downloading or compiling."""

    def required_features(self, variant: str) -> tuple[str, ...]:
        """Returns the features that the host's CPU needs for a variant."""
        return ()

    @abstractmethod
    def schedules(self, build: VariantBuild) -> "Schedules":
        """Returns the kernels for every operator."""

    @abstractmethod
    def lowering(self, build: VariantBuild) -> Any:
        """Returns the last pass, which turns memory-planned Relax into what the runtime calls, and sizes the arena."""

    @abstractmethod
    def generate(self, module: Any, build: VariantBuild) -> None:
        """Writes a lowered variant's machine code to the folder, and its source to the dump."""

    @abstractmethod
    def link(self, request: "LibraryRequest", folder: Path) -> None:
        """Makes one library of the variants."""
