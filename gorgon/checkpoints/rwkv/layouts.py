"""Maps the tensors of BlinkDL's files, RWKV's repositories and flash-linear-attention onto one layout.

Its names are those of flash-linear-attention's RWKV-7. Vectors are flat, matrices have their outputs first, and each of
RWKV-6's five mixes has a low-rank pair of its own.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

Arrange: TypeAlias = Callable[[np.ndarray], np.ndarray]

_ROOT = r"^(rwkv\d?\.|model\.)?"
_RENAMINGS = (  # applied in order
    (_ROOT + r"(blocks|layers)\.", "model.layers."),
    (_ROOT + r"(emb|embeddings)\.", "model.embeddings."),
    (_ROOT + r"(ln_out|norm)\.", "model.norm."),
    (r"^head\.", "lm_head."),
    (r"\.(ln0|pre_ln)\.", ".pre_norm."),
    (r"\.ln1\.", ".attn_norm."),
    (r"\.ln2\.", ".ffn_norm."),
    (r"\.(att|attention)\.", ".attn."),
    (r"\.feed_forward\.", ".ffn."),
    (r"attn\.(?=receptance|key|value|gate|output)(.)\w+", r"attn.\1_proj"),
    (r"attn\.ln_x", "attn.g_norm"),
    # RWKV-6, as its authors name it.
    (r"attn\.time_maa_x$", "attn.x_first"),
    (r"attn\.time_maa_(.)$", r"attn.x_\1_lora.lora.2.bias"),
    (r"ffn\.time_maa_", "ffn.x_"),
    (r"time_decay$", "w0"),
    (r"time_decay_", ""),
    (r"time_faaaa$", "bonus"),
    # RWKV-6 in flash-linear-attention.
    (r"x_proj\.0\.mu$", "x_first"),
    (r"w_proj\.linear\.", "w_lora."),
    (r"\.linear\.", "."),
    (r"ffn\.(.)\w+\.mu$", r"ffn.x_\1"),
)
_DOWN = "x_{}_lora.lora.0.weight"
_UP = "x_{}_lora.lora.2.weight"
# Tensors that join one part for each mix: the parts' names, the mixes' order, the axis, and what becomes of a part.
_JOINED: dict[str, tuple[str, str, int, Arrange]] = {
    "time_maa_w1": (_DOWN, "wkvrg", 1, np.transpose),
    "time_maa_w2": (_UP, "wkvrg", 0, lambda part: part[0].T),
    "x_proj.0.weight": (_DOWN, "rwkvg", 0, np.asarray),
    "x_proj.2.weight": (_UP, "rwkvg", 1, np.asarray),
    "x_bias": ("x_{}_lora.lora.2.bias", "rwkvg", 0, np.ravel),
    "x_x": ("x_{}", "rwkvag", 0, np.ravel),
}
# BlinkDL's w0, w1 and w2 are a low-rank pair's bias and its two matrices.
_LOW_RANK = re.compile(r"([wavg])([012])")
_LOW_RANK_PARTS: tuple[tuple[str, Arrange], ...] = (
    ("2.bias", np.ravel),
    ("0.weight", np.transpose),
    ("2.weight", np.transpose),
)


def presented(stored_name: str) -> dict[str, Arrange | None]:
    """Returns the tensors that a stored one holds, each with how it is taken out, unless it is the whole as it is."""
    name = stored_name
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    layer, block, local = name.partition(".attn.")
    prefix = layer + block
    if local in _JOINED:
        part_name, mixes, axis, finish = _JOINED[local]
        return {
            prefix + part_name.format(mix): partial(_part, index, len(mixes), axis, finish)
            for index, mix in enumerate(mixes)
        }
    if low_rank := _LOW_RANK.fullmatch(local):
        suffix, arrange = _LOW_RANK_PARTS[int(low_rank[2])]
        return {f"{prefix}{low_rank[1]}_lora.lora.{suffix}": arrange}
    return {name: None if name.endswith(".weight") else np.ravel}


def _part(index: int, count: int, axis: int, finish: Arrange, whole: np.ndarray) -> np.ndarray:
    return finish(np.split(whole, count, axis)[index])
