"""The body of /v1/models, which has the fields of both OpenAI's clients and Anthropic's."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from gorgon.protocol.exchange import Json
from gorgon.server.served import ServedModel

# What a request gets if neither the server nor the checkpoint says otherwise.
_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "max_tokens": None,
}


def model_list(entries: list[Json]) -> Json:
    page = {"has_more": False, "first_id": entries[0]["id"], "last_id": entries[-1]["id"]}
    return {"object": "list", "data": entries} | page


def model_entry(model: ServedModel, created: int, request_defaults: Mapping[str, Any]) -> Json:
    """The context, the defaults and whether it sees images are known from the model's first load on."""
    entry = {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "gorgon",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "loaded": model.loaded,
        "tasks": list(model.tasks),
    }
    if model.generation_defaults is None:
        return entry
    if "generate" not in model.tasks:
        return entry | {"max_model_len": model.context}
    defaults = {**_NEUTRAL, **model.generation_defaults, **request_defaults}
    shown = {option: defaults[option] for option in _NEUTRAL if defaults[option] is not None}
    return entry | {"max_model_len": model.context, "defaults": shown, "sees_images": model.sees_images}
