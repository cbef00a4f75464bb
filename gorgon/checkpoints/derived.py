"""What the checkpoints share whose matrices are computed from several tensors: quantised ones and adapted ones."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from gorgon.checkpoints.checkpoint import FINGERPRINT_DIGITS, Checkpoint
from gorgon.formats.weights import WEIGHT_FORMATS

_INPUTS_FIRST = {"gpt2": r"\.c_(attn|proj|fc)\.weight$", "gpt_oss": r"\.experts\.(gate_up|down)_proj$"}


def has_inputs_first(config: dict[str, Any], name: str) -> bool:
    """Returns whether transformers keeps a matrix, or each in a stack of experts, as [inputs, outputs]."""
    pattern = _INPUTS_FIRST.get(config.get("model_type", ""))
    return bool(pattern and re.search(pattern, name))


def packed_bytes(checkpoint: Checkpoint, names: Iterable[str]) -> float:
    """Returns the size of these matrices in the checkpoint's `formats`."""
    sizes = (
        math.prod(checkpoint.shapes[name]) * WEIGHT_FORMATS[checkpoint.formats[name]].bytes_per_weight for name in names
    )
    return sum(sizes)


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def fingerprint_of(*values: Any) -> str:
    return digest_of(*values)[:FINGERPRINT_DIGITS]
