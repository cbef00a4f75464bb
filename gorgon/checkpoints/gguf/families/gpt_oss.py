"""gpt-oss, whose experts transformers keeps as [inputs, outputs], with their gate and up outputs taking turns."""

from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.base import BIAS
from gorgon.checkpoints.gguf.families.transformer import Transformer
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import Piece, View

_WINDOW_PERIOD = 2


class GptOss(Transformer):
    model_type = "gpt_oss"
    mlp_norm = Role.ATTN_POST_NORM
    router_name = "mlp.router"

    @cached_property
    def experts(self) -> int:
        return self.settings.count(Keys.LLM.EXPERT_COUNT)

    @property
    def window(self) -> int:
        return self.settings.count(Keys.Attention.SLIDING_WINDOW)

    def attention(self, layer: int, prefix: str) -> None:
        super().attention(layer, prefix)
        self.tensor(f"{prefix}sinks", Role.ATTN_SINKS, layer, (self.heads,))

    def mixture(self, layer: int, prefix: str) -> None:
        super().mixture(layer, prefix)
        count = self.experts
        gate_up, down = (prefix + name for name in self.expert_names)
        for name in (gate_up, down):
            view = self.views[name]
            _, outputs, inputs = view.shape
            shape = (count, inputs, outputs)
            self.views[name] = replace(view, shape=shape, transposed=True, alternating=name == gate_up)
        self.bias(prefix + self.router_name, Role.FFN_GATE_INP, layer, count)
        self.tensor(f"{down}_bias", Role.FFN_DOWN_EXP, layer, (count, self.hidden), BIAS)
        pairs = zip(self._biases(Role.FFN_GATE_EXP, layer), self._biases(Role.FFN_UP_EXP, layer), strict=True)
        self.views[f"{gate_up}_bias"] = View((count, 2 * self.mlp_width), list(chain(*pairs)), alternating=True)

    def own_config(self) -> dict[str, Any]:
        rope = self.rope
        if self.settings.number(Keys.Rope.FREQ_BASE_SWA, rope["rope_theta"]) != rope["rope_theta"]:
            raise self.settings.refusal(Keys.Rope.FREQ_BASE_SWA)
        return super().own_config() | {
            "attention_bias": self.attention_bias,
            "layer_types": self.window_layer_types(_WINDOW_PERIOD),
            "sliding_window": self.window,
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.chosen_experts,
            # The converter drops this option, which gpt-oss was trained with.
            "rope_parameters": rope | {"truncate": False} if rope["rope_type"] == "yarn" else rope,
        }

    def _biases(self, role: Role, layer: int) -> list[Piece]:
        """Returns each expert's biases, as a row for each output."""
        count = self.experts
        width = self.mlp_width
        return self.tensors.take(tensor_name(role, layer, BIAS), (count * width,), (count, width)).split(
            [width] * count
        )
