"""Joins the headers of a model's files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gguf import Keys

from gorgon.checkpoints.gguf.header import Header, damaged, quoted, read_header
from gorgon.errors import GorgonError


def read_shards(paths: Sequence[Path], read: Callable[[Path], Header] = read_header) -> Header:
    """Returns the first file's header, which has the model's metadata, with the tensors of all the files."""
    first = read(paths[0])
    _check_place(first, 0, len(paths))
    tensors = dict(first.tensors)
    total = _split_number(first, Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, 0)
    for index, path in enumerate(paths[1:], start=1):
        shard = read(path)
        _check_place(shard, index, len(paths))
        if tensors.keys() & shard.tensors or _split_number(shard, Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, 0) != total:
            raise GorgonError(f"{path} does not belong with {first.path.name}; download all the shards again")
        tensors.update(shard.tensors)
    if len(paths) > 1 and len(tensors) != total:
        raise GorgonError(
            f"{first.path} and its other shards hold {len(tensors):,} tensors of {total:,}; download them all again"
        )
    return replace(first, tensors=tensors)


def _check_place(shard: Header, index: int, count: int) -> None:
    own_index = _split_number(shard, Keys.Split.LLM_KV_SPLIT_NO, 0)
    own_count = _split_number(shard, Keys.Split.LLM_KV_SPLIT_COUNT, 1) or 1  # merging shards leaves a count of 0
    if (own_index, own_count) != (index, count):
        ending = f"-{own_index + 1:05}-of-{own_count:05}.gguf"
        raise GorgonError(
            f"{shard.path} is shard {own_index + 1} of {own_count}, and its name does not say so; "
            f"end its name with {ending}, and keep all the shards in one folder"
        )


def _split_number(shard: Header, key: str, default: int) -> int:
    value = shard.metadata.get(key, default)
    if type(value) is not int or value < 0:
        raise damaged(shard.path, f"{key} is {quoted(value)}")
    return value
