"""BlinkDL's bare .pth files, whose config follows from their tensors' shapes."""

import re
from pathlib import Path
from typing import Any

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.errors import GorgonError

HEAD_NORM_EPSILON = 64e-5  # in RWKV's own code and in llama.cpp, whatever the heads' size

_LAYER = re.compile(r"blocks\.(\d+)\.")
_KNOWN_TENSOR = re.compile(
    r"(emb|head|ln_out)\.\w+|blocks\.\d+\.(ln[012]\.\w+|(att|ffn)\.("
    r"(receptance|key|value|gate|output|ln_x)\.\w+|time_(maa_\w+|decay\w*|faaaa)|x_\w|[wavg][012]|k_[ka]|r_k))"
)


class PthCheckpoint(Checkpoint):
    """The tokenizer's files lie beside it."""

    def __init__(self, name: str, path: Path) -> None:
        self._path = path
        super().__init__(name, path.parent)

    def weight_paths(self) -> list[Path]:
        return [self._path]

    def _read_config(self) -> dict[str, Any]:
        try:
            config = self._sizes()
        except (LookupError, ValueError) as error:
            raise GorgonError(
                f"{self._path} holds no whole RWKV-6 or RWKV-7 model; for any other, give its Hugging Face checkpoint"
            ) from error
        # State tuning and DeepEmbed add tensors, without which the model would silently be another.
        if unknown := next((name for name in self.shapes if not _KNOWN_TENSOR.fullmatch(name)), None):
            raise GorgonError(f"{self._path} holds the tensor {unknown!r}; give a plain RWKV-6 or RWKV-7 model")
        return config | {"head_norm_eps": HEAD_NORM_EPSILON}

    def _sizes(self) -> dict[str, Any]:
        shapes = self.shapes
        layers = 1 + max(int(layer[1]) for layer in map(_LAYER.match, shapes) if layer)
        vocabulary, hidden = shapes["emb.weight"]
        common = {
            "vocab_size": vocabulary,
            "hidden_size": hidden,
            "num_hidden_layers": layers,
            "intermediate_size": shapes["blocks.0.ffn.key.weight"][0],
        }

        def size(name: str, axis: int) -> int:
            return shapes[f"blocks.{layers - 1}.att.{name}"][axis]  # the first layer may lack v1

        if "blocks.0.att.r_k" in shapes:
            ranks = {"decay": "w1", "a": "a1", "v": "v1", "gate": "g1"}
            ranked = {f"{key}_low_rank_dim": size(name, 1) for key, name in ranks.items()}
            return common | ranked | {"model_type": "rwkv7", "head_dim": size("r_k", 1)}
        return common | {
            "model_type": "rwkv6",
            "num_heads": size("time_faaaa", 0),
            "expand_k": 1,
            "proj_low_rank_dim": size("time_maa_w2", 1),
            "gate_low_rank_dim": size("time_decay_w1", 1),
        }
