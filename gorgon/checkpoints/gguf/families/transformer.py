"""The Llama-style layer that most architectures vary: attention with RoPE, then an MLP or experts."""

from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.base import BIAS, Translation
from gorgon.checkpoints.gguf.rope import rope_parameters, rotary_factor
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import Piece, View

# transformers' names for the kinds of layer.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"

QKV = (Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V)
MLP = (Role.FFN_GATE, Role.FFN_UP, Role.FFN_DOWN)
SHARED_MLP = (Role.FFN_GATE_SHEXP, Role.FFN_UP_SHEXP, Role.FFN_DOWN_SHEXP)


class Transformer(Translation):
    interleaves_pairs = False  # whether the converter moved the two rows of each rotated pair side by side
    partial_rotary = False
    head_norms = False
    gated_attention = False
    mlp_norm = Role.FFN_NORM
    epsilon_name = "rms_norm_eps"
    router_name = "mlp.gate"
    expert_names = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")

    def layer(self, layer: int, prefix: str) -> None:
        self.norm(f"{prefix}input_layernorm", Role.ATTN_NORM, layer)
        self.mixer(layer, prefix)
        self.norm(f"{prefix}post_attention_layernorm", self.mlp_norm, layer)
        self.mlp(layer, prefix)

    def own_config(self) -> dict[str, Any]:
        return {
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.context,
            "rope_parameters": self.rope,
            self.epsilon_name: self.epsilon,
        }

    @cached_property
    def heads(self) -> int:
        return self.settings.count(Keys.Attention.HEAD_COUNT)

    @cached_property
    def kv_heads(self) -> int:
        """The number in each layer that has attention. Recurrent layers have none."""
        counts = set(self.settings.per_layer(Keys.Attention.HEAD_COUNT_KV, self.blocks, self.heads)) - {0}
        if len(counts) > 1:
            raise self.settings.refusal(Keys.Attention.HEAD_COUNT_KV)
        if not counts or self.heads % min(counts):
            raise self.settings.invalid(Keys.Attention.HEAD_COUNT_KV, f"a divisor of the {self.heads:,} heads")
        return counts.pop()

    @cached_property
    def head_size(self) -> int:
        size = self.settings.count(Keys.Attention.KEY_LENGTH, self.hidden // self.heads)
        if self.settings.count(Keys.Attention.VALUE_LENGTH, size) != size:
            raise self.settings.refusal(Keys.Attention.VALUE_LENGTH)
        return size

    @cached_property
    def rope(self) -> dict[str, Any]:
        rotated = self.settings.count(Keys.Rope.DIMENSION_COUNT, self.head_size, most=self.head_size)
        if rotated % 2:
            raise self.settings.invalid(Keys.Rope.DIMENSION_COUNT, "an even number")
        if rotated < self.head_size and not self.partial_rotary:
            raise self.settings.refusal(Keys.Rope.DIMENSION_COUNT)
        parameters = rope_parameters(self.settings, self.tensors, rotated, self.context)
        if self.partial_rotary:
            parameters["partial_rotary_factor"] = rotary_factor(rotated, self.head_size)
        return parameters

    @cached_property
    def window(self) -> int | None:
        return self.settings.count(Keys.Attention.SLIDING_WINDOW, 0, least=0) or None

    def window_layer_types(self, period: int) -> list[str]:
        """Unless the file has a pattern of its own, the last of every `period` layers has no window."""
        key = Keys.Attention.SLIDING_WINDOW_PATTERN
        if self.settings.is_list(key):
            sliding = self.settings.per_layer(key, self.layers)
        else:
            period = self.settings.count(key, period, least=0)
            sliding = [not period or (layer + 1) % period for layer in range(self.layers)]
        return [SLIDING if slides and self.window else FULL for slides in sliding]

    @cached_property
    def attention_bias(self) -> bool:
        return self.has_bias(*QKV, Role.ATTN_QKV, Role.ATTN_OUT)

    @property
    def attention_biases(self) -> tuple[bool, bool]:
        """Whether the queries, keys and values have a bias, and whether the output has."""
        return self.attention_bias, self.attention_bias

    def mixer(self, layer: int, prefix: str) -> None:
        self.attention(layer, f"{prefix}self_attn.")

    def attention(self, layer: int, prefix: str) -> None:
        qkv_bias, output_bias = self.attention_biases
        self.projections(layer, prefix, qkv_bias)
        self.linear(f"{prefix}o_proj", Role.ATTN_OUT, layer, (self.hidden, self.heads * self.head_size), output_bias)
        if self.head_norms:
            self.norm(f"{prefix}q_norm", Role.ATTN_Q_NORM, layer, self.head_size)
            self.norm(f"{prefix}k_norm", Role.ATTN_K_NORM, layer, self.head_size)

    def projections(self, layer: int, prefix: str, bias: bool) -> None:
        for suffix in (".weight", BIAS) if bias else (".weight",):
            for letter, view in zip("qkv", self.qkv(layer, suffix), strict=True):
                name = f"{prefix}{letter}_proj{suffix}"
                self.views[name] = view
                if self.interleaves_pairs and letter != "v":
                    self.reorder(name, self._pair_order[: view.shape[0]])

    def qkv(self, layer: int, suffix: str = ".weight") -> list[View]:
        """Returns the weights or the biases of the queries, keys and values, which the file may hold fused."""
        keys = self.kv_heads * self.head_size
        sizes = [self.heads * self.head_size * (2 if self.gated_attention else 1), keys, keys]
        is_matrix = suffix != BIAS
        inputs = (self.hidden,) if is_matrix else ()
        if self.has(Role.ATTN_QKV, layer, suffix):
            parts = [[piece] for piece in self.take(Role.ATTN_QKV, layer, (sum(sizes), *inputs), suffix).split(sizes)]
        else:
            parts = [
                [self.take(role, layer, (size, *inputs), suffix)] if is_matrix or self.has(role, layer, BIAS) else []
                for role, size in zip(QKV, sizes, strict=True)
            ]
        return [View((size, *inputs), pieces, is_matrix) for size, pieces in zip(sizes, parts, strict=True)]

    @cached_property
    def _pair_order(self) -> np.ndarray:
        """Where the rows of the queries are stored: a head's first half at its even rows, its second at the odd."""
        if self.head_size % 2:
            raise self.settings.invalid(Keys.Attention.KEY_LENGTH, "an even number")
        return np.arange(self.heads * self.head_size).reshape(self.heads, -1, 2).swapaxes(1, 2).ravel()

    @cached_property
    def mlp_width(self) -> int:
        """The width of an MLP or of an expert. Older files lack the keys for some, so the tensors tell."""
        if not self.experts:
            return self.tensors.rows(tensor_name(Role.FFN_UP, 0))
        if self.has(Role.FFN_GATE_UP_EXP, 0):
            return self.tensors.rows(tensor_name(Role.FFN_GATE_UP_EXP, 0)) // 2
        return self.tensors.rows(self._first_expert(Role.FFN_UP, 0) or tensor_name(Role.FFN_UP_EXP, 0))

    @property
    def mlp_bias(self) -> bool:
        return False

    def mlp(self, layer: int, prefix: str) -> None:
        if self.experts:
            self.mixture(layer, prefix)
        else:
            self.gated_mlp(f"{prefix}mlp.", MLP, layer, self.mlp_width, self.mlp_bias)

    def gated_mlp(self, prefix: str, roles: tuple[Role, Role, Role], layer: int, width: int, bias: bool) -> None:
        gate, up, down = roles
        self.linear(f"{prefix}gate_proj", gate, layer, (width, self.hidden), bias)
        self.linear(f"{prefix}up_proj", up, layer, (width, self.hidden), bias)
        self.linear(f"{prefix}down_proj", down, layer, (self.hidden, width), bias)

    @property
    def experts(self) -> int:
        return 0

    @property
    def chosen_experts(self) -> int:
        return self.settings.count(Keys.LLM.EXPERT_USED_COUNT, most=self.experts)

    def mixture(self, layer: int, prefix: str) -> None:
        count = self.experts
        width = self.mlp_width
        self.linear(prefix + self.router_name, Role.FFN_GATE_INP, layer, (count, self.hidden))
        if self.has(Role.FFN_GATE_UP_EXP, layer):
            gate_up = [self.take(Role.FFN_GATE_UP_EXP, layer, (count, 2 * width, self.hidden))]
        else:
            gates = self._each_expert(Role.FFN_GATE_EXP, Role.FFN_GATE, layer, (width, self.hidden))
            ups = self._each_expert(Role.FFN_UP_EXP, Role.FFN_UP, layer, (width, self.hidden))
            gate_up = list(chain.from_iterable(zip(gates, ups, strict=True)))
        down = self._each_expert(Role.FFN_DOWN_EXP, Role.FFN_DOWN, layer, (self.hidden, width))
        gate_up_name, down_name = self.expert_names
        self.views[prefix + gate_up_name] = View((count, 2 * width, self.hidden), gate_up, is_matrix=True)
        self.views[prefix + down_name] = View((count, self.hidden, width), down, is_matrix=True)

    def _each_expert(self, stack: Role, role: Role, layer: int, shape: tuple[int, int]) -> list[Piece]:
        if self._first_expert(role, layer):
            return [self.take(role, layer, shape, f".{expert}.weight") for expert in range(self.experts)]
        return self.take(stack, layer, (self.experts, *shape)).split([shape[0]] * self.experts)

    def _first_expert(self, role: Role, layer: int) -> str | None:
        """Names the first expert's own tensor, if the file is from before llama.cpp stacked them."""
        name = tensor_name(role, layer, ".0.weight")
        return name if name in self.tensors else None
