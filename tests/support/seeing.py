"""The tiny SmolVLM as an engine and as a command's arguments, and pictures as clients send them."""

import base64
import io
import json

import pytest

from tests.support.families.cases_siglip import IDEFICS3
from tests.support.families.running import load

ANSWER_TOKENS = 12
FLAGS = ("--quantization", "f32", "--speculation", "off", "--threads", 1, "--context-window-size", 512)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def as_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def part(content):
    return {"type": "image_url", "image_url": {"url": as_url(content)}}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="session")
def seeing_folder(saved):
    return saved(IDEFICS3)[1]


@pytest.fixture(scope="session")
def seeing(seeing_folder):
    with load(seeing_folder) as engine:
        yield engine


@pytest.fixture(scope="session")
def seeing_bias(seeing):
    """Keeps the answers printable."""
    return {seeing.tokenizer.encode(letter)[0]: 50 for letter in "abcdefghijklmnopqrstuvwxyz"}


@pytest.fixture(scope="session")
def seeing_arguments(seeing_folder, seeing_bias):
    """Make a command answer as `seen` does."""
    bias = json.dumps(seeing_bias)
    return [seeing_folder, *FLAGS, "--temperature", 0, "--max-tokens", ANSWER_TOKENS, "--logit-bias", bias]


@pytest.fixture(scope="session")
def seen(seeing, seeing_bias):
    """Gives the Python API's answer to a chat."""
    return lambda chat: seeing.generate(chat, max_tokens=ANSWER_TOKENS, temperature=0, logit_bias=seeing_bias).text
