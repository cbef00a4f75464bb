import pytest

from gorgon.cli.terminal.answer_text import answer_text
from gorgon.runtime.results import Delta
from gorgon.runtime.text.text_stream import TextStream
from tests.protocol.invented import SHAPES
from tests.support.real_templates import real_tokenizer, template_paths
from tests.support.server import user

TAGGED = "<think>\nHm, a greeting.\n</think>\n\nHello!"


def shown_and_kept(tokenizer, written):
    text = answer_text(tokenizer, user("Hi"), {})
    stream = TextStream(tokenizer, ())
    deltas = [Delta(stream.push(token), [token]) for token in tokenizer.encode(written)]
    return "".join(map(text.take, [*deltas, Delta("", [], "stop")])), text.kept


def test_a_thought_in_special_tokens_is_shown_between_tags_and_not_kept(tmp_path):
    tokenizer = SHAPES["channels"].model(tmp_path).tokenizer
    written = "<|lane|>notes<|say|>Hm, a greeting.<|next|>assistant<|lane|>answer<|say|>Hello!"
    assert shown_and_kept(tokenizer, written) == (TAGGED, "Hello!")
    assert shown_and_kept(tokenizer, "<|lane|>answer<|say|>Hello!") == ("Hello!", "Hello!")


def test_a_thought_in_visible_tags_stays_as_it_was_written(tmp_path):
    tokenizer = SHAPES["ASCII"].model(tmp_path).tokenizer
    assert shown_and_kept(tokenizer, "<think>Hm</think> Hello!") == ("<think>Hm</think> Hello!",) * 2


@pytest.mark.slow
def test_harmony(llama_cpp, tmp_path):
    tokenizer = real_tokenizer(template_paths(llama_cpp)["openai-gpt-oss-120b"], tmp_path)
    written = "<|channel|>analysis<|message|>Hm, a greeting.<|end|><|start|>assistant<|channel|>final<|message|>Hello!"
    assert shown_and_kept(tokenizer, written) == (TAGGED, "Hello!")
    stops = {tokenizer.added_tokens[token] for token in tokenizer.stop_ids}
    assert "<|return|>" in stops and "<|end|>" not in stops
