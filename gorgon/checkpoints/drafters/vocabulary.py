"""The tokens that a drafter predicts, which may be fewer than its target's.

Trained heads list theirs. A drafter that lists none may get the default cut, which follows from the target's tokenizer.
"""

from collections.abc import Sequence

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.drafters.commonest import commonest_tokens
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Recipe

_UNKNOWN_VOCABULARY = 2**31 - 1  # admits every token id
_MOST_ADDED = 0.05  # the share of its vocabulary that a fine-tune is taken to have added
# The default cut, by the least vocabulary that gets it. A tokenizer's order is a rough guide: of SmolLM2's 49,152
# tokens the first 16,384 cover 92% of its answers, and 32,768 cover 97.5%. Larger ones are shared by more languages.
_CUT_SIZES = {200_000: 65_536, 100_000: 49_152, 49_152: 32_768}


def cut_size(target: Checkpoint) -> int | None:
    """Returns the size of the default cut, or None if the vocabulary is too small to be worth cutting.

    It follows from the config alone, since a library can be compiled without weights.
    """
    whole = text_config(target.config).get("vocab_size") or _UNKNOWN_VOCABULARY
    return next((size for least, size in _CUT_SIZES.items() if whole >= least), None)


def predicted_tokens(recipes: Sequence[Recipe], draft: Checkpoint, target: Checkpoint) -> np.ndarray:
    """Returns the target's id for each output of the drafter that has these recipes."""
    [size] = (recipe.shape[0] for recipe in recipes if recipe.format == "vocabulary")
    if (listed := draft_vocabulary(draft)) is not None:
        if len(listed) != size:
            raise GorgonError(f"{draft.name} predicts {len(listed)} tokens and the library {size}; compile it again")
        return listed
    if rows := rows_before_cut(recipes):
        # A draft model's vocabulary may be padded further than the target's.
        limit = max(min(rows, vocabulary_size(target)), size)
        return commonest_tokens(target.vocabulary_file, size, limit)
    return np.arange(size)


def rows_before_cut(recipes: Sequence[Recipe]) -> int | None:
    """Returns how many rows the drafter's output layer has in its checkpoint, if the recipes keep fewer."""
    for recipe in recipes:
        if recipe.draft_rows and (rows := sum(source.rows for source in recipe.sources)) > recipe.shape[0]:
            return rows
    return None


def draft_vocabulary(draft: Checkpoint) -> np.ndarray | None:
    """Returns the target's id for each of the drafter's outputs, or None if its checkpoint lists none."""
    if "d2t" in draft.shapes:
        offsets = draft.read("d2t").astype(np.int64)
        return offsets + np.arange(len(offsets))
    by_centroid = ["masked_embedding.token_ordering"] if draft.config.get("use_ordered_embeddings") else []
    for name in ("token_map", "medusa_heads.token_map", *by_centroid):
        if name in draft.shapes:
            return draft.read(name).astype(np.int64)
    listed = (draft.config.get("gorgon") or {}).get("token_map")
    return None if listed is None else np.array(listed, np.int64)


def vocabulary_size(target: Checkpoint) -> int:
    """Returns the vocabulary size, which a config may leave to the family's default, as Gemma 3's do."""
    if size := text_config(target.config).get("vocab_size"):
        return int(size)
    shapes = target.shapes if target.has_weights else {}
    sizes = [shape[0] for name, shape in shapes.items() if name.endswith("embed_tokens.weight")]
    return max(sizes, default=_UNKNOWN_VOCABULARY)


def lacks_added_tokens(rows: int | None, target: Checkpoint) -> bool:
    """Returns whether a matrix of that many rows covers the target's vocabulary but for a few tokens at its end."""
    whole = vocabulary_size(target)
    return rows is not None and (1 - _MOST_ADDED) * whole <= rows < whole
