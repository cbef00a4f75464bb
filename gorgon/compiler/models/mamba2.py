"""Mamba-2 and Codestral Mamba, in the layout of transformers."""

from typing import Any

from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.mamba import Mamba2, backbone
from gorgon.compiler.layers.weights import WeightScope


def build(config: Any, store: WeightScope) -> Decoder:
    def mixer(weights: WeightScope) -> Mamba2:
        return Mamba2.declare(
            weights,
            hidden=config.hidden_size,
            heads=config.num_heads,
            head_size=config.head_dim,
            state_size=config.state_size,
            groups=config.n_groups,
            taps=config.conv_kernel,
            bias=config.use_bias,
            convolution_bias=config.use_conv_bias,
            activation=config.hidden_act,
            step_limits=config.time_step_limit,
            epsilon=config.layer_norm_epsilon,
        )

    return backbone(config, store, mixer)
