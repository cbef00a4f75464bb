"""Qwen2, Qwen3, Qwen3.5, their mixtures of experts, and Qwen3-Next."""

from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.base import BIAS
from gorgon.checkpoints.gguf.families.transformer import FULL, LINEAR, QKV, SHARED_MLP, Transformer
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import View, log_of_negated
from gorgon.errors import GorgonError

_RECURRENT_LAYERS = "{arch}.attention.recurrent_layers"
_FULL_ATTENTION_INTERVAL = 4  # by default
_MTP_VOCABULARY = (Role.NEXTN_EMBED_TOKENS, Role.NEXTN_SHARED_HEAD_HEAD)


class Qwen2(Transformer):
    model_type = "qwen2"
    attention_biases = (True, False)


class Qwen3(Transformer):
    model_type = "qwen3"
    head_norms = True

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {"attention_bias": self.attention_bias}


class _Mixture(Transformer):
    renormalizes = False  # the converter does not write this, so each architecture has a default

    @cached_property
    def experts(self) -> int:
        return self.settings.count(Keys.LLM.EXPERT_COUNT)

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {
            "num_experts": self.experts,
            "num_experts_per_tok": self.chosen_experts,
            "moe_intermediate_size": self.mlp_width,
            "norm_topk_prob": self.settings.flag(Keys.LLM.EXPERT_WEIGHTS_NORM, self.renormalizes),
        }


class _SharedMixture(_Mixture):
    """Has a gated shared expert too."""

    def mlp(self, layer: int, prefix: str) -> None:
        self.mixture(layer, prefix)
        self.gated_mlp(f"{prefix}mlp.shared_expert.", SHARED_MLP, layer, self._shared_width, bias=False)
        self.linear(f"{prefix}mlp.shared_expert_gate", Role.FFN_GATE_INP_SHEXP, layer, (1, self.hidden))

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {"shared_expert_intermediate_size": self._shared_width}

    @property
    def _shared_width(self) -> int:
        return self.tensors.rows(tensor_name(Role.FFN_UP_SHEXP, 0))


class Qwen2Moe(_SharedMixture):
    model_type = "qwen2_moe"

    @cached_property
    def attention_biases(self) -> tuple[bool, bool]:
        return self.has_bias(*QKV, Role.ATTN_QKV), False

    def own_config(self) -> dict[str, Any]:
        qkv_bias, _ = self.attention_biases
        return super().own_config() | {"qkv_bias": qkv_bias}


class Qwen3Moe(_Mixture, Qwen3):
    model_type = "qwen3_moe"
    renormalizes = True


class Qwen35(Qwen3):
    """Its last blocks may be MTP layers."""

    model_type = "qwen3_5_text"
    norms_plus_one = True
    partial_rotary = True
    gated_attention = True
    mlp_norm = Role.ATTN_POST_NORM

    def translate(self) -> None:
        settings = self.settings
        self.layers -= settings.count(Keys.LLM.NEXTN_PREDICT_LAYERS, 0, least=0, most=self.blocks - 1)
        has_mtp = self.has(Role.NEXTN_EH_PROJ, self.layers)
        if has_mtp and not self.has(Role.ATTN_NORM, 0):
            raise GorgonError(f"{self.header.path} holds only a model's MTP layer; give the model's own GGUF")
        self._taps = settings.count(Keys.SSM.CONV_KERNEL)
        self._key_size = settings.count(Keys.SSM.STATE_SIZE)
        self._key_heads = settings.count(Keys.SSM.GROUP_COUNT)
        self._value_heads = settings.multiple(Keys.SSM.TIME_STEP_RANK, of=self._key_heads)
        self._value_size = settings.multiple(Keys.SSM.INNER_SIZE, of=self._value_heads) // self._value_heads
        # Gorgon drafts with the first MTP layer, and only if that shares the model's vocabulary layers.
        own_vocabulary = any(self.has(role, self.layers) for role in _MTP_VOCABULARY)
        if has_mtp and not own_vocabulary:
            self._mtp(self.layers)
        for block in range(self.layers, self.blocks):
            self.tensors.ignore(f"blk.{block}.")
        super().translate()

    def mixer(self, layer: int, prefix: str) -> None:
        if layer < self.layers and self._layer_types[layer] == LINEAR:
            self._delta_net(layer, f"{prefix}linear_attn.")
        else:
            super().mixer(layer, prefix)

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {
            "layer_types": self._layer_types,
            "linear_conv_kernel_dim": self._taps,
            "linear_key_head_dim": self._key_size,
            "linear_value_head_dim": self._value_size,
            "linear_num_key_heads": self._key_heads,
            "linear_num_value_heads": self._value_heads,
            "mtp_num_hidden_layers": int("mtp.fc.weight" in self.views),
        }

    @cached_property
    def _layer_types(self) -> list[str]:
        interval = self.settings.count(Keys.LLM.FULL_ATTENTION_INTERVAL, _FULL_ATTENTION_INTERVAL)
        if _RECURRENT_LAYERS in self.settings:
            recurrent = self.settings.per_layer(_RECURRENT_LAYERS, self.blocks)[: self.layers]
        else:
            recurrent = [(layer + 1) % interval for layer in range(self.layers)]
        return [LINEAR if flag else FULL for flag in recurrent]

    @property
    def _values(self) -> int:
        return self._value_heads * self._value_size

    @property
    def _keys(self) -> int:
        """The width of the queries and keys together."""
        return 2 * self._key_heads * self._key_size

    def _delta_net(self, layer: int, prefix: str) -> None:
        heads = self._value_heads
        self.linear(f"{prefix}out_proj", Role.SSM_OUT, layer, (self.hidden, self._values))
        self.tensor(f"{prefix}conv1d.weight", Role.SSM_CONV1D, layer, (self._keys + self._values, 1, self._taps))
        self.tensor(f"{prefix}A_log", Role.SSM_A, layer, (heads,), suffix="", undo=log_of_negated)
        self.tensor(f"{prefix}dt_bias", Role.SSM_DT, layer, (heads,), suffix=BIAS)
        self.tensor(f"{prefix}norm.weight", Role.SSM_NORM, layer, (self._value_size,))  # the one norm without + 1
        self._delta_inputs(layer, prefix)

    def _qkv_and_z(self, layer: int, prefix: str) -> None:
        self.linear(f"{prefix}in_proj_qkv", Role.ATTN_QKV, layer, (self._keys + self._values, self.hidden))
        self.linear(f"{prefix}in_proj_z", Role.ATTN_GATE, layer, (self._values, self.hidden))

    def _delta_inputs(self, layer: int, prefix: str) -> None:
        """Presents the input projections, and puts the heads of the whole block in order."""
        heads = self._value_heads
        keys = self._keys
        values = self._values
        self._qkv_and_z(layer, prefix)
        self.linear(f"{prefix}in_proj_b", Role.SSM_BETA, layer, (heads, self.hidden))
        self.linear(f"{prefix}in_proj_a", Role.SSM_ALPHA, layer, (heads, self.hidden))

        # transformers keeps a key head's value heads together. The file has the first of each, then the second...
        head_order = np.arange(heads).reshape(-1, self._key_heads).T.ravel()
        value_order = np.arange(values).reshape(heads, -1)[head_order].ravel()
        channel_order = np.concatenate([np.arange(keys), keys + value_order])
        for name in ("in_proj_b.weight", "in_proj_a.weight", "A_log", "dt_bias"):
            self.reorder(prefix + name, head_order)
        for name in ("in_proj_qkv.weight", "conv1d.weight"):
            self.reorder(prefix + name, channel_order)
        self.reorder(f"{prefix}in_proj_z.weight", value_order)
        output = f"{prefix}out_proj.weight"
        self.views[output] = replace(self.views[output], columns=value_order)

    def _mtp(self, block: int) -> None:
        self.layer(block, "mtp.layers.0.")
        self.linear("mtp.fc", Role.NEXTN_EH_PROJ, block, (self.hidden, 2 * self.hidden))
        self.norm("mtp.pre_fc_norm_embedding", Role.NEXTN_ENORM, block)
        self.norm("mtp.pre_fc_norm_hidden", Role.NEXTN_HNORM, block)
        has_norm = self.has(Role.NEXTN_SHARED_HEAD_NORM, block)
        self.norm("mtp.norm", Role.NEXTN_SHARED_HEAD_NORM if has_norm else Role.OUTPUT_NORM, block)


class Qwen35Moe(_SharedMixture, Qwen35):
    model_type = "qwen3_5_moe_text"
    renormalizes = True

    def own_config(self) -> dict[str, Any]:
        config = super().own_config()
        if not config.pop("norm_topk_prob"):
            raise self.settings.refusal(Keys.LLM.EXPERT_WEIGHTS_NORM)
        return config


class Qwen3Next(Qwen35Moe):
    """The converter cuts `in_proj_qkvz` in two, and the parts often get different types.

    Each keeps its type in Qwen3.5-MoE's layout, whose maths is the same. The value heads are in transformers' order.
    """

    def _delta_inputs(self, layer: int, prefix: str) -> None:
        group = self._value_heads // self._key_heads
        self._unpack(layer, prefix, Role.SSM_BETA_ALPHA, {"b": [group], "a": [group]})
        if self.has(Role.SSM_IN, layer):  # from before the converter cut it
            values = group * self._value_size
            self._unpack(layer, prefix, Role.SSM_IN, {"qkv": [self._key_size, self._key_size, values], "z": [values]})
        else:
            self._qkv_and_z(layer, prefix)

    def _unpack(self, layer: int, prefix: str, role: Role, projections: dict[str, list[int]]) -> None:
        """Takes apart a matrix in which each key head has rows of every projection, in parts of those sizes."""
        sizes = list(chain(*projections.values()))
        piece = self.take(role, layer, (self._key_heads * sum(sizes), self.hidden))
        parts = iter(np.split(np.arange(piece.rows).reshape(self._key_heads, -1), np.cumsum(sizes), axis=1))
        for name, own_sizes in projections.items():
            order = np.concatenate([next(parts).ravel() for _ in own_sizes])
            rows = replace(piece, rows=len(order), order=order)
            self.views[f"{prefix}in_proj_{name}.weight"] = View((len(order), self.hidden), [rows], is_matrix=True)
