"""/tokenize, /detokenize and /apply-template, with llama-server's fields and vLLM's."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field, StrictBool, StrictInt, StrictStr

from gorgon.protocol.chat import chat_prompt
from gorgon.protocol.exchange import EngineInterface, Json, refuse_if_hopeless
from gorgon.protocol.fields import Fields, InvalidField, request_object
from gorgon.protocol.openai.chat_request import ChatCompletionRequest
from gorgon.protocol.tokens import token_spelling
from gorgon.runtime.text.chat_prompt import ChatPrompt
from gorgon.runtime.text.tokenizer import Tokenizer

_CHAT_IGNORES = ("with_pieces", "add_special", "add_special_tokens")  # a template adds its own special tokens


class _Pieces(Fields):
    with_pieces: StrictBool = False


class _TokenizeRequest(_Pieces):
    model_config = ConfigDict(extra="forbid")

    model: StrictStr | None = None
    content: StrictStr = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: StrictBool | None = Field(None, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: StrictBool = True


class _DetokenizeRequest(Fields):
    model_config = ConfigDict(extra="forbid")

    model: StrictStr | None = None
    tokens: list[StrictInt]


def tokenize(engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> Json:
    tokenizer = engine.tokenizer
    if request_object(fields).get("messages") is None:
        ids = _text_ids(engine, fields)
    else:
        prompt = _chat(engine, {name: value for name, value in fields.items() if name not in _CHAT_IGNORES}, defaults)
        refuse_if_hopeless(engine, prompt.text)
        ids = prompt.tokens
    tokens: list[Any] = ids
    if _Pieces.parse(fields).with_pieces:
        pieces = {token: {"id": token, "piece": _piece(tokenizer, token)} for token in set(ids)}
        tokens = [pieces[token] for token in ids]
    return {"tokens": tokens, "count": len(ids), "max_model_len": engine.context_window_size}


def detokenize(engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> Json:
    tokenizer = engine.tokenizer
    tokens = _DetokenizeRequest.parse(fields).tokens
    refuse_if_hopeless(engine, tokens)
    for index, token in enumerate(tokens):
        if not 0 <= token < tokenizer.size:
            path = f"tokens[{index}]"
            raise InvalidField(path, f"{path} is no token; give ids from 0 to {tokenizer.size - 1}")
    spelled = b"".join(token_spelling(tokenizer, token, first=index == 0) for index, token in enumerate(tokens))
    text = spelled.decode("utf-8", "replace")
    return {"content": text, "prompt": text}


def apply_template(engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> Json:
    return {"prompt": engine.tokenizer.unmasked(_chat(engine, fields, defaults).text)}


def _chat(engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> ChatPrompt:
    return chat_prompt(engine.tokenizer, ChatCompletionRequest.parse(fields).inner(), defaults)


def _text_ids(engine: EngineInterface, fields: Mapping[str, Any]) -> list[int]:
    request = _TokenizeRequest.parse(fields)
    tokenizer = engine.tokenizer
    refuse_if_hopeless(engine, request.content)
    ids = tokenizer.encode_rendered(request.content if request.parse_special else tokenizer.untrusted(request.content))
    # The default is each server's own: vLLM, whose text is a `prompt`, adds them, and llama-server does not.
    adds_special = fields.get("content") is None if request.add_special is None else request.add_special
    opening, closing = tokenizer.enclosing_ids if adds_special else ((), ())
    return [*opening, *ids, *closing]


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    """Returns a token's text, or its bytes if they are only part of a character."""
    spelling = token_spelling(tokenizer, token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
