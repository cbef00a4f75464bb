"""GPT-2, whose matrices transformers keeps as [inputs, outputs]."""

from dataclasses import replace
from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.base import Translation
from gorgon.checkpoints.gguf.tensors import tensor_name


class Gpt2(Translation):
    model_type = "gpt2"
    layer_prefix = "transformer.h.{}."
    embedding_name = "transformer.wte"
    final_norm_name = "transformer.ln_f"
    has_layer_norms = True

    def translate(self) -> None:
        self._width = self.tensors.rows(tensor_name(Role.FFN_UP, 0))
        self.linear("transformer.wpe", Role.POS_EMBD, None, (self.context, self.hidden))
        super().translate()

    def layer(self, layer: int, prefix: str) -> None:
        hidden = self.hidden
        self.norm(f"{prefix}ln_1", Role.ATTN_NORM, layer)
        self._transposed(f"{prefix}attn.c_attn", Role.ATTN_QKV, layer, (3 * hidden, hidden))
        self._transposed(f"{prefix}attn.c_proj", Role.ATTN_OUT, layer, (hidden, hidden))
        self.norm(f"{prefix}ln_2", Role.FFN_NORM, layer)
        self._transposed(f"{prefix}mlp.c_fc", Role.FFN_UP, layer, (self._width, hidden))
        self._transposed(f"{prefix}mlp.c_proj", Role.FFN_DOWN, layer, (hidden, self._width))

    def own_config(self) -> dict[str, Any]:
        heads = self.settings.count(Keys.Attention.HEAD_COUNT)
        if self.hidden % heads:
            raise self.settings.invalid(Keys.Attention.HEAD_COUNT, f"a divisor of the width {self.hidden:,}")
        if self.settings.count(Keys.Attention.HEAD_COUNT_KV, heads) != heads:
            raise self.settings.refusal(Keys.Attention.HEAD_COUNT_KV)
        return {
            "n_embd": self.hidden,
            "n_head": heads,
            "n_layer": self.layers,
            "n_inner": self._width,
            "n_positions": self.context,
            "layer_norm_epsilon": self.epsilon,
        }

    def _transposed(self, name: str, role: Role, layer: int, stored_shape: tuple[int, int]) -> None:
        self.linear(name, role, layer, stored_shape, bias=True)
        self.views[f"{name}.weight"] = replace(self.views[f"{name}.weight"], shape=stored_shape[::-1], transposed=True)
