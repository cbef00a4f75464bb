"""What a compiled library says about itself: its tensors, entry points and limits, and how to make its weights."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from gorgon.errors import GorgonError
from gorgon.files import read_json

FORMAT_VERSION = 1
ABI_VERSION = 1

MANIFEST_FILE = "manifest.json"
LIBRARY_FILE = "model.so"

Origin: TypeAlias = Literal["target", "draft"]
WEIGHT_FILES: dict[Origin, str] = {"target": "weights.safetensors", "draft": "draft.safetensors"}

# Every entry point takes these sizes, in this order, and uses those it needs.
SIZES = ("sequences", "rows", "outputs", "level")


def speculation_of(kind: str) -> str:
    """The `speculation` setting that selects a kind of drafter."""
    return "medusa" if kind == "chained" else kind


@dataclass(frozen=True)
class TensorSpec:
    """One pointer of the table that entry points take. A "pages" tensor has the shape of one page."""

    name: str
    role: Literal["weight", "state", "pages", "arena"]
    dtype: str
    shape: tuple[int, ...]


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


@dataclass(frozen=True)
class Limits:
    sequences: int
    rows: int
    context: int
    page: int  # cells in a page, and the most nodes in a tree
    depth: int
    proposals: int
    biases: int


@dataclass(frozen=True)
class DrafterInfo:
    kind: str
    levels: tuple[str, ...]  # the entry point that grows the tree from each depth
    reads_text: bool  # it runs on tokens, through `catch_up`; other drafters `observe` the target's hidden states

    @property
    def speculation(self) -> str:
        return speculation_of(self.kind)


@dataclass(frozen=True)
class Manifest:
    model_type: str
    quantization: str
    isa: str
    cpu_features: tuple[str, ...]
    vocabulary: int
    tap_layers: tuple[int, ...]
    limits: Limits
    drafter: DrafterInfo | None
    entries: tuple[str, ...]
    tensors: tuple[TensorSpec, ...]
    recipes: tuple[Recipe, ...]
    model: str = ""
    config_digest: str = ""  # of the config that the library was compiled from
    drafter_digest: str = ""  # of its drafter's shape
    files: dict[str, str] = field(default_factory=dict)  # in a bundle: SHA-256 by file name

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, "abi_version": ABI_VERSION, **asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps(fields), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        fields = _frozen(read_json(path))
        for name, supported in (("format_version", FORMAT_VERSION), ("abi_version", ABI_VERSION)):
            if (found := fields.pop(name, None)) != supported:
                raise GorgonError(
                    f"{path} has {name} {found} and this Gorgon reads {supported}; "
                    "upgrade Gorgon, or make the bundle again with `gorgon compile`"
                )
        try:
            fields["limits"] = Limits(**fields["limits"])
            fields["drafter"] = fields["drafter"] and DrafterInfo(**fields["drafter"])
            fields["tensors"] = tuple(TensorSpec(**tensor) for tensor in fields["tensors"])
            fields["recipes"] = tuple(
                Recipe(**{**recipe, "sources": tuple(Source(**source) for source in recipe["sources"])})
                for recipe in fields["recipes"]
            )
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise GorgonError(f"{path} is damaged ({error}); make the bundle again with `gorgon compile`") from error


def _frozen(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return {key: _frozen(item) for key, item in value.items()} if isinstance(value, dict) else value
