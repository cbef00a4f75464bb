"""RoBERTa: BERT with positions that count from after the padding token's id."""

from typing import Any

from gorgon.compiler.layers.encoder import Encoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.bert import encoder
from gorgon.errors import GorgonError


def build(config: Any, store: WeightScope) -> Encoder:
    if config.pad_token_id is None:
        raise GorgonError("config.json has no pad_token_id, from which RoBERTa counts positions; add it")
    return encoder(config, store.also("", "roberta."), first_position=config.pad_token_id + 1)
