"""A Llama whose MLP is down(tanh(gate(x)) * up(x)), which none of Gorgon's kernels computes."""

from dataclasses import dataclass

from transformers import AutoConfig, LlamaConfig
from tvm import relax

from gorgon.compiler.layers.assembly import Assembly
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.precision import MatrixRole


class TanhGateConfig(LlamaConfig):
    model_type = "tanh_gate"


AutoConfig.register("tanh_gate", TanhGateConfig)


@dataclass(frozen=True)
class TanhGatedMlp:
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, g, x):
        gate = g.emit(relax.op.tanh(self.gate(g, x, MatrixRole.MLP_INPUT)))
        gated = g.emit(relax.op.multiply(gate, self.up(g, x, MatrixRole.MLP_INPUT)))
        return self.down(g, gated, MatrixRole.MLP_OUTPUT)


class TanhGate(Assembly):
    def mlp(self, index, weights):
        weights = weights.within("mlp.")
        width = self.config.intermediate_size
        return TanhGatedMlp(
            gate=Linear.declare(weights, {"gate_proj": width}, self.hidden),
            up=Linear.declare(weights, {"up_proj": width}, self.hidden),
            down=Linear.declare(weights, {"down_proj": self.hidden}, width),
        )


build = TanhGate.build
