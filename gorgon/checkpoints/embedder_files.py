"""Where a checkpoint says how it pools: in the files that sentence-transformers adds, or in a GGUF's config."""

import re
from collections.abc import Collection
from typing import Any

POOLING_KEY = "gguf_pooling"  # in the config of a GGUF: a pooling mode, or RANK
RANK = "rank"

# The families that have no decoder, each with the two layers of its sequence-classification head.
ENCODER_HEADS = {
    "bert": ("pooler.dense", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
}

MODULES_FILE = "modules.json"
MODEL_SETTINGS_FILE = "config_sentence_transformers.json"
# Its first releases named the transformer's settings after the family.
TRANSFORMER_FILES = tuple(f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta"))

_MODULE_FILE = re.compile(r"\d+_[\w-]+/config\.json|\d+_Dense[\w-]*/model\.safetensors")
_PICKLED_DENSE = re.compile(r"(\d+_Dense[\w-]*)/pytorch_model\.bin")


def is_encoder(config: dict[str, Any]) -> bool:
    return config.get("model_type") in tuple(ENCODER_HEADS)


def embedder_sources(names: Collection[str]) -> list[str]:
    """Returns those of a checkpoint's file names, which may have folders, that describe its pooling and its head."""
    if MODULES_FILE not in names:
        return []

    def is_wanted(name: str) -> bool:
        if pickled := _PICKLED_DENSE.fullmatch(name):
            return f"{pickled[1]}/model.safetensors" not in names
        return name in (MODULES_FILE, MODEL_SETTINGS_FILE, *TRANSFORMER_FILES) or bool(_MODULE_FILE.fullmatch(name))

    return sorted(filter(is_wanted, names))
