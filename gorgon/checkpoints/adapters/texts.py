"""Lays the tokenizer, the chat template and the generation defaults that an adapter brings over those of its base."""

import json
from pathlib import Path
from typing import Any

from gorgon.checkpoints import text
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.text.images import PROCESSOR_FILES
from gorgon.formats.images import IMAGE_SETTINGS_FILE
from gorgon.support.files import read_json

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_GENERATION_CONFIG = "generation_config.json"


def adapted_text_folder(base: Checkpoint, folder: Path, name: str) -> Path:
    own = text.source_paths(folder)
    own.pop("config.json", None)
    if not own:
        return base.text_folder
    inherited = text.source_paths(base.text_folder)
    kept = inherited.keys() & {_GENERATION_CONFIG} if text.has_vocabulary(own) else inherited.keys() - _TEMPLATE_FILES
    paths = {file: inherited[file] for file in sorted(kept)} | own
    settings = _settings(own) or _settings(inherited)
    if not (own.keys() & _TEMPLATE_FILES or _settings(own).get("chat_template")):
        paths |= {file: inherited[file] for file in _TEMPLATE_FILES if file in inherited}
        settings["chat_template"] = _settings(inherited).get("chat_template")
    paths.pop(_TOKENIZER_CONFIG, None)
    if not own.keys() & PROCESSOR_FILES and (base.text_folder / IMAGE_SETTINGS_FILE).is_file():
        paths[IMAGE_SETTINGS_FILE] = base.text_folder / IMAGE_SETTINGS_FILE
    return text.resolved_folder(name, paths, base.config, {_TOKENIZER_CONFIG: json.dumps(settings).encode()})


def _settings(paths: dict[str, Path]) -> dict[str, Any]:
    return read_json(paths[_TOKENIZER_CONFIG]) if _TOKENIZER_CONFIG in paths else {}
