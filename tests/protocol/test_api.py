"""The OpenAI-shaped calls on `Engine`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from gorgon import GorgonError
from tests.support.server import user

SEEDED = {"max_tokens": 20, "seed": 1, "temperature": 1.0}


def test_engine_loads_no_pydantic():
    code = "import sys; from gorgon import Engine; assert not {'pydantic', 'fastapi'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_calls_on_engine_are_shaped_like_openais(plain):
    expected = plain.generate(user(), **SEEDED).text
    response = plain.chat.completions.create(messages=user(), logprobs=True, top_logprobs=2, **SEEDED)
    assert ChatCompletion.model_validate(response.model_dump()).choices[0].message.content == expected
    chunks = list(plain.chat.completions.create(messages=user(), stream=True, **SEEDED))
    assert "".join(ChatCompletionChunk(**chunk.model_dump()).choices[0].delta.content for chunk in chunks) == expected
    assert len(chunks) > 3

    as_dict = plain.generate([*user(), {"role": "assistant", "content": expected}, *user()], **SEEDED)
    again = plain.chat.completions.create(messages=(*user(), response.choices[0].message, *user()), **SEEDED)
    assert again.choices[0].message.content == as_dict.text

    completion = plain.completions.create(prompt="Hi", extra_body={"top_k": 3}, **SEEDED)
    assert Completion(**completion.model_dump()).choices[0].text == plain.generate("Hi", top_k=3, **SEEDED).text
    with pytest.raises(GorgonError, match="audio is not supported"):
        plain.chat.completions.create(messages=user(), stream=True, audio={"voice": "any"})


def test_a_seed_of_minus_one_is_no_seed(plain):
    answers = [
        plain.completions.create(prompt="Hi", seed=-1, temperature=50, max_tokens=20, ignore_eos=True) for _ in "ab"
    ]
    assert answers[0].choices[0].text != answers[1].choices[0].text


def test_calls_from_several_threads(plain):
    def answer(seed):
        return plain.completions.create(prompt="Hi", **SEEDED | {"seed": seed}).choices[0].text

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(1, 9))) == [out.text for out in plain.generate_many(["Hi"] * 8, **SEEDED)]
