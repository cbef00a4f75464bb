"""What a compiled library says about itself: its tensors, entry points and limits, and how to make its weights."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from gorgon.errors import GorgonError
from gorgon.formats.backends import BACKENDS, CPU
from gorgon.formats.recipes import Origin, Recipe
from gorgon.formats.records import field_names, from_known_fields
from gorgon.support.files import read_json

FORMAT_VERSION = 1
ABI_VERSION = 1
PLAN_VERSION = 1  # of the launches in a GPU's library

MANIFEST_FILE = "manifest.json"
LIBRARY_FILE = BACKENDS[CPU]

WEIGHT_FILES: dict[Origin, str] = {
    "target": "weights.safetensors",
    "draft": "draft.safetensors",
    "vision": "vision.safetensors",
}

Role: TypeAlias = Literal["weight", "state", "arena", "pages", "window_pages", "recurrent", "input"]
# The host chooses how many units these have, and lists each sequence's in page_table, window_table and state_table.
POOLED: tuple[Role, ...] = ("pages", "window_pages", "recurrent")

# Every entry point takes these sizes, in this order, and uses those it needs.
SIZES = ("sequences", "rows", "outputs", "level")

ENCODE = "encode"  # an encoder's entry point
ENCODED = "encoded"  # its result
SEGMENTS = "segments"  # its input that gives each row the first row of its segment, and the row after the last


def entry_symbol(prefix: str, variant: str, entry_point: str) -> str:
    """Returns the name under which a CPU's library exports one variant of an entry point."""
    return f"{prefix}_{variant}_{entry_point}"


def encoder_name(variant: str) -> str:
    """Returns the name under which a variant of the encoder's code lies beside that of the loop's."""
    return f"{variant}_encoder"


def speculation_of(kind: str) -> str:
    """The `speculation` setting that selects a kind of drafter."""
    return "medusa" if kind == "chained" else kind


@dataclass(frozen=True)
class TensorSpec:
    """One pointer of the table that entry points take. One of the `POOLED` roles has the shape of one unit."""

    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Limits:
    sequences: int
    rows: int
    context: int
    page: int  # cells in a page, and the most nodes in a tree
    depth: int
    proposals: int
    biases: int
    window: int = 0  # a row reads "window_pages" at this many positions at most, its own included
    outputs: int = 0  # the most rows that get logits, if not all may
    whole_rows: int = 0  # of the largest image whose rows see each other, and so run in one step
    chunk_rows: int = 0  # of a step without such an image, if `rows` was raised to hold one


@dataclass(frozen=True)
class Variant:
    """The entry points compiled for one instruction set. All variants read the same tensors."""

    isa: str
    cpu_features: tuple[str, ...]


@dataclass(frozen=True)
class DrafterInfo:
    kind: str
    levels: tuple[str, ...]  # the entry point that grows the tree from each depth
    reads_text: bool  # it runs on tokens, through `catch_up`; other drafters `observe` the target's hidden states
    block_size: int = 0  # a block drafter has one level, which runs on that many rows for each root
    block_depth: int = 0  # of the trees that this level grows

    @property
    def speculation(self) -> str:
        return speculation_of(self.kind)

    @property
    def depth(self) -> int:
        return self.block_depth or len(self.levels)

    def block_rows(self, sequences: int, limits: Limits) -> int:
        """Returns the rows of each block in a batch of that size, as the library shortens them to fit one pass."""
        return min(self.block_size, (limits.outputs or limits.rows) // sequences)


@dataclass(frozen=True)
class EncoderInfo:
    """The entry point `encode`. It takes a table of its own tensors, so a host that never calls it provides none."""

    origin: Origin  # of its weights: "vision" for a tower, or "target" if the model is nothing but an encoder
    rows: int  # the most in one pass
    outputs: int
    tensors: tuple[TensorSpec, ...]
    output_inputs: tuple[str, ...] = ()  # the inputs that have a row for each output, and not for each row

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.tensors if spec.role == "input"}

    @property
    def width(self) -> int:
        """The number of columns in the result."""
        return next(spec.shape[1] for spec in self.tensors if spec.name == ENCODED)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "EncoderInfo":
        tensors = tuple(from_known_fields(TensorSpec, tensor) for tensor in fields["tensors"])
        return from_known_fields(cls, {**fields, "tensors": tensors})


@dataclass(frozen=True)
class Manifest:
    model_type: str
    quantization: str
    variants: tuple[Variant, ...]  # best first
    vocabulary: int
    tap_layers: tuple[int, ...]
    limits: Limits
    drafter: DrafterInfo | None
    entries: tuple[str, ...]
    tensors: tuple[TensorSpec, ...]
    recipes: tuple[Recipe, ...]
    backend: str = CPU
    platform: str = "host"
    symbol_prefix: str = "gorgon"
    model: str = ""
    config_digest: str = ""  # of the config that the library was compiled from
    drafter_digest: str = ""  # of its drafter's shape
    files: dict[str, str] = field(default_factory=dict)  # in a bundle: SHA-256 by file name
    capabilities: tuple[str, ...] = ()  # optional features of the library; a host ignores those that it does not know
    drafter_name: str = ""  # for people to read; a cached library has none, since several drafters may share it
    kv_cache: str = ""  # the K/V format, which older libraries do not state
    encoder: EncoderInfo | None = None
    image_refusal: str = ""  # why a model that has a vision tower was compiled without it

    @property
    def generates(self) -> bool:
        """Whether the library has the loop. If not, it has only an encoder."""
        return self.encoder is None or self.sees_images

    @property
    def sees_images(self) -> bool:
        return self.encoder is not None and self.encoder.origin == "vision"

    @property
    def kv_format(self) -> str:
        return self.kv_cache or ("f32" if self.quantization == "f32" else "f16")

    @property
    def library_file(self) -> str:
        return BACKENDS[self.backend]

    def symbol(self, isa: str, entry: str) -> str:
        return entry_symbol(self.symbol_prefix, isa, entry)

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, "abi_version": ABI_VERSION, **asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps({**fields, "checksum": _checksum(fields)}), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        fields = _frozen(read_json(path))
        if "checksum" in fields:
            intact = fields.pop("checksum") == _checksum(fields)
        else:  # an unknown key may be what damage has left of that one
            intact = fields.keys() <= {"format_version", "abi_version", *field_names(cls)}
        for name, supported in (("format_version", FORMAT_VERSION), ("abi_version", ABI_VERSION)):
            if (found := fields.pop(name, None)) != supported:
                raise GorgonError(
                    f"{path} has {name} {found} and this Gorgon reads {supported}; "
                    "upgrade Gorgon, or make the bundle again with `gorgon compile`"
                )
        if not intact:
            raise GorgonError(f"{path} is damaged (its checksum differs); make the bundle again with `gorgon compile`")
        # A manifest without that key names any back end but the CPU's as its platform.
        platform = fields.get("platform")
        backend = fields.setdefault("backend", platform if platform in tuple(BACKENDS) else CPU)
        if backend not in tuple(BACKENDS):
            raise GorgonError(f"{path} is for the back end {backend!r}, which this Gorgon lacks; upgrade Gorgon")
        try:
            fields["limits"] = from_known_fields(Limits, fields["limits"])
            fields["variants"] = tuple(from_known_fields(Variant, variant) for variant in fields["variants"])
            fields["drafter"] = fields["drafter"] and from_known_fields(DrafterInfo, fields["drafter"])
            fields["tensors"] = tuple(from_known_fields(TensorSpec, tensor) for tensor in fields["tensors"])
            fields["recipes"] = tuple(map(Recipe.from_fields, fields["recipes"]))
            fields["encoder"] = fields.get("encoder") and EncoderInfo.from_fields(fields["encoder"])
            return from_known_fields(cls, fields)
        except (KeyError, TypeError) as error:
            raise GorgonError(f"{path} is damaged ({error}); make the bundle again with `gorgon compile`") from error


def _checksum(fields: dict[str, Any]) -> str:
    """Hashes the file's text before this last field, so the embedded runtime checks it without writing JSON."""
    return hashlib.sha256(json.dumps(fields)[:-1].encode()).hexdigest()


def _frozen(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return {key: _frozen(item) for key, item in value.items()} if isinstance(value, dict) else value
