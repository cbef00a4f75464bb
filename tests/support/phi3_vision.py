"""A torch reference for Phi-3 vision, whose own code is in its checkpoints and not in transformers."""

import itertools
import json
import math
import re

import numpy as np
import torch
from PIL import Image, ImageOps
from tokenizers.processors import TemplateProcessing
from torch import nn
from transformers import CLIPVisionConfig, CLIPVisionModel
from transformers.image_transforms import convert_to_rgb

from tests.support import tiny

# A small CLIP in place of ViT-L/14 at 336 pixels.
CLIP = {
    "hidden_size": 21,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "image_size": 18,
    "patch_size": 3,
}
TILE = CLIP["image_size"]
SIDE = TILE // CLIP["patch_size"] // 2  # the prompt's rows along a tile


def add_bos(tokenizer):
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])


def numbered(content):
    """Returns a message's text as Microsoft's examples write it."""
    numbers = itertools.count(1)
    return "".join(part if isinstance(part, str) else f"<|image_{next(numbers)}|>\n" for part in content)


class Processor:
    def __init__(self, tokenizer, num_crops, image_mean, image_std):
        self.tokenizer = tokenizer
        self.crops = num_crops
        self.mean, self.std = torch.tensor(image_mean)[:, None, None], torch.tensor(image_std)[:, None, None]

    def __call__(self, text, images, **options):
        padded = [self._padded(Image.fromarray(convert_to_rgb(image, return_numpy=True))) for image in images]
        first, *rest = re.split(r"<\|image_\d+\|>", text)
        ids = self.tokenizer(first).input_ids
        for pixels, following in zip(padded, rest, strict=True):
            down, across = pixels.shape[1] // TILE, pixels.shape[2] // TILE
            rows = (down * across + 1) * SIDE**2 + 1 + (down + 1) * SIDE
            ids += [self.tokenizer.image_token_id] * rows + self.tokenizer(following).input_ids
        return {
            "input_ids": torch.tensor([ids]),
            "pixel_values": [self._tiles(pixels) for pixels in padded],
            "image_sizes": [pixels.shape[1:] for pixels in padded],
        }

    def _padded(self, image):
        if image.width < image.height:
            return self._padded(image.transpose(Image.Transpose.TRANSPOSE)).transpose(1, 2)
        ratio = image.width / image.height
        across = next(n for n in itertools.count(1) if n * math.ceil(n / ratio) > self.crops) - 1
        image = image.resize((across * TILE, max(int(across * TILE / ratio), 1)), Image.Resampling.BILINEAR)
        missing = math.ceil(image.height / TILE) * TILE - image.height
        image = ImageOps.expand(image, (0, missing // 2, 0, missing - missing // 2), "white")
        return (torch.tensor(np.array(image)).permute(2, 0, 1) / 255 - self.mean) / self.std

    def _tiles(self, pixels):
        """Returns the tiles in row-major order, and then the whole image as one."""
        tiles = [tile for line in pixels.split(TILE, 1) for tile in line.split(TILE, 2)]
        return torch.stack([*tiles, nn.functional.interpolate(pixels[None], (TILE, TILE), mode="bicubic")[0]])


class ImageEmbedding(nn.Module):
    def __init__(self, width):
        super().__init__()
        merged = 4 * CLIP["hidden_size"]
        self.img_processor = nn.ModuleDict({"vision_model": CLIPVisionModel(CLIPVisionConfig(**CLIP))})
        self.glb_GN = nn.Parameter(torch.zeros(1, 1, merged))
        self.sub_GN = nn.Parameter(torch.zeros(1, 1, 1, merged))
        self.img_projection = nn.Sequential(nn.Linear(merged, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, tiles, size):
        features = self.img_processor.vision_model(tiles, output_hidden_states=True).hidden_states[-2][:, 1:]
        # [tile, y, x, the four patches]
        merged = features.reshape(len(tiles), SIDE, 2, SIDE, 2, -1).transpose(2, 3).flatten(3)
        grid = torch.cat([torch.cat(list(line), 1) for line in merged[:-1].split(size[1] // TILE)])
        return self.img_projection(torch.cat([self._lines(grid), self.glb_GN[0], self._lines(merged[-1])]))

    def _lines(self, grid):
        return torch.cat([grid, self.sub_GN[0].expand(len(grid), 1, -1)], 1).flatten(0, 1)


def add_images(model):
    """Gives transformers' Phi-3 the tower, under its published names, and the arguments for images."""
    tower = model.model.vision_embed_tokens = tiny.randomise(ImageEmbedding(model.config.hidden_size), seed=1)
    generator = torch.Generator().manual_seed(2)
    for parameter in tower.parameters():
        if parameter.ndim > 2:  # the kernel and the separators, which `randomise` takes for norms
            parameter.normal_(std=0.5, generator=generator)

    def embed_images(module, arguments, options):
        if "pixel_values" not in options:
            return None
        ids = options["input_ids"]
        rows = model.get_input_embeddings()(ids)
        rows[ids == tiny.TOKENS] = torch.cat(list(map(tower, options["pixel_values"], options["image_sizes"])))
        return (), {"inputs_embeds": rows}

    model.register_forward_pre_hook(embed_images, with_kwargs=True)


def publish_config(folder):
    """Turns the config of a saved Phi-3 into that of Phi-3 vision."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {
        "model_type": "phi3_v",
        "auto_map": {"AutoConfig": "configuration_phi3_v.Phi3VConfig"},
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "su", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]},
        "embd_layer": {
            "embedding_cls": "image",
            "hd_transform_order": "sub_glb",
            "projection_cls": "mlp",
            "use_hd_transform": True,
            "with_learnable_separator": True,
        },
        "img_processor": {"name": "clip_vision_model", "model_name": "openai/clip-vit-large-patch14-336"},
    }
    (folder / "config.json").write_text(json.dumps(config))
