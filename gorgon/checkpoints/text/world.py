"""The RWKV World tokenizer, which takes the longest token at each byte, and the chat format that goes with it.

The `tokenizers` library has no such model but WordPiece, whose time grows with the cube of a word's length. So a
pattern in the shape of the vocabulary's prefix tree cuts the text into tokens, and the model only looks them up.
"""

import ast
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gorgon.support.byte_level import BYTE_LEVEL_STEP, spell_bytes
from gorgon.support.files import read_json, read_text
from gorgon.support.prefix_patterns import longest_of

VOCABULARY_FILE = "rwkv_vocab_v20230424.txt"
VOCABULARY_FILES = re.compile(r"rwkv_vocab_\w+\.txt")
BLANK_LINE = "\n\n"  # ends a turn
# Blank lines are taken out of each message, since one would end its turn.
CHAT_TEMPLATE = r"""{{- bos_token -}}
{%- for message in messages -%}
    {%- set lines = (message.content | replace('\r\n', '\n') | trim).split('\n') -%}
    {{- (message.role | capitalize) + ': ' + (lines | select | join('\n')) + '\n\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- 'Assistant:' -}}
{%- endif -%}
"""

_END_OF_TEXT = "<|endoftext|>"  # token 0, which the vocabulary's file leaves out
_LONGEST_TOKEN = 256  # bytes, twice the vocabulary's; each may nest the pattern once more
_MOST_TOKENS = 2**20
_LINE = re.compile(r"(\d+) (b?['\"].*['\"]) (\d+)")  # the id, a Python literal and its length in bytes


def describe_world_tokenizer(tokens: Mapping[int, bytes], controls: Mapping[int, str]) -> dict[str, Any]:
    """Returns the contents of tokenizer.json, from ordinary tokens and control tokens by id. It raises ValueError."""
    ids = {spell_bytes(token): token_id for token_id, token in tokens.items() if token_id not in controls}
    if sum(len(token) == 1 for token in ids) < 256 or not all(0 < len(token) <= _LONGEST_TOKEN for token in ids):
        raise ValueError(f"it lacks a token for some byte, or has an empty one or one of over {_LONGEST_TOKEN} bytes")
    size = max([*tokens, *controls]) + 1
    if size > _MOST_TOKENS:
        raise ValueError(f"it has the token id {size - 1}")
    # `tokenizers` cannot save a vocabulary whose ids have gaps.
    others = sorted(set(range(size)) - set(ids.values()))
    added = {controls.get(token_id, f"<|unused_{token_id}|>"): token_id for token_id in others}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    cut = {"type": "Split", "pattern": {"Regex": longest_of(sorted(ids))}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": token_id, "content": content, **flags} for content, token_id in added.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTE_LEVEL_STEP, cut]},
        "decoder": BYTE_LEVEL_STEP,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ids | added, "merges": []},
    }


def rewrite_world(folder: Path, vocabulary_file: str) -> str | None:
    """Replaces the folder's tokenizer files by those that the runtime reads, or returns why it cannot."""

    def optional_json(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = optional_json("tokenizer_config.json")
    generation = optional_json("generation_config.json")
    try:
        tokens = dict(map(_parse_line, filter(None, read_text(folder / vocabulary_file).split("\n"))))
        ids = {token: token_id for token_id, token in tokens.items()}
        declared = {0: _END_OF_TEXT} | {int(i): text for text, i in optional_json("added_tokens.json").items()}
        declared |= {int(i): fields["content"] for i, fields in config.pop("added_tokens_decoder", {}).items()}
        # A blank line that is named as EOS gets a second id in transformers, which no model was trained on.
        controls = {i: text for i, text in declared.items() if ids.get(text.encode(), i) == i}
        description = describe_world_tokenizer(tokens, controls)
    except (ValueError, SyntaxError, TypeError, LookupError, AttributeError) as error:
        return str(error) if type(error) is ValueError else repr(error)

    config = dict.fromkeys(["bos_token", "eos_token"], controls.get(0)) | config
    has_template = config.get("chat_template") or any(folder.glob("chat_template.*"))
    if not has_template:
        config["chat_template"] = CHAT_TEMPLATE
    eos = config["eos_token"]
    if not has_template or (eos.get("content") if isinstance(eos, dict) else eos) == BLANK_LINE:
        given = generation.get("eos_token_id")
        ends = [*(given if isinstance(given, list) else [given]), 0, ids.get(BLANK_LINE.encode())]
        generation["eos_token_id"] = sorted({end for end in ends if type(end) is int})
    config = {key: value for key, value in config.items() if key != "auto_map"}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    files = {"tokenizer.json": description, "tokenizer_config.json": config, "generation_config.json": generation}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return None


def _parse_line(line: str) -> tuple[int, bytes]:
    if fields := _LINE.fullmatch(line):
        token = ast.literal_eval(fields[2])
        token = token.encode() if isinstance(token, str) else token
        if isinstance(token, bytes) and len(token) == int(fields[3]):
            return int(fields[1]), token
    raise ValueError(f"the line {line[:60]!r} is not an id, a token and its length")
