"""A mixture of experts, in the place of an MLP."""

from dataclasses import dataclass, replace

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear, activation_of
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import Store
from gorgon.errors import GorgonError
from gorgon.formats.recipes import EXPERT, Recipe, Source
from gorgon.formats.weights.layout import FORMATS
from gorgon.tir_kernels.cpu import experts, gating
from gorgon.tir_kernels.cpu.epilogue import Activation
from gorgon.tir_kernels.cpu.experts import Mixture


@dataclass(frozen=True)
class ExpertNames:
    """What checkpoints call a layer's tensors. The defaults are those of transformers' own modules."""

    router: tuple[str, ...] = ("mlp.gate.weight",)
    packed_gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)
    packed_down: tuple[str, ...] = ("mlp.experts.down_proj",)
    # The gate, up and down matrices of experts that are saved one by one.
    separate: tuple[str, ...] = tuple(f"mlp.experts.{EXPERT}.{part}_proj.weight" for part in ("gate", "up", "down"))


@dataclass(frozen=True)
class Experts:
    mixture: Mixture
    router: Linear  # with one more output if that gates the shared expert
    gate_up: Recipe
    down: Recipe
    activation: Activation
    renormalize: bool  # whether the weights of a row's experts sum to one
    shared: Block | None = None  # an expert that every row uses

    @classmethod
    def declare(
        cls,
        store: Store,
        names: ExpertNames,
        *,
        count: int,
        chosen: int,
        hidden: int,
        width: int,
        activation: str,
        renormalize: bool = True,
        shared: Block | None = None,
        shared_gate: str | None = None,
    ) -> "Experts":
        """`shared_gate` names the matrix whose sigmoid scales the shared expert."""
        if not (isinstance(count, int) and isinstance(chosen, int) and 1 <= chosen <= count):
            raise GorgonError(f"config.json has num_experts_per_tok {chosen} of {count} experts; correct those sizes")
        # A small error in the router can change which experts run.
        routes = [store.source((count, hidden), *names.router)]
        routes += [store.source((1, hidden), shared_gate)] if shared_gate else []
        router = Linear(store.unquantized().join("router", routes, hidden))

        gate_up = replace(store.source((count, 2 * width, hidden), *names.packed_gate_up), stacked=True)
        gate, up = (replace(gate_up, runs=((start, start + width),)) for start in (0, width))
        down = replace(store.source((count, hidden, width), *names.packed_down), stacked=True)
        if names.separate:
            gate, up, down = (_one_by_one(store, *pair) for pair in zip(names.separate, (gate, up, down), strict=True))
        return cls(
            Mixture(FORMATS[store.quantization], count, chosen, hidden, width),
            router,
            replace(store.join("experts.gate_up", [gate, up], hidden, gated=True), experts=count),
            replace(store.join("experts.down", [down], width), experts=count),
            activation_of(activation, gated=True),
            renormalize,
            shared,
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        mixture = self.mixture
        gates = self.router.weight.shape[0] - mixture.experts
        logits = self.router(g, x)
        chosen, weights = g.call(gating.top_k, mixture.experts, mixture.chosen, self.renormalize, gates, logits=logits)
        slots, starts, used, inputs = g.call(experts.dispatch, mixture, x=x, chosen=chosen)
        plan = {"starts": starts, "used": used}
        gate_up, down = g.weight(self.gate_up), g.weight(self.down)
        [inputs] = g.call(experts.up, g.isa, mixture, self.activation, inputs=inputs, weight=gate_up, **plan)
        [partials] = g.call(experts.down, g.isa, mixture, inputs=inputs, weight=down, **plan)
        shared = self.shared(g, x) if self.shared else None
        terms = {"partials": partials, "slots": slots, "weights": weights, "shared": shared, "logits": logits}
        return g.call(experts.combine, mixture, shared is not None, gates > 0, **terms)[0]


def _one_by_one(store: Store, name: str, packed: Source) -> Source:
    return replace(store.source((packed.rows, packed.shape[-1]), name), otherwise=packed)
