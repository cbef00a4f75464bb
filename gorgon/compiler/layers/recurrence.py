"""The parts of recurrent blocks: a recurrence with its state, the convolution before it and the norm after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Recipe
from gorgon.tir_kernels.ops import norms
from gorgon.tir_kernels.ops.recurrent import CommitState, PlanWalks, StateUpdate, journal, recurrent_states
from gorgon.tir_kernels.ops.rows import ColumnSlice
from gorgon.tir_kernels.ops.rules import MAX_D_STATE, CausalConvolution, Rule

STATE_CONTEXT = 2**17  # state has no limit of its own; this one only sizes the buffer of a sequence's tokens


class Columns(NamedTuple):
    """A tensor's columns from `start` on. Kernels read them where they lie."""

    tensor: Tensor
    start: int = 0

    @property
    def slice(self) -> ColumnSlice:
        return ColumnSlice(self.start, dimensions(self.tensor)[1])


def split(tensor: Tensor, *sizes: int) -> list[Columns]:
    """Returns consecutive parts of those sizes, and then the rest."""
    return [Columns(tensor, sum(sizes[:index])) for index in range(len(sizes) + 1)]


def check_heads(heads: int, groups: int) -> None:
    if min(heads, groups) < 1 or heads % groups:
        raise GorgonError(f"config.json has {heads} recurrent heads in {groups} groups; correct those sizes")


@dataclass(frozen=True)
class Recurrence:
    """One layer's state update, with its states and its journal."""

    name: str
    rule: Rule
    weights: Mapping[str, Recipe]

    def __post_init__(self) -> None:
        if not 0 < self.rule.d_state <= MAX_D_STATE:
            raise GorgonError(
                f"config.json gives {self.name} a state of size {self.rule.d_state}; Gorgon supports 1 to {MAX_D_STATE}"
            )

    @classmethod
    def convolution(cls, store: WeightScope, channels: int, taps: int, bias: bool, activation: str) -> "Recurrence":
        if activation not in ("silu", "swish"):
            raise GorgonError(f"config.json asks for hidden_act {activation!r}; Gorgon supports only silu here")
        weights = {"weight": store.flat("conv1d.weight", (channels, 1, taps), last_first=True)}
        if bias:
            weights["bias"] = store.vector({"conv1d.bias": channels})
        rule = CausalConvolution(heads=1, width=channels, d_state=taps - 1, taps=taps, biased=bool(bias))
        return cls(store.name("conv1d"), rule, weights)

    def __call__(self, g: Graph, **inputs: Columns) -> Tensor:
        update = StateUpdate(self.rule, tuple(inputs[name].slice for name in self.rule.inputs))
        tensors = {name: columns.tensor for name, columns in inputs.items()}
        return g.call(update, **tensors, **self._own_tensors(g))[0]

    def commit(self, g: Graph) -> None:
        g.call(CommitState(self.rule), **self._own_tensors(g))

    def _own_tensors(self, g: Graph) -> dict[str, Tensor]:
        if "walks" not in g.shared:
            g.shared["walks"] = g.call(PlanWalks())
        visits, lines = g.shared["walks"]
        return {
            "visits": visits,
            "lines": lines,
            "journal": g.memory(f"{self.name}.journal", journal(self.rule)),
            "states": g.memory(f"{self.name}.state", recurrent_states(self.rule), "recurrent"),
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
        shared_weight = self.weight.shape[0] < width
        norm = norms.GroupNorm(self.groups, width // self.groups, self.epsilon, shared_weight, gate and gate.slice)
        return g.call(norm, x=x, weight=g.weight(self.weight), gates=gate and gate.tensor)[0]
