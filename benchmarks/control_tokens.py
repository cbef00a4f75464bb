"""The time to render a long chat, with few control tokens in the vocabulary and with as many as Mistral has.

The two should be close. A search that tries every control token at every character takes about ten seconds.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import tokenizers

from benchmarks.page import Table
from benchmarks.settings import Settings
from gorgon.runtime.text.tokenizer import Tokenizer

TEMPLATE = "{% for m in messages %}[INST]{{ m.role }}: {{ m.content }}\n{% endfor %}"
CHAT = [{"role": "user", "content": "hello " * 200_000}]
CONTROL_TOKEN_COUNTS = (1, 1000)


def make_tokenizer(folder: Path, control_tokens: int) -> Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.add_special_tokens(["[INST]", *(f"<SPECIAL_{number}>" for number in range(control_tokens))])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return Tokenizer(folder)


def tables(settings: Settings) -> Iterator[Table]:
    rows = []
    for count in CONTROL_TOKEN_COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = make_tokenizer(Path(folder), count)
            began = time.thread_time()
            tokenizer.render_chat(CHAT)
            rows.append([f"{count:,}", f"{(time.thread_time() - began) * 1e3:.0f} ms"])
    yield Table("templates", ("control tokens in the vocabulary", "time"), rows)
