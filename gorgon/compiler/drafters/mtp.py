"""A multi-token-prediction layer: one block over the target's last hidden state and the next token's embedding."""

from gorgon.checkpoints.drafters.mtp_layouts import LAYOUTS, MtpLayout
from gorgon.compiler.drafters.attending import AttendingDrafter
from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.assembly import Assembly
from gorgon.compiler.layers.basic import Linear, concat
from gorgon.compiler.models import with_defaults
from gorgon.compiler.models.qwen2 import Qwen2
from gorgon.compiler.models.qwen3_5_moe_text import Qwen35Moe
from gorgon.compiler.models.qwen3_5_text import Qwen35
from gorgon.compiler.models.qwen3_next import Qwen3Next

_FAMILIES = {"mimo": Qwen2, "qwen3_5": Qwen35, "qwen3_5_moe": Qwen35Moe, "qwen3_next": Qwen3Next}


class MtpLayer(AttendingDrafter):
    @property
    def _layout(self) -> MtpLayout:
        return LAYOUTS[self.options["layout"]]

    def family(self) -> Assembly:
        if family := _FAMILIES.get(self.options["layout"]):
            return family(with_defaults(self.options["config"]).get_text_config(), self.store)
        return super().family()

    def inputs(self, g: Graph, feature: Tensor) -> tuple[Tensor, Tensor]:
        layout = self._layout
        size = self.feature_size
        token = self.blocks.norm(self.store, layout.token_norm)(g, self.target.embed(g, shift=self.shift))
        hidden = self.blocks.norm(self.store, layout.hidden_norm)(g, feature)
        joined = concat(g, hidden, token) if layout.hidden_first else concat(g, token, hidden)
        x = Linear.declare(self.store, {layout.projection: size}, 2 * size)(g, joined)
        return x, self.norm(g, "input_layernorm", x)

    def step(self, g: Graph, feature: Tensor, level: int) -> tuple[Tensor, Tensor]:
        x = self.blocks.norm(self.store, self._layout.final_norm)(g, self.run_layer(g, feature))
        return x, self.output(g, x)
