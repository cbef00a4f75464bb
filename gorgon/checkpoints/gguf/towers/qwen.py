"""Qwen3.5's projector."""

from typing import Any, ClassVar

import numpy as np
from gguf import Keys

from gorgon.checkpoints.gguf.families import Translation
from gorgon.checkpoints.gguf.towers.base import CHANNELS, IMAGE_SIZE, Tower, TowerTensor

_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")  # the converter cuts the kernel in time
# The file does not bound an image's rows. These are the published checkpoints' bounds.
_MIN_ROWS = 64
_MAX_ROWS = 16384
_AXES = 3  # of M-RoPE; the file lists an empty fourth


class Qwen35(Tower):
    kind = "qwen3vl_merger"
    families: ClassVar = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}

    @classmethod
    def suits(cls, model: Translation) -> bool:
        """Qwen3-Next is read as the same text model, and has no sections."""
        return super().suits(model) and model.settings.is_list(Keys.Rope.DIMENSION_SECTIONS)

    @classmethod
    def text_config(cls, model: Translation) -> dict[str, Any]:
        sections = model.settings.per_layer(Keys.Rope.DIMENSION_SECTIONS, _AXES + 1)[:_AXES]
        return model.config | {"rope_parameters": model.config["rope_parameters"] | {"mrope_section": sections}}

    def add_tensors(self) -> None:
        prefix = "model.visual."
        width = self.width
        size = self.patch_size
        inner = self.tensors.rows("v.blk.0.ffn_up.weight")
        merge_size = self.settings.count("clip.vision.spatial_merge_size", 2)
        merged = merge_size**2 * width
        positions = (self.settings.count(IMAGE_SIZE, least=size) // size) ** 2
        frame = (width, CHANNELS, size, size)
        self.presented[f"{prefix}patch_embed.proj.weight"] = TowerTensor(
            (width, CHANNELS, len(_FRAMES), size, size),
            [self.tensors.take(name, frame) for name in _FRAMES],
            lambda values: np.moveaxis(values.reshape(-1, *frame), 0, 2),
        )
        self.tensor(f"{prefix}patch_embed.proj.bias", "v.patch_embd.bias", (width,))
        self.module(f"{prefix}pos_embed", "v.position_embd", (positions, width), bias=False)
        modules = {
            "norm1": ("ln1", (width,)),
            "attn.qkv": ("attn_qkv", (3 * width, width)),
            "attn.proj": ("attn_out", (width, width)),
            "norm2": ("ln2", (width,)),
            "mlp.linear_fc1": ("ffn_up", (inner, width)),
            "mlp.linear_fc2": ("ffn_down", (width, inner)),
        }
        for layer in range(self.layers):
            for name, (role, shape) in modules.items():
                self.module(f"{prefix}blocks.{layer}.{name}", f"v.blk.{layer}.{role}", shape)
        self.module(f"{prefix}merger.norm", "v.post_ln", (width,))
        self.module(f"{prefix}merger.linear_fc1", "mm.0", (merged, merged))
        self.module(f"{prefix}merger.linear_fc2", "mm.2", (self.text_width, merged))
        self.config["vision_config"] = {
            "hidden_size": width,
            "intermediate_size": inner,
            "depth": self.layers,
            "num_heads": self.heads,
            "patch_size": size,
            "spatial_merge_size": merge_size,
            "num_position_embeddings": positions,
            "out_hidden_size": self.text_width,
        }
        row_pixels = (size * merge_size) ** 2
        self.processor |= {"min_pixels": _MIN_ROWS * row_pixels, "max_pixels": _MAX_ROWS * row_pixels}
