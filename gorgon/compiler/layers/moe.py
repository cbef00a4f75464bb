"""A mixture of experts (MoE), in the place of an MLP."""

from dataclasses import dataclass, replace

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear, activation_of
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.errors import GorgonError
from gorgon.formats.recipes import EXPERT, Recipe, Source
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.experts import ExpertMatmul, TopKGating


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
    router: Linear  # with one more output if that gates the shared expert
    gating: TopKGating
    matmul: ExpertMatmul
    gate_up: Recipe
    down: Recipe
    shared: Block | None = None  # an expert that every row uses

    @classmethod
    def declare(
        cls,
        store: WeightScope,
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
        """Each row uses `chosen` of `count` experts. `shared_gate` names the matrix whose sigmoid scales `shared`."""
        if not (isinstance(count, int) and isinstance(chosen, int) and 1 <= chosen <= count):
            raise GorgonError(f"config.json has num_experts_per_tok {chosen} of {count} experts; correct those sizes")
        routes = [store.source((count, hidden), *names.router)]
        if shared_gate:
            routes.append(store.source((1, hidden), shared_gate))
        router = Linear(store.join("router", routes, hidden, role=MatrixRole.ROUTER))
        gating = TopKGating(count, chosen, bool(renormalize), spare_columns=len(routes) - 1)

        gate, up, down = _expert_sources(store, names, count, hidden, width)
        gate_up_recipe = store.join("experts.gate_up", [gate, up], hidden, gated=True, role=MatrixRole.EXPERT)
        down_recipe = store.join("experts.down", [down], width, role=MatrixRole.EXPERT)
        matmul = ExpertMatmul(
            WEIGHT_FORMATS[gate_up_recipe.format],
            experts=count,
            top_k=chosen,
            hidden=hidden,
            width=width,
            activation=activation_of(activation, gated=True),
            has_shared=shared is not None,
            gates_shared=bool(shared_gate),
            other_format=None if down_recipe.format == gate_up_recipe.format else WEIGHT_FORMATS[down_recipe.format],
        )
        return cls(
            router, gating, matmul, replace(gate_up_recipe, experts=count), replace(down_recipe, experts=count), shared
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        logits = self.router(g, x)
        chosen, weights = g.call(self.gating, logits=logits)
        [result] = g.call(
            self.matmul,
            x=x,
            chosen=chosen,
            weights=weights,
            gate_up=g.weight(self.gate_up),
            down=g.weight(self.down),
            shared=self.shared(g, x) if self.shared else None,
            logits=logits,
        )
        return result


def _expert_sources(store: WeightScope, names: ExpertNames, count: int, hidden: int, width: int) -> list[Source]:
    """Returns the gate, up and down matrices, from experts that are saved one by one or else stacked in one tensor."""
    gate_up = replace(store.source((count, 2 * width, hidden), *names.packed_gate_up), stacked=True)
    stacked = [
        replace(gate_up, runs=((0, width),)),
        replace(gate_up, runs=((width, 2 * width),)),
        replace(store.source((count, hidden, width), *names.packed_down), stacked=True),
    ]
    if not names.separate:
        return stacked
    return [
        replace(store.source((source.rows, source.shape[-1]), name), otherwise=source)
        for name, source in zip(names.separate, stacked, strict=True)
    ]
