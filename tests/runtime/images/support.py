"""Chats with pictures, whose images start shortly before the end of the first page."""

from contextlib import contextmanager
from unittest import mock

from tests.support import vision

SAMPLED = {"temperature": 1.0, "seed": 3, "ignore_eos": True, "logprobs": 3, "max_tokens": 8}
OPENING = "Look at what follows, and then say what it shows. "
FIRST = vision.picture(50, 40, seed=1)
SECOND = vision.picture(50, 40, seed=2)  # it has the same tokens
TALL = vision.picture(30, 45, seed=3)


def chat(*content):
    return vision.chat(content)


def answer(engine, prompt, **options):
    output = engine.generate(prompt, **SAMPLED | options)
    return output.token_ids, output.logprobs


@contextmanager
def counting_passes(engine):
    library = engine.internals.library
    with mock.patch.object(library, "encode", wraps=library.encode) as encode:
        yield encode
