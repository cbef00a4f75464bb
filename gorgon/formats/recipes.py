"""How a library's weights are made from a checkpoint's tensors."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from gorgon.formats.records import from_known_fields
from gorgon.formats.weights import PANEL, WEIGHT_FORMATS
from gorgon.support.arithmetic import round_up

Origin: TypeAlias = Literal["target", "draft", "vision"]
Run: TypeAlias = tuple[int, int]  # start and stop
SteppedRun: TypeAlias = tuple[int, int, int]  # start, stop and step

EXPERT = "{expert}"  # in a tensor's name, stands for the expert's number
SQUARES_SUFFIX = ".squares"  # after a weight's name, names the summed squares of its inputs in a calibrating library


@dataclass(frozen=True)
class Source:
    """Values from one tensor of a checkpoint. The steps after `shape` apply in the order listed."""

    origin: Origin
    names: tuple[str, ...]  # the first that the checkpoint has
    shape: tuple[int, ...]  # as stored
    stacked: bool = False  # the first axis picks the expert
    transposed: bool = False  # the last axis comes first
    runs: tuple[Run | SteppedRun, ...] = ()  # the rows to keep, if not all
    negative_exp: bool = False
    scale: float = 1.0
    offset: float = 0.0
    otherwise: "Source | None" = None  # for a checkpoint that has none of the names
    # If set, the tensor is read as a matrix of that width. The digests of released recipes lack this field.
    columns: int = field(default=0, repr=False)
    unbounded: bool = field(default=False, repr=False)  # whether it may hold infinities, as a clamp's bound does

    @property
    def kept_runs(self) -> list[range]:
        axis = -1 if self.transposed else int(self.stacked)
        total = math.prod(self.shape) // self.columns if self.columns else self.shape[axis]
        return [range(*run) for run in self.runs] or [range(total)]

    @property
    def rows(self) -> int:
        return sum(map(len, self.kept_runs))

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Source":
        otherwise = fields["otherwise"] and cls.from_fields(fields["otherwise"])
        return from_known_fields(cls, {**fields, "otherwise": otherwise})


@dataclass(frozen=True)
class Recipe:
    """How one weight is made from checkpoint tensors, which are joined along their first axis."""

    name: str
    file: Origin
    format: str  # of a packed matrix; or "vector"; or "vocabulary", the drafter's token ids
    shape: tuple[int, ...]  # before packing
    sources: tuple[Source, ...] = ()
    gated: bool = False  # interleaves the two halves of the rows, half a panel at a time
    draft_rows: bool = False  # keeps only the rows of the drafter's vocabulary
    values: tuple[float, ...] = ()  # for a vector that follows from the config
    experts: int = 0  # stacks this many matrices or vectors of that shape

    @property
    def stored_type(self) -> tuple[str, tuple[int, ...]]:
        """The dtype and the shape of the weight in its file. A vector is padded to whole panels."""
        stack = (self.experts,) if self.experts else ()
        if format := WEIGHT_FORMATS.get(self.format):
            return format.dtype, (*stack, *format.packed_shape(*self.shape))
        dtype = "int32" if self.format == "vocabulary" else "float32"
        return dtype, (*stack, round_up(self.shape[0], PANEL))

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Recipe":
        return from_known_fields(cls, {**fields, "sources": tuple(map(Source.from_fields, fields["sources"]))})
