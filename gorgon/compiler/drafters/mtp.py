"""A multi-token-prediction layer: one block over the target's last hidden state and the next token's embedding."""

from gorgon.compiler.drafters.attending import AttendingDrafter
from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear, concat


class MtpLayer(AttendingDrafter):
    def inputs(self, g: Graph, state: Tensor) -> tuple[Tensor, Tensor]:
        token = self.norm(g, "token_layernorm", self.target.embedding(g))
        joined = concat(g, token, self.norm(g, "hidden_layernorm", state))
        x = Linear.declare(self.layer, {"input_proj": self.state_size}, 2 * self.state_size)(g, joined)
        return x, self.norm(g, "input_layernorm", x)

    def step(self, g: Graph, state: Tensor, level: int) -> tuple[Tensor, Tensor]:
        x = self.norm(g, "final_layernorm", self.run_layer(g, state))
        return x, self.output_layer()(g, x)
