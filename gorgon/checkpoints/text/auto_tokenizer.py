"""Asks transformers' AutoTokenizer what a folder's files mean, and writes that down. It never runs a model's code."""

import json
import sys
from pathlib import Path
from typing import Any

_PROBE = "Hello world"


def rewrite(folder: Path, hub_id: str) -> str | None:
    """Replaces the folder's tokenizer files by those that the runtime reads, or returns why it cannot."""
    try:
        tokenizer = _load(folder, hub_id)
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        description = backend.to_str()
    except Exception as error:  # damaged files can make transformers raise nearly anything
        return str(error) if isinstance(error, ValueError) or type(error) is Exception else repr(error)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **tokenizer.special_tokens_map,
        "extra_special_tokens": [str(token) for token in tokenizer.extra_special_tokens],
    }
    templates = tokenizer.chat_template
    if isinstance(templates, dict):
        config["chat_template"] = [{"name": name, "template": templates[name]} for name in sorted(templates)]
        (folder / "chat_template.jinja").unlink(missing_ok=True)
    elif templates and not (folder / "chat_template.jinja").exists():
        config["chat_template"] = templates
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    (folder / "tokenizer_config.json").write_bytes(json.dumps(config, indent=2).encode())
    (folder / "tokenizer.json").write_bytes(description.encode())
    return None


def _load(folder: Path, hub_id: str) -> Any:
    """Returns AutoTokenizer's tokenizer, unless that is unusable and tokenizer.json as it stands is not."""
    from transformers import PreTrainedTokenizerFast

    has_json = (folder / "tokenizer.json").exists()
    try:
        chosen = _auto_tokenizer(folder, hub_id)
    except Exception:
        if not has_json:
            raise
        chosen = None
    # A class keeps only the file's vocabulary, and loses text if that was made for another pipeline.
    if not has_json or (chosen is not None and _keeps_text(chosen)):
        return chosen
    literal = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    return literal if chosen is None or _keeps_text(literal) else chosen


def _auto_tokenizer(folder: Path, hub_id: str) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    fields = json.loads((folder / "config.json").read_bytes())
    fields = {key: value for key, value in fields.items() if isinstance(value, str)}  # the rest is for the runtime
    fields |= {"bos_token_id": None, "eos_token_id": None}  # a class may warn about its own defaults
    known = fields.get("model_type") in CONFIG_MAPPING
    config = (CONFIG_MAPPING[fields["model_type"]] if known else PreTrainedConfig).from_dict(fields)
    config.name_or_path = hub_id
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config, local_files_only=True, trust_remote_code=False)
    kind = type(tokenizer).__name__
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{kind} runs only in Python, not in the tokenizers library")
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise ValueError(f"{kind} finds no vocabulary in them")
    return tokenizer


def _keeps_text(tokenizer: Any) -> bool:
    backend = tokenizer.backend_tokenizer
    try:
        return backend.decode(backend.encode(_PROBE, add_special_tokens=False).ids).strip() == _PROBE
    except Exception:  # tokenizers raises no narrower type, here for a vocabulary without its unknown token
        return False


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds importing it
    sys.stdout.write(f"\n{json.dumps(rewrite(Path(sys.argv[1]), sys.argv[2]))}\n")
