"""llama.cpp's collection of chat templates, each with a tokenizer of single bytes and the template's own tokens.

The collection has no vocabularies, so a template's tokens are told by their look.
"""

import json
import re
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from gorgon.runtime.text.tokenizer import Tokenizer

_SPECIAL = re.compile(
    r"""<\|[^\s<>]+> | <[^\s<>|]+\|> | <\uff5c[^\s<>]+\uff5c> | \[/?[A-Z_]{3,}\] | \]<\]\w+\[>\[ | \]~!?b\[? | \[e~\[
    | <(?:SPECIAL_\d+|sep|sop|seed:[be]os|(?:start|end|beginning)_of_(?:turn|sentence))> | </assistant>""",
    re.VERBOSE,
)
_ORDINARY = re.compile(r"</?(?:\w+:)?(?:think|tool_calls?|tool_response|tool_sep|arg_key|arg_value)>")


def template_paths(llama_cpp):
    """Returns each template's file by its name. `llama_cpp` is the fixture."""
    return {path.stem: path for path in sorted(Path(llama_cpp.source, "models", "templates").glob("*.jinja"))}


def real_tokenizer(path, folder):
    """Returns a tokenizer with the template in this file. Its files are saved in the folder."""
    template = path.read_text()
    special, ordinary = (sorted(set(pattern.findall(template))) for pattern in (_SPECIAL, _ORDINARY))
    return byte_tokenizer(template, folder, special, ordinary)


def byte_tokenizer(template, folder, special=(), ordinary=()):
    """Returns a tokenizer with `<s>`, `</s>`, the 256 bytes and these added tokens."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens([AddedToken(text, special=False) for text in ordinary])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)
