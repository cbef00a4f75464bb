"""Makes the text files of transformers from a GGUF's metadata, so that the model reads text as it does in llama.cpp."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gorgon.checkpoints.gguf.header import quoted
from gorgon.checkpoints.gguf.tokenizer.encoders import describe_encoder_tokenizer, rerank_template
from gorgon.checkpoints.gguf.tokenizer.fields import Fields
from gorgon.checkpoints.gguf.tokenizer.pipeline import describe_tokenizer
from gorgon.checkpoints.gguf.tokenizer.vocabulary import WORLD, Vocabulary
from gorgon.checkpoints.text import world

_TEMPLATE_KEY = "tokenizer.chat_template"
_WORLD_TEMPLATE_NAME = "rwkv-world"  # which older files hold in the place of a template
_SAMPLING_PREFIX = "general.sampling."
# The others keep their names, by which the runtime notes those that it does not apply.
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def text_files(metadata: Mapping[str, Any], path: Path) -> dict[str, bytes]:
    """Returns the tokenizer, its config, the chat templates and the generation defaults. `path` is for messages."""
    fields = Fields(metadata, path)
    vocabulary = Vocabulary(fields)
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {f"{role}_token": vocabulary.tokens[token_id] for role, token_id in vocabulary.named_ids.items()}
    texts = {}
    templates = chat_templates(fields)
    if "rerank" in templates:
        templates["rerank"] = rerank_template(templates["rerank"])
    if templates.keys() == {"default"}:
        texts["chat_template.jinja"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    describe = describe_encoder_tokenizer if fields.is_of_encoder else describe_tokenizer
    texts["tokenizer.json"] = json.dumps(describe(fields, vocabulary), ensure_ascii=False)
    texts["tokenizer_config.json"] = json.dumps(config, indent=2)
    texts["generation_config.json"] = json.dumps(_generation_config(fields, vocabulary), indent=2)
    try:
        return {name: text.encode() for name, text in texts.items()}
    except UnicodeEncodeError as error:
        raise fields.damaged("its vocabulary or chat template is not valid UTF-8") from error


def chat_templates(fields: Fields) -> dict[str, str]:
    keys = [key for key in fields.metadata if key == _TEMPLATE_KEY or key.startswith(f"{_TEMPLATE_KEY}.")]
    found = {key[len(_TEMPLATE_KEY) + 1 :] or "default": source for key in keys if (source := fields.value(key, str))}
    if fields.value("tokenizer.ggml.model", str) == WORLD and found.get("default") in (None, _WORLD_TEMPLATE_NAME):
        found["default"] = world.CHAT_TEMPLATE
    return found


def _generation_config(fields: Fields, vocabulary: Vocabulary) -> dict[str, Any]:
    config: dict[str, Any] = {"eos_token_id": vocabulary.end_ids}
    suppressed = fields.array("tokenizer.ggml.suppress_tokens", int)
    if suppressed := [token_id for token_id in suppressed if 0 <= token_id < len(vocabulary.tokens)]:
        config["suppress_tokens"] = suppressed
    for key in fields.metadata:
        name = key.removeprefix(_SAMPLING_PREFIX)
        if name == key:
            continue
        value = fields.value(key, str if name == "sequence" else int | float)
        if isinstance(value, float):
            if not abs(value) <= float(np.finfo(np.float32).max):
                raise fields.damaged(f"{quoted(key)} is {value}")
            value = float(str(np.float32(value)))  # 0.7, which was stored as 0.699999988
        config.setdefault(_SAMPLING_NAMES.get(name, name), value)
    return config
