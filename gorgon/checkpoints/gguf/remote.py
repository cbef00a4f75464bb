"""Judges a GGUF on the Hub by its header, so that a refused one costs no large download."""

from pathlib import Path
from typing import Any

from gorgon.checkpoints.gguf.families import ARCHITECTURES, known_architecture
from gorgon.checkpoints.gguf.header import Header, parse_header
from gorgon.checkpoints.gguf.shards import read_shards
from gorgon.checkpoints.gguf.tokenizer import chat_templates, text_files
from gorgon.checkpoints.gguf.tokenizer.fields import Fields
from gorgon.checkpoints.hub.download import streaming
from gorgon.checkpoints.hub.failures import explaining
from gorgon.checkpoints.hub.gguf_files import shard_names
from gorgon.checkpoints.hub.snapshots import Contents


def check_remote(contents: Contents, shards: list[str]) -> None:
    """Refuses a damaged header, and an architecture, a tensor type or a tokenizer that is not known."""
    header = _read_model_header(contents, shards)
    text_files(header.metadata, header.path)


def check_remote_model(contents: Contents) -> dict[str, Any]:
    """Does as `check_remote`, outside a download. Returns the keys of its config that tell what the model is for."""
    header = _read_model_header(contents, _shards(contents))
    text_files(header.metadata, header.path)
    architecture = known_architecture(header)
    translation = ARCHITECTURES[architecture](header, architecture)
    translation.pooling()
    return translation.config


def has_remote_template(contents: Contents) -> bool:
    header = _read_model_header(contents, _shards(contents))
    return bool(chat_templates(Fields(header.metadata, header.path)))


def remote_header(contents: Contents, file: str) -> Header:
    """Reads the header of the file with that path in the repository."""
    with explaining(contents.name), streaming(contents, file) as (stream, size):
        return parse_header(Path(contents.name.repo, file), stream, size)


def _shards(contents: Contents) -> list[str]:
    assert contents.gguf
    return shard_names(contents.gguf)


def _read_model_header(contents: Contents, shards: list[str]) -> Header:
    files = {Path(contents.name.repo, shard): shard for shard in shards}
    header = read_shards(list(files), lambda path: remote_header(contents, files[path]))
    known_architecture(header)
    return header
