"""Mamba and Mamba-2, and the Mamba-2 block that hybrids have too."""

from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.base import BIAS, Translation
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import View, log_of_negated


class _Block:
    """The sizes and the tensors that both kinds of block have."""

    def __init__(self, model: Translation) -> None:
        self.model = model
        self.inner = model.settings.count(Keys.SSM.INNER_SIZE)
        self.state_size = model.settings.count(Keys.SSM.STATE_SIZE)
        self.taps = model.settings.count(Keys.SSM.CONV_KERNEL)
        self.bias = model.has_bias(Role.SSM_IN, Role.SSM_OUT)
        self.convolution_bias = model.has_bias(Role.SSM_CONV1D)

    @property
    def expand(self) -> int:
        return self.model.settings.multiple(Keys.SSM.INNER_SIZE, of=self.model.hidden) // self.model.hidden

    def _present_common(self, layer: int, prefix: str, projected: int, channels: int) -> None:
        model = self.model
        model.linear(f"{prefix}in_proj", Role.SSM_IN, layer, (projected, model.hidden), self.bias)
        model.linear(f"{prefix}out_proj", Role.SSM_OUT, layer, (model.hidden, self.inner), self.bias)
        model.tensor(f"{prefix}conv1d.weight", Role.SSM_CONV1D, layer, (channels, 1, self.taps))
        if self.convolution_bias:
            model.bias(f"{prefix}conv1d", Role.SSM_CONV1D, layer, channels)


class MambaBlock(_Block):
    def __init__(self, model: Translation) -> None:
        super().__init__(model)
        self.rank = model.settings.count(Keys.SSM.TIME_STEP_RANK)

    def present(self, layer: int, prefix: str) -> None:
        model = self.model
        inner = self.inner
        self._present_common(layer, prefix, 2 * inner, inner)
        model.linear(f"{prefix}x_proj", Role.SSM_X, layer, (self.rank + 2 * self.state_size, inner))
        model.linear(f"{prefix}dt_proj", Role.SSM_DT, layer, (inner, self.rank), bias=True)
        model.tensor(f"{prefix}A_log", Role.SSM_A, layer, (inner, self.state_size), suffix="", undo=log_of_negated)
        model.tensor(f"{prefix}D", Role.SSM_D, layer, (inner,), suffix="")

    def own_config(self) -> dict[str, Any]:
        return {"time_step_rank": self.rank}


class Mamba2Block(_Block):
    def __init__(self, model: Translation) -> None:
        super().__init__(model)
        self.groups = model.settings.count(Keys.SSM.GROUP_COUNT)
        self.heads = model.settings.multiple(Keys.SSM.TIME_STEP_RANK, of=self.groups)
        self.head_size = model.settings.multiple(Keys.SSM.INNER_SIZE, of=self.heads) // self.heads

    def present(self, layer: int, prefix: str) -> None:
        model = self.model
        inner = self.inner
        channels = inner + 2 * self.groups * self.state_size
        self._present_common(layer, prefix, inner + channels + self.heads, channels)
        model.tensor(f"{prefix}dt_bias", Role.SSM_DT, layer, (self.heads,), suffix=BIAS)
        model.tensor(f"{prefix}A_log", Role.SSM_A, layer, (self.heads,), suffix="", undo=log_of_negated)
        model.tensor(f"{prefix}D", Role.SSM_D, layer, (self.heads,), suffix="")
        by_group = (self.groups, inner // self.groups)
        norm = model.tensors.take(tensor_name(Role.SSM_NORM, layer), (inner,), stored_shape=by_group)
        model.views[f"{prefix}norm.weight"] = View((inner,), [norm])

    def own_config(self) -> dict[str, Any]:
        return {"num_heads": self.heads, "head_dim": self.head_size, "n_groups": self.groups}


class Mamba(Translation):
    model_type = "mamba"
    layer_prefix = "backbone.layers.{}."
    embedding_name = "backbone.embeddings"
    final_norm_name = "backbone.norm_f"
    block_type: type[MambaBlock | Mamba2Block] = MambaBlock

    def translate(self) -> None:
        self._block = self.block_type(self)
        super().translate()

    def layer(self, layer: int, prefix: str) -> None:
        self.norm(f"{prefix}norm", Role.ATTN_NORM, layer)
        self._block.present(layer, f"{prefix}mixer.")

    def own_config(self) -> dict[str, Any]:
        block = self._block
        return block.own_config() | {
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "layer_norm_epsilon": self.epsilon,
            "expand": block.expand,
            "state_size": block.state_size,
            "conv_kernel": block.taps,
            "use_bias": block.bias,
            "use_conv_bias": block.convolution_bias,
        }


class Mamba2(Mamba):
    model_type = "mamba2"
    block_type = Mamba2Block
