"""How a library's weights are made from a checkpoint's tensors."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Origin: TypeAlias = Literal["target", "draft"]


@dataclass(frozen=True)
class Source:
    origin: Origin
    names: tuple[str, ...]  # the first that the checkpoint has
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Recipe:
    """How one weight is made from checkpoint tensors, which are joined along their first axis."""

    name: str
    file: Origin
    format: str  # of a packed matrix; or "vector"; or "vocabulary", the drafter's token ids
    shape: tuple[int, ...]  # before packing
    sources: tuple[Source, ...] = ()
    gated: bool = False  # interleaves two sources, half a panel at a time
    draft_rows: bool = False  # keeps only the rows of the drafter's vocabulary
    values: tuple[float, ...] = ()  # for a vector that follows from the config

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Recipe":
        return cls(**{**fields, "sources": tuple(Source(**source) for source in fields["sources"])})
