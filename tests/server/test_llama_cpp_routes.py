"""Fill-in-the-middle, and the routes of the tokenizer and the template, which transformers checks."""

import json
from types import SimpleNamespace

import pytest
import torch
from tokenizers import AddedToken, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from gorgon.checkpoints.hub import locate
from gorgon.protocol.fill_in import ContextFile, FillIn
from gorgon.protocol.llama_cpp.text import tokenize
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.protocol.scripted import tool
from tests.support import tiny
from tests.support.server import serving, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

HOLE = {"input_prefix": "def add(a, b):\n    ", "input_suffix": "\n\nadd(1, 2)"}
HOLE_PROMPT = "<|fim_prefix|>def add(a, b):\n    <|fim_suffix|>\n\nadd(1, 2)<|fim_middle|>"


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def infill(server, **fields):
    """Returns the response, once a stream has given the same text."""
    whole = post(server, "/infill", **HOLE | fields)
    events = server.http.post("/infill", json=HOLE | fields | {"stream": True}).text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events if event]
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1]["stop_type"] == whole["stop_type"]
    return whole


@pytest.fixture(scope="module")
def reference(scripted_folder):
    return AutoTokenizer.from_pretrained(scripted_folder)


@pytest.fixture
def engine_with(tiny_folder, tmp_path):
    """Gives a stand-in for an engine whose tokenizer adds BOS and EOS and has more tokens, and its reference."""

    def make(*tokens):
        reference = AutoTokenizer.from_pretrained(tiny_folder)
        reference.add_tokens([AddedToken(text, special=True) for text in tokens], special_tokens=True)
        around = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", tiny.EOS)])
        reference.backend_tokenizer.post_processor = around
        reference.save_pretrained(tmp_path)
        return SimpleNamespace(tokenizer=Tokenizer(tmp_path), context_window_size=512), reference

    return make


def test_a_suffix_makes_a_completion_fill_the_middle(scripted):
    scripted.script.say("return a + b<|file_sep|>other.py")
    fields = {"model": "any", "prompt": HOLE["input_prefix"], "suffix": HOLE["input_suffix"]}
    [choice] = scripted.client.completions.create(**fields).choices
    assert (choice.text, choice.finish_reason) == ("return a + b", "stop")
    assert scripted.script.prompts == [HOLE_PROMPT]


def test_infill_lays_out_other_files_and_reports_how_it_ended(scripted):
    scripted.script.say(" a + b  # sum")
    whole = infill(scripted, prompt="return", input_extra=[{"filename": "a.py", "text": "A = 1\n", "time": 7}])
    assert scripted.script.prompts[0] == f"<|file_sep|>a.py\nA = 1\n<|file_sep|>file\n{HOLE_PROMPT}return"
    assert (whole["content"], whole["stop_type"], whole["truncated"]) == (" a + b  # sum", "eos", False)
    stopped = infill(scripted, stop=["  #"])
    assert (stopped["content"], stopped["stop_type"], stopped["stopping_word"]) == (" a + b", "word", "  #")
    cut = infill(scripted, n_predict=2, return_tokens=True)
    assert (cut["content"], cut["stop_type"], len(cut["tokens"])) == (" a", "limit", 2)


def test_an_editors_request_is_served(scripted):
    scripted.script.say("c = a\n\n    return c\n  add(3, 4)")
    fields = {"n_predict": 128, "top_k": 40, "samplers": ["top_k", "top_p", "infill"], "cache_prompt": True}
    fields |= {"t_max_prompt_ms": 500, "t_max_predict_ms": 0, "n_indent": 4}
    whole = infill(scripted, **fields)
    assert (whole["content"], whole["stop_type"]) == ("c = a\n\n    return c\n  ", "limit")
    assert infill(scripted, t_max_predict_ms=1e-9)["content"] == "c = a\n"
    chosen = post(scripted, "/infill", **HOLE, response_fields=["content", "timings/predicted_n", "unknown"])
    assert list(chosen) == ["content", "timings/predicted_n"]
    scripted.wait_until_idle()


def test_infill_without_an_answer_fills_the_cache(scripted):
    scripted.script.say("Unwanted")
    extra = [{"text": "Some code. " * 20}]
    assert post(scripted, "/infill", **HOLE, input_extra=extra, n_predict=0)["content"] == ""
    assert post(scripted, "/infill", **HOLE, input_extra=extra)["tokens_cached"] >= 192


def test_the_first_files_give_way_to_the_context(scripted):
    scripted.script.say("x")
    files = [{"filename": f"{name}.py", "text": name * size} for name, size in (("a", 99000), ("b", 33000), ("c", 9))]
    assert post(scripted, "/infill", **HOLE, input_extra=files)["truncated"]
    assert scripted.script.prompts[0].startswith("<|file_sep|>c.py")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), "<s>x\n\n<fim_prefix>A<fim_suffix>Z<fim_middle>M"),
        (("[PREFIX]", "[SUFFIX]"), "<s>[SUFFIX]Z[PREFIX]x\n\nAM"),
        (
            ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"),
            "<s><|repo_name|>project\n<|file_sep|>x.py\nx<|file_sep|>file\n<|fim_prefix|>A<|fim_suffix|>Z<|fim_middle|>M",
        ),
    ],
)
def test_each_familys_layout(engine_with, tokens, expected):
    engine, reference = engine_with(*tokens)
    fill_in = FillIn(engine, "suffix")
    assert fill_in.prompt("A", "Z", "M", [ContextFile("x.py", "x")]) == reference.encode(
        expected, add_special_tokens=False
    )
    assert len(fill_in.prompt(tokens[1], "")) == len(fill_in.prompt("", "")) + len(tokens[1])


def test_tokenize_and_detokenize(scripted, reference):
    text = "<s>Héllo <think>"
    ids = reference.encode(text)
    assert post(scripted, "/tokenize", content=text) == {"tokens": ids, "count": len(ids), "max_model_len": 32768}
    assert post(scripted, "/detokenize", tokens=ids) == {"content": text, "prompt": text}
    assert post(scripted, "/tokenize", content="<s>", parse_special=False)["count"] == 3
    pieces = post(scripted, "/tokenize", prompt=text, with_pieces=True)["tokens"]
    assert [each["id"] for each in pieces] == ids
    assert [each["piece"] for each in pieces[:4]] == ["<s>", "H", [0xC3], [0xA9]]
    assert post(scripted, "/tokenize", content="")["tokens"] == []


def test_special_tokens_are_added_as_each_server_does(engine_with):
    engine, reference = engine_with()
    for fields, added in (
        ({"content": "Hi"}, False),
        ({"content": "Hi", "add_special": True}, True),
        ({"prompt": "Hi"}, True),
        ({"prompt": "Hi", "add_special_tokens": False}, False),
    ):
        assert tokenize(engine, fields, {})["tokens"] == reference.encode("Hi", add_special_tokens=added)


def test_apply_template_gives_the_prompt_that_a_chat_is_answered_from(scripted, reference):
    chat = {"messages": user("Is </s> a token?"), "tools": [tool("get", key={"type": "string"})]}
    chat["tools"][0]["function"] = {"name": "get", "description": "Gets"} | chat["tools"][0]["function"]
    expected = reference.apply_chat_template(
        chat["messages"], tools=chat["tools"], add_generation_prompt=True, tokenize=False
    )
    assert post(scripted, "/apply-template", **chat) == {"prompt": expected}
    scripted.script.say("Yes")
    usage = post(scripted, "/v1/chat/completions", **chat)["usage"]
    assert post(scripted, "/tokenize", **chat, add_special_tokens=False)["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/infill", HOLE, "no fill-in tokens"),
        ("/infill", {"input_prefix": ""}, "input_suffix is missing"),
        ("/infill", HOLE | {"n": 2}, "n is not supported"),
        ("/tokenize", {}, "content is missing"),
        ("/tokenize", {"content": "x" * 3_000_000}, "the context holds 512"),
        ("/detokenize", {"tokens": [3, tiny.TOKENS]}, "tokens[1] is no token"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0] is no token"),
        ("/apply-template", {"messages": []}, "messages"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_refused_by_name(server, path, body, named):
    response = server.http.post(path, json=body)
    assert response.status_code == 400 and named in response.json()["error"]["message"]
    assert post(server, "/tokenize", content="Hi")["count"] == 2


def test_these_routes_need_the_key(guarded):
    for path in ("/infill", "/tokenize", "/detokenize", "/apply-template"):
        assert guarded.http.post(path, json={}, headers={"authorization": ""}).status_code == 401


@pytest.mark.slow
def test_granite_fills_in_as_under_transformers():
    """This checkpoint has the tokens, but rewrites the whole function, so only a reference can say what is right."""
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prefix = "def add(a, b):\n    total = "
    suffix = "\n    return total\n"
    with serving(name, "--temperature", 0) as server:
        filled = post(server, "/infill", input_prefix=prefix, input_suffix=suffix, n_predict=16, return_tokens=True)
    folder = locate(name)
    prompt = AutoTokenizer.from_pretrained(folder).encode(f"<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    [expected] = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False).tolist()
    assert (filled["tokens_evaluated"], prompt + filled["tokens"]) == (len(prompt), expected)
