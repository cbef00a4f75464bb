"""What a GGUF says of itself: its quantisation's name, what converting it widens, and which model it was made from."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gguf import Keys, LlamaFileType

from gorgon.checkpoints.gguf.header import Header
from gorgon.checkpoints.gguf.views import View
from gorgon.formats.weights import WEIGHT_FORMATS

_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType if kind != LlamaFileType.GUESSED}
_SOURCE_KEYS = ("general.source.huggingface.repository", Keys.General.SOURCE_REPO_URL, Keys.General.SOURCE_URL)
_HUB_ID = re.compile(r"(https?://(huggingface|hf)\.co/)?(?P<id>\w[\w.-]{,95}/[\w.-]{1,96})/?", re.ASCII)
_TITLE = re.compile(r"\w[\w. /-]{,191}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}", re.IGNORECASE)  # the folder's name, if it was converted in the hub's cache


def file_type(header: Header) -> str:
    """Returns a label such as "Q4_K_M". For a file that has none, it is the type that takes the most bytes."""
    number = header.metadata.get(Keys.General.FILE_TYPE)
    if type(number) is int and number in _FILE_TYPES:
        return _FILE_TYPES[number]
    sizes: Counter[str] = Counter()
    for tensor in header.tensors.values():
        sizes[tensor.kind.name] += tensor.nbytes
    return sizes.most_common(1)[0][0]


def conversion_note(name: str, views: Mapping[str, View]) -> str | None:
    """Tells of the quantised matrices that cannot keep their codes, if there are any."""
    widened = [view for view in views.values() if view.is_matrix and not view.is_repacked and view.is_quantized]
    if not widened:
        return None
    kinds = sorted({piece.kind.name for view in widened for piece in view.pieces})
    formats = sorted({view.format for view in widened})
    before = sum(piece.rows * piece.row_bytes for view in widened for piece in view.pieces)
    after = sum(math.prod(view.shape) * WEIGHT_FORMATS[view.format].bytes_per_weight for view in widened)
    return (
        f"{name} has {', '.join(kinds)} matrices that Gorgon cannot repack, so they are dequantised into "
        f"{', '.join(formats)} and go from {before / 1e6:,.2f} MB to {after / 1e6:,.2f} MB"
    )


def source_name(metadata: Mapping[str, Any]) -> str | None:
    """Returns the hub id of the model that was converted or, failing that, its name in the hub's style."""
    for key in _SOURCE_KEYS:
        if repo := _hub_id(metadata.get(key)):
            return repo
    owner, name = (_dashed(metadata.get(key)) for key in (Keys.General.ORGANIZATION, Keys.General.NAME))
    if not name or _COMMIT.fullmatch(name):
        return None
    return f"{owner}/{name}" if owner and "/" not in name else name


def _hub_id(value: Any) -> str | None:
    match = _HUB_ID.fullmatch(value) if isinstance(value, str) else None
    return match["id"] if match else None


def _dashed(title: Any) -> str | None:
    """Undoes the converter's "SmolLM2 135M Instruct"."""
    return "-".join(title.split()) if isinstance(title, str) and _TITLE.fullmatch(title) else None
