"""A request together with all that it refers to in the store."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from gorgon.errors import PromptTooLong
from gorgon.protocol.chat import prompt_length
from gorgon.protocol.exchange import EngineInterface, Json
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.request import ChatRequest
from gorgon.protocol.responses.items import AnyItem, Item, LoadedTools, Reference
from gorgon.protocol.responses.messages import chat_messages, is_unreadable
from gorgon.protocol.responses.objects import new_id
from gorgon.protocol.responses.requests import ResponseRequest
from gorgon.protocol.responses.store import NotStored, ResponseStore, Turn, image_size
from gorgon.protocol.responses.tools import Toolbox

MAX_RECALLED_BYTES = 4 << 20  # or a small request could refer to a large item thousands of times
MAX_RECALLED_IMAGE_BYTES = 32 << 20  # beside those, in base64

_ITEM: TypeAdapter[Item] = TypeAdapter(AnyItem)
_ANSWER_SHARE = 4  # truncation frees at most one part in so many of the context for the answer


class Conversation:
    def __init__(self, request: ResponseRequest, store: ResponseStore) -> None:
        self._request = request
        self._store = store
        self._recalled_bytes = 0
        self._recalled_image_bytes = 0
        self._previous = None
        if request.previous_response_id:
            self._previous = store.get(request.previous_response_id, "previous_response_id").turn
            self._recall(self._previous.chain_size, self._previous.chain_image_size, "previous_response_id")
        history = self._previous.conversation() if self._previous else {}
        new = [self._resolved(item, f"input[{index}]") for index, item in enumerate(request.input)]
        self.unreadable_ids = [item.id or "" for item in new if is_unreadable(item)]
        self._inputs = _serialised(new, taken=history) if request.store else {}
        self._items = [_ITEM.validate_json(item) for item in history.values()] + new
        loaded = [tool for item in self._items if isinstance(item, LoadedTools) for tool in item.tools]
        self.toolbox = Toolbox(request.tools, loaded)

    def inner(self, engine: EngineInterface, defaults: Mapping[str, Any]) -> ChatRequest:
        request = self._request
        chat = request.inner(chat_messages(request.instructions, self._items), self.toolbox)
        return _truncated(engine, chat, defaults) if request.truncation == "auto" else chat

    def turn(self, output: Iterable[Json]) -> Turn:
        """Returns the turn that ends with these output items."""
        return Turn(self._previous, self._inputs, _serialised(map(_ITEM.validate_python, output), taken={}))

    def _resolved(self, item: Item, path: str) -> Item:
        """Returns the stored item for a reference, or for a thought that was sent back without its text."""
        is_reference = isinstance(item, Reference)
        if item.id is None or not (is_reference or is_unreadable(item)):
            return item
        if stored := self._store.item(item.id):
            self._recall(len(stored), image_size(stored), path)
            return _ITEM.validate_json(stored)
        if is_reference:
            raise NotStored(path, "Item", item.id)
        return item

    def _recall(self, size: int, of_images: int, param: str) -> None:
        self._recalled_bytes += size - of_images
        self._recalled_image_bytes += of_images
        for kind, recalled, most in (
            ("items", self._recalled_bytes, MAX_RECALLED_BYTES),
            ("images", self._recalled_image_bytes, MAX_RECALLED_IMAGE_BYTES),
        ):
            if recalled > most:
                cause = f"the request refers to over {most >> 20} MiB of stored {kind}"
                raise InvalidField(param, f"{cause}; send only the latest turns, as input")


def count_input_tokens(store: ResponseStore, engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> Json:
    chat = Conversation(ResponseRequest.parse(fields), store).inner(engine, defaults)
    return {"object": "response.input_tokens", "input_tokens": prompt_length(engine, chat, defaults)}


def _serialised(items: Iterable[Item], taken: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the items as JSON by id. One whose id is missing or taken gets another, since lists are paged by id."""
    serialised: dict[str, bytes] = {}
    for item in items:
        is_free = item.id not in serialised and item.id not in taken
        item_id = item.id if item.id and is_free else new_id(item.id_prefix)
        serialised[item_id] = item.model_copy(update={"id": item_id}).model_dump_json(exclude_none=True).encode()
    return serialised


def _truncated(engine: EngineInterface, chat: ChatRequest, defaults: Mapping[str, Any]) -> ChatRequest:
    """Drops the fewest old turns that leave room for the answer. System messages and the last question stay."""
    context = engine.context_window_size
    max_tokens = {**defaults, **chat.options}.get("max_tokens") or context
    room = context - min(max_tokens, context // _ANSWER_SHARE)

    def starting_at(start: int) -> ChatRequest:
        standing = [message for message in chat.messages[:start] if message.role in ("system", "developer")]
        return replace(chat, messages=[*standing, *chat.messages[start:]])

    def fits(start: int) -> bool:
        try:
            return prompt_length(engine, starting_at(start), defaults) <= room
        except PromptTooLong:
            return False

    questions = [index for index, message in enumerate(chat.messages) if message.role == "user"]
    if not questions or fits(0):
        return chat
    return starting_at(questions[bisect_left(questions, True, hi=len(questions) - 1, key=fits)])
