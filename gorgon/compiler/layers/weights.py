"""Declares weights: their names in a checkpoint, and the precision that each is stored in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gorgon.errors import GorgonError
from gorgon.recipes import Origin, Recipe, Source


@dataclass(frozen=True)
class Store:
    origin: Origin
    quantization: str
    prefix: str = ""

    @property
    def cache_dtype(self) -> str:
        return "float32" if self.quantization == "f32" else "float16"

    @property
    def vocabulary_format(self) -> str:
        """Embeddings and output layers lose too much at 4 bits."""
        return "q8" if self.quantization == "q4" else self.quantization

    def within(self, prefix: str) -> "Store":
        return replace(self, prefix=self.prefix + prefix)

    def name(self, local: str) -> str:
        return f"{self.origin}.{self.prefix}{local}"

    def source(self, shape: tuple[int, ...], *names: str) -> Source:
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise GorgonError(f"config.json gives {self.prefix}{names[0]} the shape {list(shape)}; correct its sizes")
        full = [self.prefix + name for name in names]
        # A checkpoint saved from the base model class lacks the prefix of the causal-LM wrapper.
        bare = [name.removeprefix("model.") for name in full if name.startswith("model.")]
        return Source(self.origin, (*full, *bare), shape)

    def matrix(self, parts: Mapping[str, int], inputs: int, gated: bool = False) -> Recipe:
        """Several matrices of the checkpoint, given with their output sizes, as one."""
        sources = tuple(self.source((size, inputs), name) for name, size in parts.items())
        shape = (sum(parts.values()), inputs)
        return Recipe(self.name("+".join(parts)), self.origin, self.quantization, shape, sources, gated)

    def vector(self, parts: Mapping[str, int], gated: bool = False) -> Recipe:
        sources = tuple(self.source((size,), name) for name, size in parts.items())
        return Recipe(self.name("+".join(parts)), self.origin, "vector", (sum(parts.values()),), sources, gated)

    def constant(self, name: str, values: tuple[float, ...]) -> Recipe:
        return Recipe(self.name(name), self.origin, "vector", (len(values),), values=values)
