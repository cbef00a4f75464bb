"""Declares weights: their names in a checkpoint, and how each is made from the tensors there."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from gorgon.compiler.precision import MatrixRole, Precision
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Origin, Recipe, Run, Source


@dataclass(frozen=True)
class Rows:
    """Some runs of the `total` rows of a fused tensor, in the order wanted."""

    total: int
    runs: tuple[Run, ...]


Parts: TypeAlias = Mapping[str, int | Rows]  # tensors by name, each with its number of rows


@dataclass(frozen=True)
class WeightScope:
    """A place in a checkpoint, with the settings that apply to the weights below it. It makes their recipes."""

    origin: Origin
    quantization: str
    prefix: str = ""
    # A checkpoint saved from the base model class lacks the prefix of the causal-LM wrapper.
    aliases: tuple[tuple[str, str], ...] = (("model.", ""),)
    scale: float = 1.0
    offset: float = 0.0
    inputs_first: bool = False
    mixed_layers: int = 0  # the model's depth, if q4 may spend more bits where they matter
    layer: int | None = None
    kv_cache: str = "auto"
    stored: Mapping[str, str] = field(default_factory=dict, compare=False)  # the formats that matrices keep

    @property
    def precision(self) -> Precision:
        return Precision(self.quantization, self.mixed_layers, self.layer, self.kv_cache, self.stored)

    def within(self, prefix: str) -> "WeightScope":
        return replace(self, prefix=self.prefix + prefix)

    def in_layer(self, index: int, prefix: str) -> "WeightScope":
        """Returns the scope of the model's layer of that index, whose depth the precision policy may consider."""
        return replace(self.within(prefix), layer=index)

    def also(self, prefix: str, alias: str) -> "WeightScope":
        """Returns a scope where names that start with `prefix` may start with `alias` instead."""
        return replace(self, aliases=(*self.aliases, (prefix, alias)))

    def scaled(self, scale: float = 1.0, offset: float = 0.0) -> "WeightScope":
        """Returns a scope whose weights become `value * scale + offset`."""
        return replace(self, scale=self.scale * scale, offset=self.offset * scale + offset)

    def transposed(self) -> "WeightScope":
        """Returns a scope whose matrices the checkpoint stores as [inputs, outputs]."""
        return replace(self, inputs_first=True)

    def unquantized(self) -> "WeightScope":
        """Returns a scope whose matrices stay floats, unless the checkpoint has quantised them."""
        return replace(self, quantization=self.precision.float_format)

    def name(self, local: str) -> str:
        """Returns the name of a weight or a cache in the library."""
        return f"{self.origin}.{self.prefix}{local}"

    def source(self, shape: tuple[int, ...], *names: str) -> Source:
        """Returns the checkpoint's tensor of that shape which has the first of these names, or an alias of one."""
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise GorgonError(f"config.json gives {self.prefix}{names[0]} the shape {list(shape)}; correct its sizes")
        full = [self.prefix + name for name in names]
        others = [new + name.removeprefix(old) for old, new in self.aliases for name in full if name.startswith(old)]
        return Source(self.origin, (*full, *others), shape, scale=self.scale, offset=self.offset)

    def part(self, name: str, rows: int | Rows, inputs: int | None = None) -> Source:
        """Returns rows of a matrix or, without `inputs`, of a vector."""
        if isinstance(rows, int):
            rows = Rows(rows, runs=())
        if inputs is None:
            return replace(self.source((rows.total,), name), runs=rows.runs)
        shape = (inputs, rows.total) if self.inputs_first else (rows.total, inputs)
        return replace(self.source(shape, name), runs=rows.runs, transposed=self.inputs_first)

    def matrix(self, parts: Parts, inputs: int, gated: bool = False) -> Recipe:
        """Joins several matrices of the checkpoint. If `gated`, the first half of the rows gates the second."""
        sources = [self.part(name, rows, inputs) for name, rows in parts.items()]
        return self.join("+".join(parts), sources, inputs, gated)

    def vector(self, parts: Parts, gated: bool = False) -> Recipe:
        """Joins several vectors of the checkpoint."""
        return self.join("+".join(parts), [self.part(name, rows) for name, rows in parts.items()], None, gated)

    def join(
        self,
        name: str,
        sources: Sequence[Source],
        inputs: int | None = None,
        gated: bool = False,
        role: MatrixRole = MatrixRole.OTHER,
    ) -> Recipe:
        """Makes one matrix of the rows of `sources` or, without `inputs`, one vector."""
        rows = sum(source.rows for source in sources)
        # One tensor may feed several weights, which need different names.
        if any(source.runs for source in sources):
            name += "." + hashlib.sha256(repr([source.runs for source in sources]).encode()).hexdigest()[:8]
        if inputs is None:
            return Recipe(self.name(name), self.origin, "vector", (rows,), tuple(sources), gated)
        format = self.precision.format(role, sources)
        return Recipe(self.name(name), self.origin, format, (rows, inputs), tuple(sources), gated)

    def reshaped(self, name: str, shape: tuple[int, ...], columns: int) -> Recipe:
        """Makes a matrix of any tensor, such as a convolution's kernel, with that many of its values in each row."""
        return self.join(name, [replace(self.source(shape, name), columns=columns)], columns)

    def flat(self, name: str, shape: tuple[int, ...], last_first: bool = False, negative_exp: bool = False) -> Recipe:
        """Makes a vector of any tensor, perhaps with its last axis moved to the front, or as `-exp(value)`."""
        source = replace(self.source(shape, name), transposed=last_first, negative_exp=negative_exp)
        return Recipe(self.name(name), self.origin, "vector", (math.prod(shape),), (source,))

    def constant(self, name: str, values: tuple[float, ...]) -> Recipe:
        """Makes a vector that follows from the config."""
        return Recipe(self.name(name), self.origin, "vector", (len(values),), values=values)


Store = WeightScope  # also public under this name
