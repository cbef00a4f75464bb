"""Finds the base's tensor for a name in an adapter.

An adapter has the names of the transformers release that trained it. A checkpoint has those of the release that saved
it, and may have its experts stacked or apart.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

EMBEDDING = "embed_tokens.weight"
OUTPUT = "lm_head.weight"

_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^((model|language_model|transformer|backbone)\.)+", ""),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        (r"^(vision_embedder|embed_vision\.multimodal_embedder)\.", "embed_vision."),
        (r"\.self_attn\.g_proj\.", ".self_attn.gate_proj."),
        (r"^(wte|embeddings?)\.weight$", EMBEDDING),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.router(\.layer)?\.", ".mlp.gate."),
        (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"\.w2\.", ".down_proj."),
    )
]
_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<part>gate|up|down)_proj\.weight")
# The stacks of a layer in the order that transformers declares them, each with the matrices that an expert has in it.
STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def canonical(name: str) -> str:
    """Returns the one name that all spellings of a tensor's name share."""
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def expert_name(experts: str, index: int, part: str) -> str:
    return f"{experts}.{index}.{part}_proj.weight"


def for_any_expert(name: str) -> str:
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)


@dataclass(frozen=True)
class Place:
    """A tensor, or one expert's matrix within a stack."""

    name: str
    shape: tuple[int, ...]
    expert: int | None = None
    first_row: int = 0  # of that expert's rows


class Places:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = dict(shapes)
        self._names = {canonical(name): name for name in shapes}

    def find(self, wanted: str) -> Place | None:
        wanted = canonical(wanted)
        if name := self._names.get(wanted):
            return Place(name, self.shapes[name])
        match = _EXPERT.fullmatch(wanted)
        if not match:
            return None
        stack, parts = next(entry for entry in STACKS.items() if match["part"] in entry[1])
        name = self._names.get(f"{match['experts']}.{stack}")
        if name is None or len(self.shapes[name]) != 3 or int(match["index"]) >= self.shapes[name][0]:
            return None
        _, rows, inputs = self.shapes[name]
        rows //= len(parts)
        return Place(name, (rows, inputs), int(match["index"]), parts.index(match["part"]) * rows)

    def count_experts(self, experts: str) -> int:
        count = 0
        while self.find(expert_name(experts, count, "down")):
            count += 1
        return count
