"""Reads the options of Gemma 4's assistant."""

from typing import Any

from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.drafters.heads import check_width, output_rows
from gorgon.checkpoints.drafters.origin import mismatch
from gorgon.checkpoints.drafters.vocabulary import draft_vocabulary
from gorgon.errors import GorgonError

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_DEFAULT_TOP_CENTROIDS = 32
_CENTROIDS = "masked_embedding.centroids.weight"


def is_assistant(draft: Checkpoint) -> bool:
    return draft.config.get("model_type") in _MODEL_TYPES


def assistant_options(draft: Checkpoint, target: Checkpoint) -> dict[str, Any]:
    if not str(target.config.get("model_type")).startswith("gemma4"):
        raise mismatch(draft, target, "it reads the keys and values of a Gemma 4")
    check_width(draft, target, "pre_projection.weight", 2)
    output = "lm_head" if "lm_head.weight" in draft.shapes else "model.embed_tokens"
    text_type = draft.config["model_type"].replace("assistant", "text")
    options = {
        "config": {**text_config(draft.config), "model_type": text_type},
        "output": output,
        "output_rows": output_rows(draft, target, f"{output}.weight"),
    }
    return options | _centroid_options(draft) if draft.config.get("use_ordered_embeddings") else options


def _centroid_options(draft: Checkpoint) -> dict[str, Any]:
    tokens = draft_vocabulary(draft)
    if tokens is None or _CENTROIDS not in draft.shapes:
        raise GorgonError(f"{draft.name} sets use_ordered_embeddings and has no centroids; download it again")
    count = draft.shapes[_CENTROIDS][0]
    chosen = draft.config.get("centroid_intermediate_top_k", _DEFAULT_TOP_CENTROIDS)
    if chosen > count or len(tokens) % count:
        raise GorgonError(
            f"{draft.name} has centroid_intermediate_top_k {chosen} of {count} centroids over {len(tokens)} tokens; "
            "correct its config.json"
        )
    return {"centroids": count, "top_centroids": chosen}
