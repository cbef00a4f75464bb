"""Declares weights: their names in a checkpoint, and the precision that each is stored in."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from gorgon.compiler.precision import mixed_format
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Origin, Recipe, Run, Source


@dataclass(frozen=True)
class Rows:
    """Some runs of the `total` rows of a fused tensor, in the order wanted."""

    total: int
    runs: tuple[Run, ...]


Parts: TypeAlias = Mapping[str, int | Rows]  # tensors by name, each with its number of rows


@dataclass(frozen=True)
class Store:
    origin: Origin
    quantization: str
    prefix: str = ""
    # A checkpoint saved from the base model class lacks the prefix of the causal-LM wrapper.
    aliases: tuple[tuple[str, str], ...] = (("model.", ""),)
    scale: float = 1.0
    offset: float = 0.0
    inputs_first: bool = False
    mixed_layers: int = 0  # the model's depth, if q4 may spend more bits where they matter

    @property
    def cache_dtype(self) -> str:
        return "float32" if self.quantization == "f32" else "float16"

    @property
    def vocabulary_format(self) -> str:
        """Embeddings and output layers lose too much at 4 bits."""
        if self.quantization != "q4":
            return self.quantization
        return "q6" if self.mixed_layers else "q8"

    def within(self, prefix: str) -> "Store":
        return replace(self, prefix=self.prefix + prefix)

    def also(self, prefix: str, alias: str) -> "Store":
        """Names that start with `prefix` may start with `alias` instead."""
        return replace(self, aliases=(*self.aliases, (prefix, alias)))

    def scaled(self, scale: float = 1.0, offset: float = 0.0) -> "Store":
        """Its weights become `value * scale + offset`."""
        return replace(self, scale=self.scale * scale, offset=self.offset * scale + offset)

    def transposed(self) -> "Store":
        """Its matrices are stored as [inputs, outputs]."""
        return replace(self, inputs_first=True)

    def unquantized(self) -> "Store":
        """For small matrices whose errors are costly."""
        return replace(self, quantization="f32" if self.quantization == "f32" else "f16")

    def name(self, local: str) -> str:
        return f"{self.origin}.{self.prefix}{local}"

    def source(self, shape: tuple[int, ...], *names: str) -> Source:
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise GorgonError(f"config.json gives {self.prefix}{names[0]} the shape {list(shape)}; correct its sizes")
        full = [self.prefix + name for name in names]
        others = [new + name.removeprefix(old) for old, new in self.aliases for name in full if name.startswith(old)]
        return Source(self.origin, (*full, *others), shape, scale=self.scale, offset=self.offset)

    def part(self, name: str, rows: int | Rows, inputs: int | None = None) -> Source:
        """Rows of a matrix or, without `inputs`, of a vector."""
        total, runs = (rows.total, rows.runs) if isinstance(rows, Rows) else (rows, ())
        if inputs is None:
            return replace(self.source((total,), name), runs=runs)
        shape = (inputs, total) if self.inputs_first else (total, inputs)
        return replace(self.source(shape, name), runs=runs, transposed=self.inputs_first)

    def matrix(self, parts: Parts, inputs: int, gated: bool = False) -> Recipe:
        """Several matrices of the checkpoint as one. If `gated`, the first half of the rows gates the second."""
        sources = [self.part(name, rows, inputs) for name, rows in parts.items()]
        recipe = self.join("+".join(parts), sources, inputs, gated)
        if recipe.format == "q4" and self.mixed_layers:
            return replace(recipe, format=mixed_format(recipe.name, self.mixed_layers))
        return recipe

    def vector(self, parts: Parts, gated: bool = False) -> Recipe:
        return self.join("+".join(parts), [self.part(name, rows) for name, rows in parts.items()], None, gated)

    def join(self, name: str, sources: Sequence[Source], inputs: int | None = None, gated: bool = False) -> Recipe:
        """The rows of `sources` as one matrix or, without `inputs`, one vector."""
        rows = sum(source.rows for source in sources)
        format, shape = ("vector", (rows,)) if inputs is None else (self.quantization, (rows, inputs))
        # One tensor may feed several weights, which need different names.
        if any(source.runs for source in sources):
            name += "." + hashlib.sha256(repr([source.runs for source in sources]).encode()).hexdigest()[:8]
        return Recipe(self.name(name), self.origin, format, shape, tuple(sources), gated)

    def flat(self, name: str, shape: tuple[int, ...], last_first: bool = False, negative_exp: bool = False) -> Recipe:
        """A tensor of any shape as a vector, perhaps with its last axis moved to the front, or as `-exp(value)`."""
        source = replace(self.source(shape, name), transposed=last_first, negative_exp=negative_exp)
        return Recipe(self.name(name), self.origin, "vector", (math.prod(shape),), (source,))

    def constant(self, name: str, values: tuple[float, ...]) -> Recipe:
        return Recipe(self.name(name), self.origin, "vector", (len(values),), values=values)
