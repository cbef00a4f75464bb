"""Gemma 4's projectors. The converter puts a patch's channels first, where transformers has them last."""

from functools import partial
from itertools import product
from typing import Any, ClassVar

import numpy as np

from gorgon.checkpoints.gguf.families import Translation
from gorgon.checkpoints.gguf.towers.base import CHANNELS, EPSILON, SCALE_FACTOR, Tower

_POSITIONS = "v.position_embd.weight"
_NORMS = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_BOUNDS = [f"{side}_{end}" for side, end in product(("input", "output"), ("min", "max"))]


class _Gemma4(Tower):
    def add_projection(self) -> dict[str, Any]:
        """Presents what both kinds end with, and returns what their vision_config shares."""
        shape = (self.text_width, self.width)
        self.module("model.embed_vision.embedding_projection", "mm.input_projection", shape, bias=False)
        epsilon = self.settings.number(EPSILON)
        return {"patch_size": self.patch_size, "pooling_kernel_size": self.merge_size, "rms_norm_eps": epsilon}

    @property
    def merge_size(self) -> int:
        return self.settings.count(SCALE_FACTOR, 3)


class Gemma4(_Gemma4):
    kind = "gemma4v"
    families: ClassVar = {"gemma4_text": "gemma4"}

    def add_tensors(self) -> None:
        prefix = "model.vision_tower."
        width = self.width
        size = self.patch_size
        positions = self.tensors.rows(_POSITIONS)
        self.tensor(
            f"{prefix}patch_embedder.input_proj.weight",
            "v.patch_embd.weight",
            (width, CHANNELS * size**2),
            (width, CHANNELS, size, size),
            partial(_channels_last, size),
        )
        self.tensor(f"{prefix}patch_embedder.position_embedding_table", _POSITIONS, (2, positions, width))
        queries, keys, inner = (self.tensors.rows(f"v.blk.0.{role}.weight") for role in ("attn_q", "attn_k", "ffn_up"))
        head_size = max(queries // self.heads, 1)
        is_clamped = "v.blk.0.attn_q.input_max" in self.tensors
        linears = {
            "self_attn.q_proj": ("attn_q", (queries, width)),
            "self_attn.k_proj": ("attn_k", (keys, width)),
            "self_attn.v_proj": ("attn_v", (keys, width)),
            "self_attn.o_proj": ("attn_out", (width, queries)),
            "mlp.gate_proj": ("ffn_gate", (inner, width)),
            "mlp.up_proj": ("ffn_up", (inner, width)),
            "mlp.down_proj": ("ffn_down", (width, inner)),
        }
        for layer in range(self.layers):
            own = f"{prefix}encoder.layers.{layer}."
            stored = f"v.blk.{layer}."
            for name, role in _NORMS.items():
                self.module(own + name, stored + role, (width,), bias=False)
            for part in "qk":
                self.module(f"{own}self_attn.{part}_norm", f"{stored}attn_{part}_norm", (head_size,), bias=False)
            for name, (role, shape) in linears.items():
                self.module(f"{own}{name}.linear", stored + role, shape, bias=False)
                for bound in _BOUNDS if is_clamped else ():
                    self.tensor(f"{own}{name}.{bound}", f"{stored}{role}.{bound}", ())
        standardizes = "v.std_bias" in self.tensors
        for name in ("std_bias", "std_scale") if standardizes else ():
            self.tensor(prefix + name, f"v.{name}", (width,))
        self.config["vision_config"] = self.add_projection() | {
            "hidden_size": width,
            "intermediate_size": inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": keys // head_size,
            "head_dim": head_size,
            "position_embedding_size": positions,
            "use_clipped_linears": is_clamped,
            "standardize": standardizes,
        }
        self.processor["do_normalize"] = True


class Gemma4Unified(_Gemma4):
    kind = "gemma4uv"
    families: ClassVar = {"gemma4_text": "gemma4_unified"}

    @classmethod
    def text_config(cls, model: Translation) -> dict[str, Any]:
        return model.config | {"model_type": "gemma4_unified_text"}

    def add_tensors(self) -> None:
        prefix = "model.vision_embedder."
        width = self.width
        size = self.patch_size * self.merge_size
        pixels = CHANNELS * size**2
        positions = self.tensors.rows(_POSITIONS)
        arrange = partial(_channels_last, size)
        for part in ("weight", "bias"):
            self.tensor(f"{prefix}patch_ln1.{part}", f"v.patch_norm.1.{part}", (pixels,), arrange=arrange)
        self.tensor(f"{prefix}patch_dense.weight", "v.patch_embd.weight", (width, pixels), arrange=arrange)
        self.tensor(f"{prefix}patch_dense.bias", "v.patch_embd.bias", (width,))
        self.module(f"{prefix}patch_ln2", "v.patch_norm.2", (width,))
        self.module(f"{prefix}pos_norm", "v.patch_norm.3", (width,))
        self.tensor(
            f"{prefix}pos_embedding",
            _POSITIONS,
            (positions, 2, width),
            (2, positions, width),
            lambda values: values.reshape(2, positions, width).swapaxes(0, 1),
        )
        sizes = {"mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": positions}
        self.config["vision_config"] = self.add_projection() | sizes
        self.processor["do_normalize"] = True


def _channels_last(size: int, values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, CHANNELS, size * size).swapaxes(1, 2)
