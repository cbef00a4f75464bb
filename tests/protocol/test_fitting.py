"""Fitting on each path that takes messages, with tools that a template cannot show, and on llama.cpp's templates."""

import re

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from gorgon.protocol.chat import chat_prompt
from gorgon.protocol.request import ChatRequest, Message, Tool
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support.chats import TOOLS, chat, random_words, texts_of
from tests.support.real_templates import byte_tokenizer, real_tokenizer, template_paths
from tests.support.scripted_server import TEMPLATE

# As Gemma 2's does, it knows only the user and the assistant, in turns.
STRICT = """{% for m in messages %}
{{- raise_exception('No') if m.role != ('user' if loop.index is odd else 'assistant') }}
{{- m.role }}:{{ m.content }}|{% endfor %}"""


def prompt_of(tokenizer, messages, tools=(), **fields):
    request = ChatRequest([Message(**each) for each in messages], tools=[Tool(**each) for each in tools], **fields)
    return chat_prompt(tokenizer, request, {})


def test_the_engine_and_the_protocol_fit_alike(plain, tmp_path, monkeypatch):
    tokenizer = byte_tokenizer(STRICT, tmp_path)
    monkeypatch.setattr(plain, "tokenizer", tokenizer)
    messages = chat("S1 D1 A1 U1 U2 A2+C1 R1 U3")
    call = '<tool_call>\n{"name": "get", "arguments": {"k": "C1"}}\n</tool_call>'
    expected = f"user:S1\n\nD1|assistant:A1|user:U1\n\nU2|assistant:A2\n{call}|"
    expected += "user:<tool_response>\nR1\n</tool_response>\n\nU3|"
    assert tokenizer.decode(plain.prepare(messages, print, {}).tokens) == expected
    assert plain.generate(messages, max_tokens=1).prompt_tokens == len(expected)
    assert plain.chat.completions.create(messages=messages, max_tokens=1).usage.prompt_tokens == len(expected)


def test_tools_that_the_template_fails_on_are_described_in_words(tmp_path):
    walk = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}{{ '' + p.type }}"
    tokenizer = byte_tokenizer(walk + "{% endfor %}{% endfor %}" + TEMPLATE, tmp_path)
    union = {"function": {"name": "put", "parameters": {"properties": {"k": {"type": ["string", "null"]}}}}}
    described = prompt_of(tokenizer, chat("S1 U1 C1 R1"), [*TOOLS, union]).text
    assert "<s>system: S1\n\nYou can call these functions:" in described
    assert '"put"' in described and '"C1"' in described and "<s>tool: R1" in described
    assert prompt_of(tokenizer, chat("S1 U1"), TOOLS).text.startswith("string<s>tools: ")


def test_a_continuation_keeps_its_leading_space(plain, tmp_path, monkeypatch):
    """A SentencePiece decoder drops the space that starts a text, which is right only for a new turn."""
    [space] = byte_tokenizer(TEMPLATE, tmp_path).encode(" ")
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.decoder = tokenizers.decoders.Sequence([backend.decoder, tokenizers.decoders.Strip(" ", left=1)])
    backend.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(plain, "tokenizer", Tokenizer(tmp_path))
    fields = {"messages": chat("U1 A1"), "logit_bias": {space: 100}, "max_tokens": 1}
    for continues, expected in ((True, " "), (False, "")):
        answer = plain.chat.completions.create(**fields, continue_final_message=continues)
        assert answer.choices[0].message.content == expected


def test_a_continuation_is_the_raw_prompts_completion(plain):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Once upon"}]
    expected = plain.generate("<s>user: Hi</s><s>assistant: Once upon", max_tokens=8, temperature=0)
    answer = plain.chat.completions.create(messages=messages, continue_final_message=True, max_tokens=8, temperature=0)
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)


def test_a_stop_that_is_a_special_token_ends_the_answer(plain):
    [start] = plain.tokenizer.encode_rendered("<s>")
    options = {"logit_bias": {start: 100}, "max_tokens": 4}
    assert plain.generate("Hi", **options).finish_reason == "length"
    output = plain.generate("Hi", stop="<s>", **options)
    assert (output.text, output.token_ids, output.finish_reason) == ("", [start], "stop")
    [choice] = plain.chat.completions.create(messages=chat("U1"), stop=["<s>"], **options).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


SYSTEM_CHATS = [
    "S1z",
    "S1z U1z",
    "S1z D1z U1z",
    "S1z S2z U1z A1z U2z",
    "S1z A1z U1z U2z",
    "U1z A1z S1z U2z",
    "S1z U1z A1z U2z D1z",
    "S1z U1z A1z+C1z R1z",
    "S1z U1z C1z+C2z R1z R2z S2z U2z",
]


@pytest.fixture(scope="module")
def real_tokenizers(llama_cpp, tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    paths = template_paths(llama_cpp)
    assert len(paths) >= 70
    return {name: (real_tokenizer(path, root / name), root / name) for name, path in paths.items()}


@pytest.mark.slow
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["without tools", "with tools"])
def test_no_real_template_loses_a_system_message_or_any_other(real_tokenizers, tools):
    lost = []
    for name, (tokenizer, _) in real_tokenizers.items():
        for words in (*SYSTEM_CHATS, *random_words(40)):
            prompt = prompt_of(tokenizer, chat(words), tools).text
            # gpt-oss takes the text beside a call for a thought, and forgets thoughts once it has answered.
            kept = re.sub(r"A\w+\+", "", words) if name.startswith("openai-gpt-oss") else words
            lost += [(name, words, text) for text in texts_of(kept) if text not in prompt]
            assert not tools or TOOLS[0]["function"]["description"] in prompt, name
    assert not lost


@pytest.mark.slow
def test_what_a_real_template_renders_whole_is_transformers_prompt(real_tokenizers):
    cases = [(words, False) for words in ("U1z", "S1z U1z A1z U2z", "S1z S2z U1z", "U1z U2z", "U1z A1z+C1z R1z A2z")]
    compared = 0
    for name, (tokenizer, folder) in real_tokenizers.items():
        reference = PreTrainedTokenizerFast.from_pretrained(folder)
        for words, continues in (*cases, ("S1z U1z A1z", True)):
            for tools in (None, TOOLS):
                variables = {
                    "tools": tools,
                    "continue_final_message": continues,
                    "add_generation_prompt": not continues,
                }
                try:
                    expected = reference.apply_chat_template(chat(words), tokenize=False, **variables)
                except Exception:  # a template can refuse a chat in any way
                    continue
                if all(text in expected for text in texts_of(words)):
                    assert tokenizer.render_chat(chat(words), **variables) == expected, (name, words)
                    compared += 1
    assert compared > 700
