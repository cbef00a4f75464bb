"""A mixture of experts (MoE), in the place of an MLP."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear, activation_of, add
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.errors import GorgonError
from gorgon.formats.recipes import EXPERT, Recipe, Source
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels.ops.activations import ClampedSwiglu
from gorgon.tir_kernels.ops.experts import ExpertMatmul, TopKGating


@dataclass(frozen=True)
class ExpertNames:
    """What checkpoints call a layer's tensors. The defaults are those of transformers' own modules."""

    router: tuple[str, ...] = ("mlp.gate.weight",)
    packed_gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)  # without gates, the up matrices alone
    packed_down: tuple[str, ...] = ("mlp.experts.down_proj",)
    # The gate (if any), up and down matrices of experts that are saved one by one.
    separate: tuple[str, ...] = tuple(f"mlp.experts.{EXPERT}.{part}_proj.weight" for part in ("gate", "up", "down"))
    alternating: bool = False  # whether a stack's gate and up outputs take turns, and do not make up a half each


@dataclass(frozen=True)
class Routing:
    """How a router departs from a plain softmax. `TopKGating` defines the terms."""

    inputs: int | None = None  # the width that it reads, if not the experts' own
    scale: float = 1.0
    expert_scales: str | None = None  # names the vector
    sigmoid: bool = False
    # The rest apply to sigmoid scores only.
    selection_bias: str | None = None  # names the vector
    groups: int = 1
    top_groups: int = 1
    epsilon: float = TopKGating.epsilon

    def gating(self, count: int, chosen: int, renormalize: bool, spare_columns: int) -> TopKGating:
        if not (isinstance(count, int) and isinstance(chosen, int) and 1 <= chosen <= count):
            raise GorgonError(f"config.json has num_experts_per_tok {chosen} of {count} experts; correct those sizes")
        if not self._has_sound_groups(count, chosen):
            raise GorgonError(
                f"config.json picks {chosen} of {count} experts from topk_group {self.top_groups} "
                f"of n_group {self.groups}; correct those sizes"
            )
        return TopKGating(
            count,
            chosen,
            renormalize,
            spare_columns,
            scale=float(self.scale),
            has_expert_scales=bool(self.expert_scales),
            sigmoid=self.sigmoid,
            has_selection_bias=bool(self.selection_bias),
            groups=self.groups,
            top_groups=self.top_groups,
            epsilon=self.epsilon,
        )

    def vectors(self, store: WeightScope, count: int) -> dict[str, Recipe]:
        """Returns the gating's weights, by its names for them."""
        names = {"selection_bias": self.selection_bias, "expert_scales": self.expert_scales}
        return {key: store.vector({name: count}) for key, name in names.items() if name}

    def _has_sound_groups(self, count: int, chosen: int) -> bool:
        groups = self.groups
        top_groups = self.top_groups
        if not (isinstance(groups, int) and isinstance(top_groups, int) and 1 <= top_groups <= groups):
            return False
        size, rest = divmod(count, groups)
        return not rest and chosen <= top_groups * size and (size > 1 or top_groups == groups)  # two experts score one


_SOFTMAX = Routing()


@dataclass(frozen=True)
class Experts:
    router: Linear  # with one more output if that gates the shared expert
    gating: TopKGating
    matmul: ExpertMatmul
    weights: Mapping[str, Recipe]  # of the two operators, by their names for them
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
        activation: str | ClampedSwiglu,
        gated: bool = True,
        bias: bool = False,
        renormalize: bool = True,
        routing: Routing = _SOFTMAX,
        shared: Block | None = None,
        shared_gate: str | None = None,
    ) -> "Experts":
        """Each row uses `chosen` of `count` experts. `shared_gate` names the matrix whose sigmoid scales `shared`.

        With `bias`, the router and the stacks have biases, which are named after them.
        """
        gating = routing.gating(count, chosen, bool(renormalize), spare_columns=int(bool(shared_gate)))
        router_inputs = routing.inputs or hidden
        routes = [store.source((count, router_inputs), *names.router)]
        if shared_gate:
            routes.append(store.source((1, router_inputs), shared_gate))
        router_bias = store.vector({names.router[0].replace(".weight", ".bias"): count}) if bias else None
        router = Linear(store.join("router", routes, router_inputs, role=MatrixRole.ROUTER), router_bias)

        *up_sources, down_source = _expert_sources(store, names, count, hidden, width, gated)
        gate_up = store.join("experts.gate_up", up_sources, hidden, gated, MatrixRole.EXPERT)
        down = store.join("experts.down", [down_source], width, role=MatrixRole.EXPERT)
        matmul = ExpertMatmul(
            WEIGHT_FORMATS[gate_up.format],
            experts=count,
            top_k=chosen,
            hidden=hidden,
            width=width,
            activation=activation_of(activation, gated) if isinstance(activation, str) else activation,
            has_shared=shared is not None,
            gates_shared=bool(shared_gate),
            other_format=None if down.format == gate_up.format else WEIGHT_FORMATS[down.format],
            biased=bias,
        )
        recipes = {"gate_up": gate_up, "down": down}
        if bias:
            *up_biases, down_bias = _stacked_sources(store, names, count, hidden, width, gated, biases=True)
            recipes["gate_up_bias"] = store.join("experts.gate_up_bias", up_biases, gated=gated)
            recipes["down_bias"] = store.join("experts.down_bias", [down_bias])
        stacks = {name: replace(recipe, experts=count) for name, recipe in recipes.items()}
        return cls(router, gating, matmul, stacks | routing.vectors(store, count), shared)

    def __call__(self, g: Graph, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        """The router reads `router_input`, or else `x` as the experts do."""
        logits = self.router(g, x if router_input is None else router_input)
        tensors = {name: g.weight(recipe) for name, recipe in self.weights.items()}
        chosen, weights = g.call(self.gating, logits=logits, **tensors)
        shared = self.shared(g, x) if self.shared else None
        return g.call(self.matmul, x=x, chosen=chosen, weights=weights, shared=shared, logits=logits, **tensors)[0]


@dataclass(frozen=True)
class LatentExperts:
    """Experts that work in a narrower space than the router and the shared expert do."""

    narrow: Linear
    experts: Experts
    widen: Linear
    shared: Block

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        routed = self.widen(g, self.experts(g, self.narrow(g, x), router_input=x))
        return add(g, routed, self.shared(g, x))


def _expert_sources(
    store: WeightScope, names: ExpertNames, count: int, hidden: int, width: int, gated: bool
) -> list[Source]:
    """Returns the gate (if any), up and down matrices, from experts that are saved one by one or else stacked."""
    stacked = _stacked_sources(store, names, count, hidden, width, gated)
    if not names.separate:
        return stacked
    return [
        replace(store.source((source.rows, source.shape[-1]), name), otherwise=source)
        for name, source in zip(names.separate, stacked, strict=True)
    ]


def _stacked_sources(
    store: WeightScope, names: ExpertNames, count: int, hidden: int, width: int, gated: bool, biases: bool = False
) -> list[Source]:
    """Returns the gate (if any), up and down matrices in the stacks of all experts, or their biases."""

    def stack(stored: tuple[str, ...], outputs: int, inputs: int) -> Source:
        if biases:
            return replace(store.source((count, outputs), *(f"{name}_bias" for name in stored)), stacked=True)
        shape = (count, inputs, outputs) if store.inputs_first else (count, outputs, inputs)
        return replace(store.source(shape, *stored), stacked=True, transposed=store.inputs_first)

    down = stack(names.packed_down, hidden, width)
    if not gated:
        return [stack(names.packed_gate_up, width, hidden), down]
    end = 2 * width
    gate_up = stack(names.packed_gate_up, end, hidden)
    runs = ((0, end, 2), (1, end, 2)) if names.alternating else ((0, width), (width, end))
    return [*(replace(gate_up, runs=(run,)) for run in runs), down]
