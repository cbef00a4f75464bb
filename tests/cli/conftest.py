import json

import pytest

ANSWER_TOKENS = 12


@pytest.fixture(scope="session")
def letters(plain):
    """Keeps the tiny model's answers printable."""
    return {plain.tokenizer.encode(letter)[0]: 50 for letter in "abcdefghijklmnop"}


@pytest.fixture(scope="session")
def model(tiny_folder, letters):
    """The arguments that make a command answer as `answer` does."""
    flags = ["--quantization", "f32", "--speculation", "off", "--threads", 1, "--max-tokens", ANSWER_TOKENS]
    return [tiny_folder, *flags, "--logit-bias", json.dumps(letters)]


@pytest.fixture(scope="session")
def answer(plain, letters):
    """Gives the Python API's answer to a prompt."""

    def answer(prompt, **options):
        return plain.generate(prompt, **{"max_tokens": ANSWER_TOKENS, "logit_bias": letters, **options}).text

    return answer
