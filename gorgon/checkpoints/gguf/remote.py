"""Judges a GGUF on the Hub by its header, so that a refused one costs no large download."""

from pathlib import Path

from gorgon.checkpoints.gguf.families import known_architecture
from gorgon.checkpoints.gguf.header import Header, parse_header
from gorgon.checkpoints.gguf.shards import read_shards
from gorgon.checkpoints.gguf.tokenizer import text_files
from gorgon.checkpoints.hub.download import streaming
from gorgon.checkpoints.hub.snapshots import Contents


def check_remote(contents: Contents, shards: list[str]) -> None:
    """Refuses a damaged header, and an architecture, a tensor type or a tokenizer that is not known."""
    files = {Path(contents.name.repo, shard): shard for shard in shards}

    def read(path: Path) -> Header:
        with streaming(contents, files[path]) as (stream, size):
            return parse_header(path, stream, size)

    header = read_shards(list(files), read)
    known_architecture(header)
    text_files(header.metadata, header.path)
