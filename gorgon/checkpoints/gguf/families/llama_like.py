"""Llama, Mistral 3, SmolLM3, Phi-2, Phi-3 and StarCoder2."""

from functools import cached_property
from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.transformer import MLP, QKV, Transformer
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import View


class Llama(Transformer):
    """Also Mistral and Mixtral, which llama.cpp files under the same name."""

    interleaves_pairs = True
    router_name = "block_sparse_moe.gate"

    @cached_property
    def experts(self) -> int:
        return self.settings.count(Keys.LLM.EXPERT_COUNT, 0, least=0)

    @cached_property
    def mlp_bias(self) -> bool:
        return self._allows_biases and self.has_bias(*MLP)

    @cached_property
    def attention_bias(self) -> bool:
        return self._allows_biases and super().attention_bias

    def own_config(self) -> dict[str, Any]:
        config = super().own_config()
        if self._allows_biases:
            return config | {"model_type": "llama", "attention_bias": self.attention_bias, "mlp_bias": self.mlp_bias}
        config |= {"model_type": "mistral", "sliding_window": self.window}
        if self.experts:
            config |= {
                "model_type": "mixtral",
                "num_local_experts": self.experts,
                "num_experts_per_tok": self.chosen_experts,
            }
        return config

    @property
    def _allows_biases(self) -> bool:
        """Whether this is Llama proper. Mistral and Mixtral have none."""
        return not (self.experts or self.window)


class SmolLm3(Llama):
    """The file does not say which layers lack RoPE. llama.cpp and transformers' default both take every fourth."""

    def own_config(self) -> dict[str, Any]:
        if self.window or self.experts:
            raise self.settings.refusal(Keys.Attention.SLIDING_WINDOW if self.window else Keys.LLM.EXPERT_COUNT)
        return super().own_config() | {"model_type": "smollm3"}


class Mistral3(Transformer):
    """Ministral 3, and Mistral Small 3.1 and later."""

    model_type = "ministral3"
    interleaves_pairs = True
    attention_biases = (False, False)

    def own_config(self) -> dict[str, Any]:
        rope = dict(self.rope)
        if rope["rope_type"] == "yarn" and (strength := self.settings.factor(Keys.Rope.SCALING_YARN_LOG_MUL, 0)):
            if "attention_factor" in rope:
                raise self.settings.refusal(Keys.Rope.SCALING_ATTN_FACTOR)
            rope |= {"mscale": 1.0, "mscale_all_dim": strength}
        rope["llama_4_scaling_beta"] = self.settings.factor(Keys.Attention.TEMPERATURE_SCALE, 0)
        rope.setdefault("original_max_position_embeddings", self.context)
        return super().own_config() | {"rope_parameters": rope, "sliding_window": self.window}


class Phi2(Transformer):
    model_type = "phi"
    final_norm_name = "model.final_layernorm"
    has_layer_norms = True
    partial_rotary = True
    epsilon_name = "layer_norm_eps"

    def translate(self) -> None:
        self.bias("lm_head", Role.OUTPUT, None, self.tensors.rows(tensor_name(Role.TOKEN_EMBD)))
        super().translate()

    def layer(self, layer: int, prefix: str) -> None:
        hidden = self.hidden
        self.norm(f"{prefix}input_layernorm", Role.ATTN_NORM, layer)
        self.projections(layer, f"{prefix}self_attn.", bias=True)
        self.linear(f"{prefix}self_attn.dense", Role.ATTN_OUT, layer, (hidden, self.heads * self.head_size), bias=True)
        self.linear(f"{prefix}mlp.fc1", Role.FFN_UP, layer, (self.mlp_width, hidden), bias=True)
        self.linear(f"{prefix}mlp.fc2", Role.FFN_DOWN, layer, (hidden, self.mlp_width), bias=True)


class Phi3(Transformer):
    model_type = "phi3"
    partial_rotary = True
    attention_biases = (False, False)

    def projections(self, layer: int, prefix: str, bias: bool) -> None:
        parts = self.qkv(layer)
        shape = (sum(part.shape[0] for part in parts), self.hidden)
        self.views[f"{prefix}qkv_proj.weight"] = View(shape, [part.pieces[0] for part in parts], is_matrix=True)

    @cached_property
    def mlp_width(self) -> int:
        return max(super().mlp_width // 2, 1)  # its up projection holds the gate too

    def mlp(self, layer: int, prefix: str) -> None:
        self.linear(f"{prefix}mlp.gate_up_proj", Role.FFN_UP, layer, (2 * self.mlp_width, self.hidden))
        self.linear(f"{prefix}mlp.down_proj", Role.FFN_DOWN, layer, (self.hidden, self.mlp_width))

    def own_config(self) -> dict[str, Any]:
        if self.rope["rope_type"] not in ("default", "longrope"):  # all that transformers' Phi-3 takes
            raise self.settings.refusal(Keys.Rope.SCALING_FACTOR)
        original = self.rope.get("original_max_position_embeddings", self.context)
        return super().own_config() | {"sliding_window": self.window, "original_max_position_embeddings": original}


class Starcoder2(Transformer):
    model_type = "starcoder2"
    has_layer_norms = True
    epsilon_name = "norm_epsilon"

    @cached_property
    def attention_bias(self) -> bool:
        return self.has_bias(*QKV, Role.ATTN_QKV, Role.ATTN_OUT, *MLP)  # one option covers them all

    def mlp(self, layer: int, prefix: str) -> None:
        self.linear(f"{prefix}mlp.c_fc", Role.FFN_UP, layer, (self.mlp_width, self.hidden), self.attention_bias)
        self.linear(f"{prefix}mlp.c_proj", Role.FFN_DOWN, layer, (self.hidden, self.mlp_width), self.attention_bias)

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {"use_bias": self.attention_bias, "sliding_window": self.window}
