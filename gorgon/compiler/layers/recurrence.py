"""The parts of recurrent blocks: a recurrence with its state, the convolution before it and the norm after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.weights import Store
from gorgon.errors import GorgonError
from gorgon.formats.manifest import TensorSpec
from gorgon.formats.recipes import Recipe
from gorgon.tir_kernels.cpu import recurrent_state
from gorgon.tir_kernels.cpu.group_norm import group_norm
from gorgon.tir_kernels.cpu.recurrence import MAX_STATE_DEPTH, Rule
from gorgon.tir_kernels.cpu.recurrence_rules import CausalConvolution
from gorgon.tir_kernels.cpu.recurrent_state import Placement


class Columns(NamedTuple):
    """A tensor's columns from `start` on. Kernels read them where they lie."""

    tensor: Tensor
    start: int = 0

    @property
    def placement(self) -> Placement:
        return self.start, dimensions(self.tensor)[1]


def split(tensor: Tensor, *sizes: int) -> list[Columns]:
    """Parts of those sizes, and the rest."""
    return [Columns(tensor, sum(sizes[:index])) for index in range(len(sizes) + 1)]


def check_heads(heads: int, groups: int) -> None:
    if min(heads, groups) < 1 or heads % groups:
        raise GorgonError(f"config.json has {heads} recurrent heads in {groups} groups; correct those sizes")


@dataclass(frozen=True)
class Recurrence:
    name: str
    rule: Rule
    weights: Mapping[str, Recipe]

    def __post_init__(self) -> None:
        if not 0 < self.rule.depth <= MAX_STATE_DEPTH:
            raise GorgonError(
                f"config.json gives {self.name} a state of size {self.rule.depth}; "
                f"Gorgon supports 1 to {MAX_STATE_DEPTH}"
            )

    @classmethod
    def convolution(cls, store: Store, channels: int, taps: int, bias: bool, activation: str) -> "Recurrence":
        if activation not in ("silu", "swish"):
            raise GorgonError(f"config.json asks for hidden_act {activation!r}; Gorgon supports only silu here")
        weights = {"weight": store.flat("conv1d.weight", (channels, 1, taps), last_first=True)}
        if bias:
            weights["bias"] = store.vector({"conv1d.bias": channels})
        return cls(store.name("conv1d"), CausalConvolution(1, channels, taps - 1, taps, bias), weights)

    def __call__(self, g: Graph, **inputs: Columns) -> Tensor:
        placements = tuple(inputs[name].placement for name in self.rule.inputs)
        tensors = {name: columns.tensor for name, columns in inputs.items()}
        return g.call(recurrent_state.scan, g.capacity, self.rule, placements, **tensors, **self._bound(g))[0]

    def commit(self, g: Graph) -> None:
        g.call(recurrent_state.replay, g.capacity, self.rule, **self._bound(g))

    def _bound(self, g: Graph) -> dict[str, Tensor]:
        if "draft_plan" not in g.shared:
            g.shared["draft_plan"] = g.call(recurrent_state.plan_drafts, g.capacity)
        visits, lines = g.shared["draft_plan"]
        journal = TensorSpec(f"{self.name}.journal", "state", "float32", (g.capacity.most_outputs, self.rule.kept_size))
        g.program.tensors.setdefault(journal.name, journal)
        return {
            "visits": visits,
            "lines": lines,
            "journal": g.published(journal.name),
            "units": g.recurrent(f"{self.name}.state", "float32", g.isa.unit_shape(self.rule)),
            **{name: g.weight(recipe) for name, recipe in self.weights.items()},
        }


@dataclass(frozen=True)
class GroupNorm:
    """RMSNorm within each group of columns. The weight covers all groups, or one and is then shared."""

    weight: Recipe
    groups: int
    epsilon: float

    def __call__(self, g: Graph, x: Tensor, gate: Columns | None = None) -> Tensor:
        width = dimensions(x)[1]
        options = (self.groups, width // self.groups, self.epsilon, self.weight.shape[0] < width)
        gates = {"gates": gate.tensor} if gate else {}
        return g.call(group_norm, *options, gate and gate.placement, x=x, weight=g.weight(self.weight), **gates)[0]
