"""Chats with pictures, whose images start shortly before the end of the first page."""

from contextlib import contextmanager
from unittest import mock

from tests.support.vision import picture

SAMPLED = {"temperature": 1.0, "seed": 3, "ignore_eos": True, "logprobs": 3, "max_tokens": 8}
OPENING = "Look at what follows, and then say what it shows. "
FIRST = picture(50, 40, seed=1)
SECOND = picture(50, 40, seed=2)  # it has the same tokens
TALL = picture(30, 45, seed=3)


def chat(*content):
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in content
    ]
    return [{"role": "user", "content": parts}]


def answer(engine, prompt, **options):
    output = engine.generate(prompt, **SAMPLED | options)
    return output.token_ids, output.logprobs


@contextmanager
def counting_passes(engine):
    library = engine.internals.library
    with mock.patch.object(library, "encode", wraps=library.encode) as encode:
        yield encode
