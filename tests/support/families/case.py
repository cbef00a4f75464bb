"""What a family must give to be tested. Each `cases_*.py` in this folder lists `CASES`."""

import copy
import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny, vision

TOKENS = {"vocab_size": 267, "bos_token_id": 0, "eos_token_id": tiny.EOS, "pad_token_id": None}
# No size is a multiple of a vector, a panel or a quantisation group.
SIZES = {
    **TOKENS,
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
}


@dataclass(frozen=True, eq=False)
class Case:
    model_type: str
    config: dict  # with every option that changes the maths away from its default
    variant: str = ""  # tells apart the cases of one family
    adjust: Callable = lambda model: None  # changes the random weights
    rewrite: Callable = lambda folder: None  # changes the saved checkpoint, but not its meaning
    auto_class: type | None = AutoModelForCausalLM  # None in a subclass that brings a reference of its own
    refused: dict = field(default_factory=dict)  # by a word of the error, changes to the config

    @property
    def name(self):
        return "-".join(filter(None, [self.model_type, self.variant]))

    def make(self):
        config = AutoConfig.for_model(self.model_type, **json.loads(json.dumps(self.config)))
        model = self.auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32)
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                noise = torch.randn(parameter.shape, generator=generator)
                # Large enough that every term moves the output.
                if parameter.ndim > 1:
                    parameter.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
                else:
                    parameter.copy_(noise * 0.2 + ("bias" not in name and bool(parameter.any())))
            self.adjust(model)
        return model.eval()

    def saved_config(self):
        """Returns what config.json holds, with every default."""
        return json.loads(AutoConfig.for_model(self.model_type, **copy.deepcopy(self.config)).to_json_string(False))

    def save(self, model, folder):
        self.rewrite(tiny.save(model, folder))
        return folder


def all_cases():
    paths = sorted(Path(__file__).parent.glob("cases_*.py"))
    return [case for path in paths for case in importlib.import_module(f"{__package__}.{path.stem}").CASES]


def seeing_cases():
    """Returns the cases that have a vision tower and an image processor."""
    return [case for case in all_cases() if case.model_type in vision.FAMILIES or case.variant == "vision"]
