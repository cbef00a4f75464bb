"""Mamba, in the layout of transformers."""

from typing import Any

from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.mamba import Mamba, backbone
from gorgon.compiler.layers.weights import WeightScope


def build(config: Any, store: WeightScope) -> Decoder:
    return backbone(config, store, lambda weights: Mamba.declare(config, weights))
