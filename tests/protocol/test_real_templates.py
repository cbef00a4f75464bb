"""Each of llama.cpp's chat templates: its own text for a call passes the grammar, and is read back as that call."""

import pytest

from gorgon.protocol.tools.support import tool_support
from tests.protocol.round_trip import CALLS, assistant, check_round_trip, read, written
from tests.protocol.scripted import ScriptedModel
from tests.support.real_templates import real_tokenizer, template_paths

pytestmark = pytest.mark.slow

# These render no call, so Gorgon describes the Hermes format to their models.
WITHOUT_CALLS = {
    "HuggingFaceTB-SmolLM3-3B",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "google-gemma-2-2b-it",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}
NOT_DERIVED = {"MiniMax-M3"}  # writes arrays and objects as nested XML
ASKS_IN_WORDS = "ibm-granite-granite-3.3-2B-Instruct"


def within_turn(text):
    """Cohere's models declare the token that ends a turn, and one of their templates has a system turn around it."""
    turn = text.removeprefix("<|CHATBOT_TOKEN|>")
    return turn.partition("<|END_OF_TURN_TOKEN|>")[0].partition("<|START_OF_TURN_TOKEN|>")[0]


def test_templates_round_trip_their_own_calls(llama_cpp, tmp_path, subtests):
    described = set()
    kinds = {}
    for name, path in template_paths(llama_cpp).items():
        model = ScriptedModel.of(real_tokenizer(path, tmp_path / name))
        support = tool_support(model.tokenizer, [])
        with subtests.test(name):
            if support.writes_calls:
                kinds[name] = check_round_trip(model, within_turn)
                continue
            if name == ASKS_IN_WORDS:
                text = '<|tool_call|>[{"name": "search_more", "arguments": {}}]'
            else:
                described.add(name)
                text = '<tool_call>\n{"name": "search_more", "arguments": {}}\n</tool_call>'
            assert read(model, text)[2] == [CALLS[1]]
    assert described == WITHOUT_CALLS | NOT_DERIVED
    counts = {
        kind: sum(kind in found for found in kinds.values()) for kind in ("call", "parallel", "thought", "content")
    }
    # A template is checked only on the turns that it renders, so these floors keep checks from dropping out unseen.
    assert counts["call"] == 62 and counts["parallel"] >= 55 and counts["thought"] >= 32 and counts["content"] >= 45


def test_harmony_may_name_its_channel_first(llama_cpp, tmp_path):
    """That is how gpt-oss writes a call, though its template has the recipient first."""
    model = ScriptedModel.of(real_tokenizer(template_paths(llama_cpp)["openai-gpt-oss-120b"], tmp_path))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.search_more json<|message|>{}<|call|>"
    assert written(model, assistant([CALLS[1]])).startswith(" to=functions.search_more<|channel|>")
    assert read(model, thought + call) == ("Hm.", "", [CALLS[1]])
