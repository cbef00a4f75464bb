"""Pictures, the processor files of tiny vision checkpoints, and what transformers' processors make of both."""

import json
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoTokenizer, ProcessorMixin

from tests.support import phi3_vision, tiny

ROW_TOKEN = tiny.TOKENS  # the first of a family's `tokens`, in the spare rows of the tiny vocabulary
_COLOURS = {"image_mean": [0.4, 0.5, 0.7], "image_std": [0.2, 0.3, 0.25]}
# Its 12 by 12 patches are more than a block of keys.
SIGLIP = {
    "hidden_size": 45,
    "intermediate_size": 51,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 36,
    "patch_size": 3,
    "layer_norm_eps": 0.01,
}
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}</s>{% endfor %}<s>assistant: "
)


@dataclass(frozen=True)
class Family:
    """What images add to a tiny checkpoint."""

    name: str  # of transformers' processor
    config: dict  # for a `Case`, beside its text_config
    tokens: dict  # by their names in the tokenizer
    written: str | None  # by the template for an image; None if it takes only text
    settings: dict
    options: dict = field(default_factory=dict)  # of the processor, beside its image processor's settings
    nested: bool = False  # whether the settings are in processor_config.json

    def save(self, folder):
        """Adds the image tokens, the template and the processor's files. It suits `Case.rewrite`."""
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=self.tokens)
        assert tokenizer.convert_tokens_to_ids(list(self.tokens.values()))[0] == ROW_TOKEN
        if self.written:
            tokenizer.chat_template = _TEMPLATE.replace("IMAGE", self.written)
        else:
            phi3_vision.add_bos(tokenizer)
        tokenizer.save_pretrained(folder)
        options = self.options | ({"image_processor": self.settings} if self.nested else {})
        (folder / "processor_config.json").write_text(json.dumps(options))
        if not self.nested:
            (folder / "preprocessor_config.json").write_text(json.dumps(self.settings))

    def reference(self, folder):
        """Returns transformers' processor with its Pillow back end."""
        tokenizer = AutoTokenizer.from_pretrained(folder, config=transformers.PreTrainedConfig())
        if self.name == "Phi3V":
            return phi3_vision.Processor(tokenizer, **self.settings)
        name = "Qwen2VL" if self.name == "Qwen3VL" else self.name
        parts = {"image_processor": getattr(transformers, f"{name}ImageProcessorPil")(**self.settings)}
        processor = getattr(transformers, f"{self.name}Processor")
        # The parts for video and sound would need torchvision.
        parts = dict.fromkeys(processor.get_attributes()) | parts | {"tokenizer": tokenizer}
        with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
            return processor(**parts, **self.options)

    def inputs(self, folder, text, images):
        """Returns the arguments of transformers' model for a template's text."""
        options = {key: value for key, value in self.settings.items() if "pan_and_scan" in key and value}
        return self.reference(folder)(text=text, images=images, padding=False, return_tensors="pt", **options)


IDEFICS3 = Family(
    "Idefics3",
    config={"vision_config": SIGLIP, "scale_factor": 3, "image_token_id": ROW_TOKEN, "pad_token_id": None},
    tokens={
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    },
    written="<image>",
    settings={**_COLOURS, "size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 36}},
    options={"image_seq_len": 16},
)
GEMMA3 = Family(
    "Gemma3",
    config={"vision_config": SIGLIP, "mm_tokens_per_image": 16, "image_token_index": ROW_TOKEN},
    tokens={"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    written="<start_of_image>",
    settings={
        **_COLOURS,
        "size": {"height": 36, "width": 36},
        "do_pan_and_scan": True,
        "pan_and_scan_min_crop_size": 30,
    },
    options={"image_seq_length": 16},
)
GEMMA4 = Family(
    "Gemma4",
    config={
        "vision_config": {
            "hidden_size": 22,
            "intermediate_size": 37,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 12,
            "rms_norm_eps": 0.01,
            "rope_parameters": {"rope_theta": 30.0},
            "patch_size": 3,
            "pooling_kernel_size": 2,
            "position_embedding_size": 141,
            "use_clipped_linears": True,
            "standardize": True,
        },
        "vision_soft_tokens_per_image": 70,
        "image_token_id": ROW_TOKEN,
    },
    tokens={
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    written="<|image|>",
    settings={**_COLOURS, "do_normalize": True, "patch_size": 3, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    nested=True,
)
# Its own processor needs torchvision, and equals Gemma 4's with large patches and no pooling.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    config={
        **GEMMA4.config,
        "vision_config": {
            "patch_size": 3,
            "pooling_kernel_size": 2,
            "mm_embed_dim": 37,
            "output_proj_dims": 37,
            "mm_posemb_size": 71,
            "rms_norm_eps": 0.01,
        },
    },
    settings={**GEMMA4.settings, "patch_size": 6, "pooling_kernel_size": 1},
)
QWEN3_5 = Family(
    "Qwen3VL",
    config={
        "vision_config": {
            "depth": 2,
            "hidden_size": 36,
            "intermediate_size": 37,
            "num_heads": 3,
            "out_hidden_size": 42,
            "patch_size": 3,
            "num_position_embeddings": 25,
            "rope_parameters": {"rope_theta": 30.0},
        },
        "image_token_id": ROW_TOKEN,
    },
    tokens={
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    written="<|vision_start|><|image_pad|><|vision_end|>",
    settings={**_COLOURS, "patch_size": 3, "size": {"shortest_edge": 200, "longest_edge": 2500}},
)
PHI3_V = Family(
    "Phi3V",
    config={"vision_config": phi3_vision.CLIP},
    tokens={"image_token": "<|image|>"},
    written=None,
    settings={**_COLOURS, "num_crops": 4},
)
FAMILIES = {
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_unified": GEMMA4_UNIFIED,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "phi3_v": PHI3_V,
}


def picture(width, height, seed=0):
    """Returns coloured blotches with noise, so that the picture differs everywhere at every scale."""
    generator = np.random.default_rng(seed)
    blotches = Image.fromarray(generator.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height))
    return Image.blend(blotches, Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8)), 0.3)


ONE_IMAGE = [picture(70, 32), "What is this?"]
TWO_IMAGES = ["Compare ", picture(33, 29, seed=1), " with ", picture(40, 95, seed=2), " in a few words, please."]


def reference_logits(model, folder, content, family=None):
    """Returns transformers' token ids and logits for one user's message, whose `content` lists texts and pictures."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    family = family or FAMILIES[model_type]
    images = [part for part in content if not isinstance(part, str)]
    if family.written:
        parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content]
    else:
        parts = phi3_vision.numbered(content)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
    inputs = dict(family.inputs(folder, text, images))
    if model_type == "gemma4_unified":
        # Its `forward` lets an image's rows see each other in every layer, unlike `generate` and llama.cpp.
        rows = model.get_input_embeddings()(inputs["input_ids"])
        kinds = inputs["mm_token_type_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(model.config, rows, None, None, None, kinds)
    with torch.no_grad():
        return inputs["input_ids"][0].tolist(), model(**inputs).logits[0].numpy()


def chat(content):
    """Returns the same message for Gorgon."""
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in content
    ]
    return [{"role": "user", "content": parts}]
