"""A real `gorgon serve` process whose model writes what a test tells it to.

The tiny model runs in the real loop, under a mask that leaves it only the script's next token. Token counts, stops and
limits are therefore real, and a script that the request's own grammar forbids fails the request.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from gorgon import Engine, GorgonError
from gorgon.cli.main import main
from tests.support.server import serving

FLAGS = ("--quantization", "f32", "--speculation", "off", "--threads", 1)
# Qwen's manner, in short: tools, calls, results and thoughts all reach the prompt.
TEMPLATE = (
    "{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '' if loop.first else '\\n' }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: "
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
FILL_IN_TOKENS = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_sep|>")
_MASK_BITS = 32


def call(name, **arguments):
    """Returns a call as the scripted model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class Script:
    """What the model is to write, and what it has read. Both processes reach these through files."""

    def __init__(self, folder):
        self._answers = folder / "answers.json"
        self._prompts = folder / "prompts.jsonl"

    def say(self, *answers):
        """Sets the texts of the next answers, each of which then ends its turn. The last one repeats."""
        self._answers.write_text(json.dumps(answers))
        self._prompts.write_text("")

    @property
    def prompts(self):
        """The prompts since `say`, with their special tokens."""
        return list(map(json.loads, self._prompts.read_text().splitlines()))

    def answer(self, prompt):
        answers = json.loads(self._answers.read_text())
        number = min(len(self.prompts), len(answers) - 1)
        with self._prompts.open("a") as prompts:
            prompts.write(json.dumps(prompt) + "\n")
        return answers[number]


class _Forced:
    """Takes the place of a job's constraint."""

    allows_drafts = False

    def __init__(self, tokens, grammar):
        self._tokens = tokens
        self._grammar = grammar
        self._allowed = True

    def close(self):
        self._grammar = None

    def forced_tokens(self):
        return []

    def fill_masks(self, tokens, parents, masks):
        word, bit = divmod(self._tokens[0], _MASK_BITS)
        if self._grammar:
            self._grammar.fill_masks(tokens, parents, masks)
            self._allowed = masks[0, word] >> bit & 1
        masks[0] = 0
        masks[0, word] = np.uint32(1 << bit).view(np.int32)
        return True

    def advance(self, tokens):
        if not self._allowed:
            raise GorgonError(f"the request's grammar forbids the script's token {tokens[0]}")
        if self._grammar:
            self._grammar.advance(tokens)
        self._tokens = self._tokens[len(tokens) :] or self._tokens[-1:]


def save_scripted_model(source, folder, template=TEMPLATE):
    """Copies a tiny checkpoint, and gives it the template and the tokens of calls, thoughts and fill-in."""
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast

    for path in source.iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    tokenizer.add_tokens([AddedToken(text) for text in ("<tool_call>", "</tool_call>", "<think>", "</think>")])
    tokenizer.add_tokens([AddedToken(text, special=True) for text in FILL_IN_TOKENS], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def scripted_serving(folder, model, *flags, key=None):
    """Yields a `Server` with a `script`, whose files go in `folder`."""
    script = Script(folder)
    script.say("Hello")
    with serving(model, *FLAGS, *flags, key=key, program=(__name__, folder)) as server:
        server.script = script
        yield server


@pytest.fixture(scope="session")
def scripted_folder(roomy_folder, tmp_path_factory):
    return save_scripted_model(roomy_folder, tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted(scripted_folder, tmp_path_factory):
    with scripted_serving(tmp_path_factory.mktemp("script"), scripted_folder) as server:
        yield server


def _follow(script):
    prepare = Engine.prepare

    def prepare_scripted(engine, *arguments):
        job = prepare(engine, *arguments)
        tokenizer = engine.tokenizer
        added = tokenizer.added_tokens
        prompt = b"".join(
            added[token].encode() if token in added else tokenizer.token_bytes(token) for token in job.tokens
        )
        answer = script.answer(prompt.decode(errors="replace"))
        job.constraint = _Forced(tokenizer.encode_rendered(answer + "</s>"), job.constraint)
        return job

    Engine.prepare = prepare_scripted


if __name__ == "__main__":
    _follow(Script(Path(sys.argv.pop(1))))
    main()
