"""Keeps responses in memory, within a number of bytes and a count. The least recently used go first."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gorgon.protocol.fields import InvalidField
from gorgon.protocol.request import without_images

MAX_BYTES = 64 << 20
MAX_RESPONSES = 4096
_OVERHEAD = 512  # bytes of Python objects around a stored text, counted so that tiny items cannot evade the bound


class NotStored(InvalidField):
    """`param` is the request's field that has the id, or None if the path has it."""

    def __init__(self, param: str | None, kind: str, wanted: str) -> None:
        cause = f"{kind} with id {wanted[:100]!r} not found, as it was never stored, was deleted or has been evicted"
        super().__init__(param, f"{cause}; send the whole conversation as input" if param else f"{cause}; ask anew")


def image_size(item: bytes) -> int:
    """Returns how many of a stored item's bytes are images."""
    return len(item) - len(without_images(item))


class Turn:
    """The items that one response added to a conversation, as JSON by id. Earlier turns are shared, never copied."""

    def __init__(self, previous: "Turn | None", inputs: Mapping[str, bytes], outputs: Mapping[str, bytes]) -> None:
        self.previous = previous
        self._output_ids = set(outputs)
        self.items = {**inputs, **outputs}
        self.size = _OVERHEAD + sum(_OVERHEAD + len(item_id) + len(item) for item_id, item in self.items.items())
        self.chain_size: int = self.size + (previous.chain_size if previous else 0)
        self.chain_image_size: int = sum(map(image_size, inputs.values())) + (
            previous.chain_image_size if previous else 0
        )
        self.holders = 0  # its own response while that is stored, and the held turns that follow it directly

    def chain(self) -> Iterator["Turn"]:
        """Yields this turn, and then ever earlier ones."""
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.previous

    def conversation(self) -> dict[str, bytes]:
        """Returns every item up to the end of this turn, oldest first."""
        return {item_id: item for turn in reversed(list(self.chain())) for item_id, item in turn.items.items()}

    def input_items(self) -> dict[str, bytes]:
        """Returns the conversation without this turn's output."""
        return {item_id: item for item_id, item in self.conversation().items() if item_id not in self._output_ids}


@dataclass(frozen=True)
class StoredResponse:
    body: bytes
    turn: Turn


class ResponseStore:
    """A turn outlives its own response, and goes on counting, while a stored response follows from it."""

    def __init__(self, max_bytes: int = MAX_BYTES, max_responses: int = MAX_RESPONSES) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._max_responses = max_responses
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._owners: dict[str, dict[str, None]] = {}  # by item id: the responses that have the item, oldest first
        self._lock = threading.Lock()

    def add(self, response_id: str, response: StoredResponse) -> bool:
        """Stores a response, unless its conversation alone is too large. Returns whether it did."""
        if len(response.body) + response.turn.chain_size > self._max_bytes:
            return False
        with self._lock:
            self._responses[response_id] = response
            self.size += len(response.body)
            for item_id in response.turn.items:
                self._owners.setdefault(item_id, {})[response_id] = None
            for turn in response.turn.chain():
                turn.holders += 1
                if turn.holders > 1:
                    break
                self.size += turn.size
            while self.size > self._max_bytes or len(self._responses) > self._max_responses:
                self._remove(next(iter(self._responses)))
        return True

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        with self._lock:
            if response_id not in self._responses:
                raise NotStored(param, "Previous response" if param else "Response", response_id)
            return self._use(response_id)

    def item(self, item_id: str) -> bytes | None:
        with self._lock:
            owners = self._owners.get(item_id)
            return self._use(next(iter(owners))).turn.items[item_id] if owners else None

    def delete(self, response_id: str) -> None:
        with self._lock:
            if response_id not in self._responses:
                raise NotStored(None, "Response", response_id)
            self._remove(response_id)

    def _use(self, response_id: str) -> StoredResponse:
        self._responses.move_to_end(response_id)
        return self._responses[response_id]

    def _remove(self, response_id: str) -> None:
        response = self._responses.pop(response_id)
        self.size -= len(response.body)
        for item_id in response.turn.items:
            del self._owners[item_id][response_id]
            if not self._owners[item_id]:
                del self._owners[item_id]
        for turn in response.turn.chain():
            turn.holders -= 1
            if turn.holders:
                break
            self.size -= turn.size
