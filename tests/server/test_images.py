"""Images through each protocol's official client give the Python API's answer."""

import base64
import socket

import anthropic
import openai
import pytest

from tests.support.seeing import ANSWER_TOKENS, as_url, asking, encoded, part
from tests.support.server import user
from tests.support.vision import picture

FIRST, SECOND = (encoded(picture(60, 20, seed)) for seed in (1, 2))
HEAVY = FIRST + bytes(5_000_000)  # over --max-body, and over what stored text may be recalled
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": {}}}]}


def block(content):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(content).decode()}
    return {"type": "image", "source": source}


def input_image(content):
    return {"type": "input_image", "image_url": as_url(content), "detail": "auto"}


def chat(server, messages, **fields):
    return server.client.chat.completions.create(model="m", messages=messages, **fields)


@pytest.fixture
def messages_client(seeing_server):
    with anthropic.Anthropic(base_url=seeing_server.url, api_key="none", max_retries=0) as client:
        yield client


def test_chat_completions_tell_two_pictures_apart(seeing_server, seen):
    answers = []
    for content in (FIRST, SECOND, FIRST):
        messages = asking(part(content), {"type": "text", "text": "What?"})
        response = chat(seeing_server, messages, n=2)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat(seeing_server, messages, stream=True))
        assert {streamed, *(choice.message.content for choice in response.choices)} == {seen(messages)}
        answers.append(streamed)
    assert answers[0] == answers[2] != answers[1]
    assert response.usage.prompt_tokens_details.cached_tokens > 0
    counted = seeing_server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    assert counted == response.usage.prompt_tokens


def test_messages_take_images_from_the_user_and_from_a_tool(messages_client, seen):
    def answer(messages):
        message = messages_client.messages.create(model="m", max_tokens=ANSWER_TOKENS, messages=messages)
        counted = messages_client.messages.count_tokens(model="m", messages=messages).input_tokens
        assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens
        return message.content[0].text

    assert answer(asking(block(HEAVY), {"type": "text", "text": "What?"})) == seen(asking(part(FIRST), "What?"))
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(SECOND)]}
    expected = seen([*user(), CALL, {"role": "tool", "tool_call_id": "c", "content": [part(SECOND)]}])
    assert answer([*user(), use, *asking(result)]) == expected


def test_responses_take_images_and_recall_them(seeing_server, seen):
    responses = seeing_server.client.responses
    first = responses.create(model="m", input=asking(input_image(HEAVY), {"type": "input_text", "text": "What?"}))
    history = asking(part(FIRST), "What?")
    assert first.output_text == seen(history)
    second = responses.create(model="m", input="And?", previous_response_id=first.id)
    assert second.output_text == seen([*history, {"role": "assistant", "content": first.output_text}, *user("And?")])
    [item] = responses.input_items.list(first.id).data
    assert item.content[0].image_url == as_url(HEAVY)

    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": [input_image(SECOND)]}
    expected = seen([*user(), CALL, {"role": "tool", "tool_call_id": "c", "content": [part(SECOND)]}])
    assert responses.create(model="m", input=[*user(), call, output]).output_text == expected

    with pytest.raises(openai.BadRequestError, match="32 MiB of stored images"):
        responses.create(model="m", input=[{"type": "item_reference", "id": item.id}] * 6)


def test_no_protocol_fetches_an_address_or_reads_a_path(seeing_server, messages_client, tmp_path):
    (tmp_path / "secret.png").write_bytes(FIRST)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        for url in (address, str(tmp_path / "secret.png"), (tmp_path / "secret.png").as_uri()):
            for given in ({"type": "image_url", "image_url": {"url": url}}, {"type": "image", "path": url}):
                with pytest.raises(openai.BadRequestError, match="no data: URL"):
                    chat(seeing_server, asking(given))
            with pytest.raises(openai.BadRequestError, match="no data: URL"):
                seeing_server.client.responses.create(
                    model="m", input=asking({"type": "input_image", "image_url": url})
                )
            linked = {"type": "image", "source": {"type": "url", "url": url}}
            with pytest.raises(anthropic.BadRequestError, match="no data: URL"):
                messages_client.messages.create(model="m", max_tokens=1, messages=asking(linked))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_only_images_may_exceed_the_usual_body(seeing_server):
    for content, flag in (
        ([part(HEAVY)] * 2, "--max-image-body"),
        ([part(FIRST), "x" * 100_000], "raise --max-body"),
        (["data:" + "x" * 100_000], "raise --max-body"),
        ([{"type": "document", "source": {"type": "text", "data": "x " * 50_000}}], "raise --max-body"),
    ):
        response = seeing_server.http.post("/v1/chat/completions", json={"messages": asking(*content)})
        assert response.status_code == 413 and flag in response.json()["error"]["message"]


def test_a_damaged_image_fails_only_its_request(seeing_server, seen):
    with pytest.raises(openai.BadRequestError, match="damaged"):
        chat(seeing_server, asking(part(encoded(picture(90, 90), "JPEG")[:-900])))
    assert chat(seeing_server, asking(part(SECOND))).choices[0].message.content == seen(asking(part(SECOND)))
    seeing_server.wait_until_idle()


def test_the_list_of_models_says_which_see_images(seeing_server, server):
    assert [each.client.models.list().data[0].sees_images for each in (seeing_server, server)] == [True, False]
