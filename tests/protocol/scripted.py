"""A stand-in for the engine, which puts a chosen answer through the chat protocol."""

import random

import numpy as np

from gorgon.protocol.api import Chat
from gorgon.runtime.results import Delta
from gorgon.runtime.text.grammar import Grammars
from gorgon.runtime.text.text_stream import TextStream
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.server import user


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("get", text={"type": "string", "maxLength": 4}), {"type": "function", "function": {"name": "get_more"}}]


class Forbidden(Exception):
    pass


class ScriptedModel:
    """An engine that writes a given text, in runs of random length, if the request's grammar allows it."""

    name, context_window_size, cancelled = "scripted", 4096, False
    limits_formats = True  # as in a server

    def __init__(self, family, tiny_folder, folder):
        self.family, self.reference = family, family.save(tiny_folder, folder)
        self._use(Tokenizer(folder))

    @classmethod
    def of(cls, tokenizer):
        """Returns a model with any tokenizer whose `</s>` is the tiny one's."""
        model = cls.__new__(cls)
        model._use(tokenizer)
        model.context_window_size = 100_000
        return model

    def _use(self, tokenizer):
        self.tokenizer, self._random = tokenizer, random.Random(0)
        self._grammars = Grammars(tokenizer, tokenizer.size)

    def check_task(self, wanted):
        assert wanted == "generate"

    def encode(self, text):
        return self.tokenizer.encode(text)

    def spelled(self, tokens):
        """Returns the text of the tokens, special ones included."""
        added = self.tokenizer.added_tokens
        return b"".join(added[t].encode() if t in added else self.tokenizer.token_bytes(t) for t in tokens).decode(
            errors="replace"
        )

    def answer(self, text, **fields):
        """The content, the calls and the finish reason, which streaming must not change."""
        self._script = self.encode(text)
        create, fields = Chat(self).completions.create, {"messages": user(), "tools": TOOLS, **fields}
        [whole] = create(**fields).choices
        calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls or ()]
        parts = [chunk.choices[0] for chunk in create(**fields, stream=True)]
        assert "".join(part.delta.content for part in parts) == (whole.message.content or "")
        self.reasoning = whole.message.reasoning_content
        assert "".join(part.delta.reasoning_content or "" for part in parts) == (self.reasoning or "")
        assert joined_calls(parts) == calls and parts[-1].finish_reason == whole.finish_reason
        return whole.message.content, calls, whole.finish_reason

    def prepare(self, prompt, sink, options):
        self.prompt_ids = prompt.tokens
        self._sink, self._constraint = sink, self._grammars.compile(options.get("response_format"))
        return self

    def submit(self, job):
        tokens, text = list(self._script), TextStream(self.tokenizer, ())
        masks = np.zeros((1, 16), np.int32)
        for index, token in enumerate(tokens if self._constraint else ()):
            self._constraint.fill_masks([0], [-1], masks)
            if not masks[0, token // 32] >> token % 32 & 1:
                raise Forbidden(self.spelled(tokens[:index]))
            self._constraint.advance([token])
        while tokens:
            run = [tokens.pop(0) for _ in range(min(len(tokens), self._random.randint(1, 5)))]
            reason = None if tokens else "stop" if run[-1] == tiny.EOS else "length"
            self._sink(Delta("".join(map(text.push, run)), run, reason))


def joined_calls(parts):
    calls = []
    for change in (change for part in parts for change in part.delta.tool_calls or ()):
        if change.id:
            assert (change.index, change.type) == (len(calls), "function")
            calls.append((change.function.name, ""))
        calls[change.index] = (calls[change.index][0], calls[change.index][1] + change.function.arguments)
    return calls
