"""Translates each of llama.cpp's projectors (mmproj files) into the vision tower of one of Gorgon's families."""

from gguf import Keys

from gorgon.checkpoints.gguf.families import Translation
from gorgon.checkpoints.gguf.header import Header, quoted
from gorgon.checkpoints.gguf.towers.base import Tower
from gorgon.checkpoints.gguf.towers.gemma4 import Gemma4, Gemma4Unified
from gorgon.checkpoints.gguf.towers.qwen import Qwen35
from gorgon.checkpoints.gguf.towers.siglip import Gemma3, Idefics3
from gorgon.errors import GorgonError

TOWERS: dict[str, type[Tower]] = {tower.kind: tower for tower in (Gemma3, Gemma4, Gemma4Unified, Idefics3, Qwen35)}
_KIND_KEYS = ("clip.vision.projector_type", Keys.Clip.PROJECTOR_TYPE)  # a file with sound too has the first


def may_see(model: Translation) -> bool:
    """Returns whether some projector could belong to the text model."""
    return any(tower.suits(model) for tower in TOWERS.values())


def translate_tower(header: Header) -> Tower:
    """Returns the tower's settings and tensors as transformers has them. It reads no tensor."""
    kind = next((header.metadata[key] for key in _KIND_KEYS if key in header.metadata), None)
    if not isinstance(kind, str) or kind not in TOWERS:
        raise GorgonError(f"{header.path} has the projector type {quoted(kind)}; Gorgon reads {', '.join(TOWERS)}")
    tower = TOWERS[kind](header)
    tower.translate()
    return tower
