"""The one Llama-style layer, with pages of its own, that EAGLE-3 and MTP drafters are built around."""

from abc import abstractmethod

from gorgon.compiler.drafter_formats import DrafterShape
from gorgon.compiler.drafters.base import FeatureDrafter
from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.attention import Attention, KvCache, head_size
from gorgon.compiler.layers.basic import GatedMlp, RmsNorm, add
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.rope import Rope
from gorgon.compiler.models import with_defaults
from gorgon.tir_kernels import drafting


class AttendingDrafter(FeatureDrafter):
    attention_inputs = 1  # in hidden sizes

    def __init__(self, shape: DrafterShape, target: Decoder, quantization: str) -> None:
        super().__init__(shape, target, quantization)
        self.options, self.layer = shape.options, self.store.within(shape.options["prefix"])
        self.config = config = with_defaults({**shape.options["config"], "model_type": "llama"})
        size, biases = config.hidden_size, shape.options["biases"]
        cache, inputs = (
            KvCache.declare(config, self.store, 1, Rope.from_config(config, head_size(config))),
            size * self.attention_inputs,
        )
        weights = self.layer.within("self_attn.")
        self._attention = Attention.declare(weights, cache, 0, inputs, size, "q_proj" in biases, "o_proj" in biases)
        weights = self.layer.within("mlp.")
        self._mlp = GatedMlp.declare(weights, size, config.intermediate_size, config.hidden_act, "up_proj" in biases)

    @property
    def state_size(self) -> int:
        return self.config.hidden_size

    @abstractmethod
    def inputs(self, g: Graph, state: Tensor) -> tuple[Tensor, Tensor]:
        """The residual and the attention's input, from each row's token and the state before it."""

    def norm(self, g: Graph, name: str, x: Tensor) -> Tensor:
        return RmsNorm.declare(self.layer, name, self.state_size, self.config.rms_norm_eps)(g, x)

    def run_layer(self, g: Graph, state: Tensor) -> Tensor:
        residual, x = self.inputs(g, state)
        x = add(g, residual, self._attention(g, x))
        return add(g, x, self._mlp(g, self.norm(g, "post_attention_layernorm", x)))

    def remember(self, g: Graph, features: Tensor) -> None:
        # With one layer, keys and values need nothing past its inputs.
        g.call(drafting.follow_accepted, g.capacity)
        self._attention.remember(g, self.inputs(g, features)[1])
