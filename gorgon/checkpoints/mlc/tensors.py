"""Undoes what MLC does to weights: renaming, joining, stacking experts, adding one to norms, and group quantisation."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gorgon.checkpoints.mlc.config import ChatConfig, head_size
from gorgon.checkpoints.mlc.schemes import GroupScheme
from gorgon.checkpoints.mlc.shards import StoredArray, read_index
from gorgon.errors import GorgonError
from gorgon.formats.tensor_file import TensorEntry

# Phi's own, which come before those that it shares with phi3.
_PHI_RENAMES = (
    (r"^lm_head\.ln\.", "model.final_layernorm."),
    (r"^lm_head\.linear\.", "lm_head."),
    (r"\.mixer\.out_proj\.", ".self_attn.dense."),
    (r"\.Wqkv\.", ".qkv_proj."),
)
_RENAMES = (
    (r"^language_model\.", ""),  # gemma3
    (r"^transformer\.embd\.", "model.embed_tokens."),  # phi3, as are the next five
    (r"^transformer\.h\.", "model.layers."),
    (r"^transformer\.", "model."),
    (r"\.ln\.", ".input_layernorm."),
    (r"\.mixer\.out_proj\.", ".self_attn.o_proj."),
    (r"\.mixer\.", ".self_attn."),
    (r"\.c_attn\.", ".qkv_proj."),  # the Qwens
    (r"\.moe\.", ".block_sparse_moe."),  # mixtral
)
# The matrices that a stack of experts holds for each expert.
_EXPERTS = {
    "moe_gate_up_proj": ("gate_proj", "up_proj"),
    "moe_down_proj": ("down_proj",),
    "e1_e3": ("w1", "w3"),
    "e2": ("w2",),
}


@dataclass(frozen=True)
class _Tensor:
    """A run of the rows of a stored weight, or of one expert's."""

    values: StoredArray
    shape: tuple[int, ...]
    scales: StoredArray | None = None
    scheme: GroupScheme | None = None
    transposed: bool = False
    expert: tuple[int, ...] = ()
    first_row: int = 0
    excess: float = 0.0  # what MLC added to every value

    def rows(self, start: int, stop: int) -> np.ndarray:
        rows = slice(self.first_row + start, self.first_row + stop)
        if not (self.scales and self.scheme):
            return self.values.read((*self.expert, rows)) - np.float32(self.excess)
        words = self._read(self.values, rows)
        scales = self._read(self.scales, rows)
        return self.scheme.decode(words, scales)[:, : self.shape[1]]

    def _read(self, array: StoredArray, rows: slice) -> np.ndarray:
        return array.read((..., rows)).T if self.transposed else array.read((*self.expert, rows))

    def split(self, sizes: list[int]) -> Iterator["_Tensor"]:
        for index, size in enumerate(sizes):
            yield replace(self, shape=(size, *self.shape[1:]), first_row=sum(sizes[:index]))


class MlcTensors:
    """float32 tensors under their Hugging Face names, with the reading interface of TensorFile."""

    def __init__(self, index: Path, chat: ChatConfig) -> None:
        self.path = index
        self._config = chat.model
        arrays = {_renamed(name, chat.model["model_type"]): array for name, array in read_index(index).items()}
        self._tensors: dict[str, _Tensor] = {}
        try:
            for name, array in arrays.items():
                module, _, kind = name.rpartition(".")
                if kind == "q_weight":
                    tensor = self._quantised(module, array, arrays[f"{module}.q_scale"], chat.scheme)
                    self._tensors.update(self._split_weight(module, "weight", tensor))
                elif kind != "q_scale":
                    excess = float(self._config["model_type"].startswith("gemma") and module.endswith("norm"))
                    self._tensors.update(self._split_weight(module, kind, _Tensor(array, array.shape, excess=excess)))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise GorgonError(
                f"{name!r} in {index} does not fit mlc-chat-config.json; check that the files belong together"
            ) from error
        self.entries = {
            name: TensorEntry("float32", tensor.shape, 0, 4 * math.prod(tensor.shape))
            for name, tensor in self._tensors.items()
        }

    def read_raw(self, name: str, rows: slice | None = None) -> np.ndarray:
        tensor = self._tensors[name]
        start, stop, step = (rows or slice(None)).indices(tensor.shape[0])
        return tensor.rows(start, max(start, stop)) if step == 1 else tensor.rows(0, tensor.shape[0])[rows]

    def read_flat(self, name: str, start: int, count: int) -> np.ndarray:
        width = math.prod(self._tensors[name].shape[1:])
        rows = self.read_raw(name, slice(start // width, -(-(start + count) // width)))
        return rows.ravel()[start % width :][:count]

    def _quantised(self, module: str, values: StoredArray, scales: StoredArray, scheme: GroupScheme | None) -> _Tensor:
        if scheme is None:
            raise ValueError(module)
        transposed = scheme.transposed and len(values.shape) == 2 and "embed" not in module
        *outer, groups = scales.shape[::-1] if transposed else scales.shape
        inputs = self._inputs(module)  # the stored rows are padded to whole groups
        words = (*outer, groups * scheme.words_per_group)
        fits = values.dtype == "uint32" and values.shape == (words[::-1] if transposed else words)
        if not (fits and outer and groups == -(-inputs // scheme.group_size)):
            raise ValueError(module)
        return _Tensor(values, (*outer, inputs), scales, scheme, transposed)

    def _inputs(self, module: str) -> int:
        """Returns the number of inputs of a module's matrix, from the config."""
        config = self._config
        if module.endswith(("o_proj", ".dense")):
            return int(config["num_attention_heads"] * head_size(config))
        if module.endswith("shared_expert.down_proj"):
            return int(config["shared_expert_intermediate_size"])
        if module.endswith("moe_down_proj"):
            return int(config["moe_intermediate_size"])
        return int(config["intermediate_size" if module.endswith(("down_proj", ".e2", ".fc2")) else "hidden_size"])

    def _split_weight(self, module: str, kind: str, tensor: _Tensor) -> Iterator[tuple[str, _Tensor]]:
        """Yields the Hugging Face tensors that MLC joined or stacked into one, with their names."""
        config = self._config
        parent, _, last = module.rpartition(".")
        if last in _EXPERTS:
            for expert in range(tensor.shape[0]):
                one = replace(tensor, shape=tensor.shape[1:], expert=(expert,))
                sizes = [one.shape[0] // len(_EXPERTS[last])] * len(_EXPERTS[last])
                yield from _named(f"{parent}.experts.{expert}", kind, _EXPERTS[last], sizes, one)
        elif config["model_type"] == "phi3" or last not in ("qkv_proj", "gate_up_proj"):  # phi3's were always joined
            yield f"{module}.{kind}", tensor
        elif last == "gate_up_proj":
            yield from _named(parent, kind, ("gate_proj", "up_proj"), [tensor.shape[0] // 2] * 2, tensor)
        else:
            heads = [config["num_attention_heads"], *[config["num_key_value_heads"]] * 2]
            sizes = [count * head_size(config) for count in heads]
            yield from _named(parent, kind, ("q_proj", "k_proj", "v_proj"), sizes, tensor)


def _named(
    parent: str, kind: str, names: tuple[str, ...], sizes: list[int], tensor: _Tensor
) -> Iterator[tuple[str, _Tensor]]:
    if sum(sizes) != tensor.shape[0]:
        raise ValueError(parent)
    return zip((f"{parent}.{name}.{kind}" for name in names), tensor.split(sizes), strict=True)


def _renamed(name: str, family: str) -> str:
    for pattern, replacement in (*(_PHI_RENAMES if family == "phi" else ()), *_RENAMES):
        name = re.sub(pattern, replacement, name)
    return name
