"""A long response is never built whole: its lists are computed as they are read, and it is encoded in pieces."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pydantic_core

_BATCH = 32  # items of a lazy list that are encoded in one call, which holds the GIL

_Item = TypeVar("_Item")


class LazyList(Sequence[_Item]):
    """The list of `convert(item)` for each of the items. Nothing is kept, so each reading computes it again."""

    __slots__ = ("_convert", "_items")

    def __init__(self, convert: Callable[[Any], _Item], items: Sequence[Any]) -> None:
        self._convert = convert
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[_Item]:
        return map(self._convert, self._items)

    def __getitem__(self, index: Any) -> Any:
        selected = self._items[index]
        return LazyList(self._convert, selected) if isinstance(index, slice) else self._convert(selected)


def to_json(value: Any) -> bytes:
    """Encodes a value that may hold lazy lists."""
    return pydantic_core.to_json(value, fallback=list)


def json_pieces(value: Any) -> Iterator[bytes]:
    """Yields `to_json(value)` in pieces. Dicts, iterators and lazy lists are split, and anything else is one piece."""
    if isinstance(value, dict):
        yield b"{"
        for number, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (_separator(number), to_json(key))
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for number, item in enumerate(value):
            yield _separator(number)
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, LazyList):
        yield b"["
        for start in range(0, len(value), _BATCH):
            yield _separator(start) + to_json(value[start : start + _BATCH])[1:-1]
        yield b"]"
    else:
        yield to_json(value)


def _separator(position: int) -> bytes:
    return b"," if position else b""
