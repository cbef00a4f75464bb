"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next. The block is its own cache."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.recurrence import GroupNorm, Recurrence, check_heads, split
from gorgon.compiler.layers.weights import Parts, Rows, WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.tir_kernels.ops.rules import DeltaRule


@dataclass(frozen=True)
class GatedDeltaNet:
    input: Linear
    gates: Linear
    convolution: Recurrence
    scan: Recurrence
    norm: GroupNorm
    output: Linear

    @classmethod
    def declare(cls, config: Any, store: WeightScope, packs_by_key_head: bool = False) -> "GatedDeltaNet":
        """With `packs_by_key_head`, two matrices hold all the projections, for one key head after another."""
        hidden = config.hidden_size
        heads = config.linear_num_value_heads
        key_heads = config.linear_num_key_heads
        key_size = config.linear_key_head_dim
        value_size = config.linear_value_head_dim
        check_heads(heads, key_heads)
        values = heads * value_size
        channels = 2 * key_heads * key_size + values
        rule = DeltaRule(heads, value_size, key_size, key_heads, scale=max(key_size, 1) ** -0.5)
        weights = {"A": store.flat("A_log", (heads,), negative_exp=True), "dt_bias": store.vector({"dt_bias": heads})}
        inputs: Parts = {"in_proj_qkv": channels, "in_proj_z": values}
        gates: Parts = {"in_proj_b": heads, "in_proj_a": heads}
        if packs_by_key_head:
            group = heads // key_heads
            inputs = {"in_proj_qkvz": _by_part(key_heads, key_size, key_size, group * value_size, group * value_size)}
            gates = {"in_proj_ba": _by_part(key_heads, group, group)}
        return cls(
            Linear.declare(store, inputs, hidden),
            Linear.declare(store, gates, hidden),
            Recurrence.convolution(store, channels, config.linear_conv_kernel_dim, False, config.hidden_act),
            Recurrence(store.name("delta"), rule, weights),
            GroupNorm(store.vector({"norm.weight": value_size}), heads, config.rms_norm_eps),
            Linear.declare(store, {"out_proj": hidden}, values),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        sizes = self.scan.rule.inputs
        mixed, z = split(self.input(g, x), self.convolution.rule.columns)
        beta, decay = split(self.gates(g, x, MatrixRole.RECURRENT_GATE), sizes["beta"])
        query, key, value = split(self.convolution(g, x=mixed), sizes["query"], sizes["key"])
        y = self.scan(g, query=query, key=key, value=value, decay=decay, beta=beta)
        return self.output(g, self.norm(g, y, z))

    def commit(self, g: Graph) -> None:
        self.convolution.commit(g)
        self.scan.commit(g)


def _by_part(heads: int, *sizes: int) -> Rows:
    """Gathers each part of all heads, from a matrix in which every head has parts of those sizes."""
    stride = sum(sizes)
    parts = pairwise(accumulate(sizes, initial=0))
    runs = tuple((head * stride + start, head * stride + stop) for start, stop in parts for head in range(heads))
    return Rows(heads * stride, runs)
