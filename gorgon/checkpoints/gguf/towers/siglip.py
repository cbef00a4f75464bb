"""The projectors of SmolVLM and Gemma 3, whose tower is SigLIP."""

from typing import ClassVar

from gguf import Keys

from gorgon.checkpoints.gguf.families import Translation
from gorgon.checkpoints.gguf.towers.base import CHANNELS, EPSILON, IMAGE_SIZE, SCALE_FACTOR, Tower
from gorgon.checkpoints.gguf.views import minus_one

_ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "out_proj": "attn_out"}


class _Siglip(Tower):
    def siglip(self, prefix: str) -> int:
        """Presents the transformer, and returns the size of its images."""
        width = self.width
        size = self.patch_size
        image_size = self.settings.count(IMAGE_SIZE, least=size)
        up, down = "ffn_up", "ffn_down"
        if self.tensors.rows(f"v.blk.0.{down}.weight") != width:  # the first converters swapped the names
            up, down = down, up
        inner = self.tensors.rows(f"v.blk.0.{up}.weight")
        self.module(f"{prefix}embeddings.patch_embedding", "v.patch_embd", (width, CHANNELS, size, size))
        positions = ((image_size // size) ** 2, width)
        self.module(f"{prefix}embeddings.position_embedding", "v.position_embd", positions, bias=False)
        for layer in range(self.layers):
            own = f"{prefix}encoder.layers.{layer}."
            stored = f"v.blk.{layer}."
            for name, role in _ATTENTION.items():
                self.module(f"{own}self_attn.{name}", stored + role, (width, width))
            self.module(f"{own}layer_norm1", f"{stored}ln1", (width,))
            self.module(f"{own}layer_norm2", f"{stored}ln2", (width,))
            self.module(f"{own}mlp.fc1", stored + up, (inner, width))
            self.module(f"{own}mlp.fc2", stored + down, (width, inner))
        self.module(f"{prefix}post_layernorm", "v.post_ln", (width,))
        self.config["vision_config"] = {
            "hidden_size": width,
            "intermediate_size": inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "image_size": image_size,
            "patch_size": size,
            "layer_norm_eps": self.settings.number(EPSILON),
        }
        return image_size


class Idefics3(_Siglip):
    kind = "idefics3"
    families: ClassVar = {"llama": "idefics3"}

    @classmethod
    def suits(cls, model: Translation) -> bool:
        """Only its tokens tell SmolVLM's text model from any other Llama."""
        tokens = model.header.metadata.get(Keys.Tokenizer.LIST)
        return super().suits(model) and isinstance(tokens, list) and "<fake_token_around_image>" in tokens

    def add_tensors(self) -> None:
        tile_size = self.siglip("model.vision_model.")
        merge_size = self.settings.count(SCALE_FACTOR, 2)
        shape = (self.text_width, merge_size**2 * self.width)
        self.module("model.connector.modality_projection.proj", "mm.model.fc", shape, bias=False)
        self.config |= {"scale_factor": merge_size, "pad_token_id": None}
        # As in llama.cpp, a file from before this key has its images in one tile.
        longest_edge = self.settings.count("clip.vision.preproc_image_size", tile_size)
        self.processor |= {"max_image_size": {"longest_edge": tile_size}, "size": {"longest_edge": longest_edge}}


class Gemma3(_Siglip):
    kind = "gemma3"
    families: ClassVar = {"gemma3_text": "gemma3"}

    @classmethod
    def suits(cls, model: Translation) -> bool:
        """The family with images refuses a cap on the logits."""
        return super().suits(model) and not model.config["final_logit_softcapping"]

    def add_tensors(self) -> None:
        size = self.siglip("model.vision_tower.")
        prefix = "model.multi_modal_projector."
        self.tensor(f"{prefix}mm_soft_emb_norm.weight", "mm.soft_emb_norm.weight", (self.width,), arrange=minus_one)
        self.tensor(f"{prefix}mm_input_projection_weight", "mm.input_projection.weight", (self.width, self.text_width))
        self.config["mm_tokens_per_image"] = (size // self.patch_size // self.settings.count(SCALE_FACTOR, 4)) ** 2
        self.processor["size"] = {"height": size, "width": size}
