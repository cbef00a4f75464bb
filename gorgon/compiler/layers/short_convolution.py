"""LFM's gated short convolution, in the place of attention. The block is its own cache."""

from dataclasses import dataclass

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.recurrence import Recurrence, split
from gorgon.compiler.layers.weights import WeightScope
from gorgon.tir_kernels.ops.rules import GatedConvolution


@dataclass(frozen=True)
class ShortConvolution:
    input: Linear
    convolution: Recurrence
    output: Linear

    @classmethod
    def declare(cls, store: WeightScope, hidden: int, taps: int, bias: bool) -> "ShortConvolution":
        weights = {"weight": store.flat("conv.weight", (hidden, 1, taps), last_first=True)}
        if bias:
            weights["bias"] = store.vector({"conv.bias": hidden})
        rule = GatedConvolution(heads=1, width=hidden, d_state=taps - 1, taps=taps, biased=bias)
        return cls(
            Linear.declare(store, {"in_proj": 3 * hidden}, hidden, bias),
            Recurrence(store.name("conv"), rule, weights),
            Linear.declare(store, {"out_proj": hidden}, hidden, bias),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        hidden = self.convolution.rule.columns
        b, c, mixed = split(self.input(g, x), hidden, hidden)
        return self.output(g, self.convolution(g, x=mixed, B=b, C=c))

    def commit(self, g: Graph) -> None:
        self.convolution.commit(g)
