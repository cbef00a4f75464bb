"""Makes adapters with peft, and turns a merged checkpoint back into a model of transformers."""

import copy
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import save_file

from gorgon.checkpoints.adapters.adapter import TOWER
from gorgon.errors import GorgonError
from tests.support import tiny

TOKENS = [*tiny.prompt(16), 3, 7, 200]
SMALL = {"num_hidden_layers": 2}


def train(model, folder, resize=None, **options):
    """Saves an adapter whose every trainable tensor has moved, and returns peft's model."""
    model = copy.deepcopy(model)
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"], **options}))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape) * 0.1)
    adapted.save_pretrained(folder, save_embedding_layers=True if resize else "auto")
    return adapted.eval()


def set_options(folder, **options):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def as_transformers(checkpoint, kind, folder):
    """Reads every tensor a few rows at a time."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    tensors = {}
    for name, shape in checkpoint.shapes.items():
        part = checkpoint.vision_checkpoint() if TOWER.search(name) else checkpoint
        if not shape:
            tensors[name] = np.asarray(part.read(name))
            continue
        step = max(shape[0] // 3, 1)
        tensors[name] = np.concatenate([part.read(name, slice(at, at + step)) for at in range(0, shape[0], step)])
    save_file(tensors, folder / "model.safetensors")
    return kind.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager").eval()


def refusal(action):
    with pytest.raises(GorgonError) as caught:
        action()
    assert "\n" not in str(caught.value)
    return str(caught.value)
