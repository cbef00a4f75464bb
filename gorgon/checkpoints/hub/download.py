"""Asks the Hub, through huggingface_hub, and downloads only the files that Gorgon reads."""

import glob
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from gorgon.checkpoints.hub.failures import explaining
from gorgon.checkpoints.hub.folders import CONFIG_FILES, SAFETENSORS_INDEX, choose_weights, listed_shards, small_files
from gorgon.checkpoints.hub.gguf_files import shard_names
from gorgon.checkpoints.hub.names import COMMIT, MAIN, HubName
from gorgon.checkpoints.hub.snapshots import Contents, cache_folder
from gorgon.errors import GorgonError
from gorgon.support.progress import stage

_LISTING_TIMEOUT_S = 10
_SIZING_TIMEOUT_S = 3  # shorter, since a model loads well without the files that are only being considered
_REPORTED_BYTES = 20_000_000  # smaller files come too quickly to be worth a line
_STREAM_BUFFER_BYTES = 1 << 20

# Is given the paths of a GGUF model's files in the repository before they are downloaded, and may refuse them.
GgufCheck: TypeAlias = Callable[[Contents, list[str]], None]


def is_offline() -> bool:
    """Returns whether the user has turned the Hub off, by huggingface_hub's rules."""
    setting = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return setting.upper() in ("1", "ON", "YES", "TRUE")


def safetensors_bytes(repo: str) -> int:
    """Asks the Hub how large a repository's weights are. Pickled weights are refused."""
    import huggingface_hub

    with explaining(HubName(repo)):
        info = huggingface_hub.HfApi().model_info(repo, timeout=_SIZING_TIMEOUT_S)
        names = [file.rfilename for file in info.siblings or ()]
        main = choose_weights(names) or ""
        # The index is not downloaded yet, so any safetensors file may be one of its shards.
        files = [name for name in names if name.endswith(".safetensors") and main in (name, SAFETENSORS_INDEX)]
        urls = [huggingface_hub.hf_hub_url(repo, name, revision=info.sha) for name in files]
        sizes = [huggingface_hub.get_hf_file_metadata(url, timeout=_SIZING_TIMEOUT_S).size or 0 for url in urls]
    if not (sizes and all(sizes)):
        raise GorgonError(f"{repo} has no safetensors weights of a known size; choose another repository")
    return sum(sizes)


def newest_contents(name: HubName) -> Contents:
    """Asks the Hub what the name stands for today."""
    import huggingface_hub

    with explaining(name):
        revision = None if name.revision == MAIN else name.revision
        info = huggingface_hub.HfApi().model_info(name.repo, revision=revision, timeout=_LISTING_TIMEOUT_S)
    if not COMMIT.fullmatch(info.sha or ""):
        raise GorgonError(f"the Hugging Face Hub names no commit for {name}; check that the repository has files")
    return Contents(name, info.sha or "", {file.rfilename for file in info.siblings or ()})


def download(contents: Contents, weights: bool, check_gguf: GgufCheck | None = None) -> None:
    """Fetches the files, and then moves the revision to their commit. A GGUF file comes whole, whatever `weights`."""
    import huggingface_hub

    name = contents.name
    with explaining(name):
        fetched = (
            _fetch_gguf(contents, contents.gguf, check_gguf) if contents.gguf else _fetch_folder(contents, weights)
        )
        # This call records the branch's commit and the repository's listing, from which the next start knows that
        # nothing is missing. It comes last, so that an interrupted download leaves an earlier snapshot in use.
        huggingface_hub.snapshot_download(
            name.repo,
            revision=name.revision,
            allow_patterns=glob.escape(fetched),
            cache_dir=cache_folder(),
            tqdm_class=_bar_class(lambda done, total: None),
        )


def fetch_file(contents: Contents, file: str) -> None:
    """Downloads one more file of the same commit, by its path in the repository."""
    with explaining(contents.name):
        _fetch(contents, file, prefix="")


@contextmanager
def streaming(contents: Contents, file: str) -> Iterator[tuple[io.BufferedReader, int]]:
    """Yields a file of the repository as it arrives, and its size. What is not read is not downloaded."""
    import huggingface_hub

    repo = contents.name.repo
    url = huggingface_hub.hf_hub_url(repo, file, revision=contents.commit)
    size = huggingface_hub.get_hf_file_metadata(url).size or 0
    # Not by ranges: a mirror that ignores those would send the whole file into memory.
    files = huggingface_hub.HfFileSystem(skip_instance_cache=True)
    with files.open(f"{repo}/{file}", revision=contents.commit, block_size=0) as stream:
        yield io.BufferedReader(stream, _STREAM_BUFFER_BYTES), size


def _fetch_gguf(contents: Contents, file: str, check: GgufCheck | None) -> str:
    """Returns the path of one of the fetched files."""
    shards = [shard.removeprefix(contents.prefix) for shard in shard_names(file)]
    _require(contents, shards, f"{file} is one of {len(shards)} shards")
    if check:
        check(contents, shard_names(file))
    for shard in shards:
        _fetch(contents, shard)
    return file


def _fetch_folder(contents: Contents, weights: bool) -> str:
    """Returns the path of one of the fetched files."""
    if contents.names.isdisjoint(CONFIG_FILES):
        raise GorgonError(f"{contents.name} has no config.json and no GGUF files; choose another repository")
    main = choose_weights(contents.names)
    if weights and main is None:
        raise GorgonError(f"{contents.name} has no safetensors, GGUF or PyTorch weights; choose another repository")
    small = small_files(contents.names)
    for file in small:
        _fetch(contents, file)
    if weights and main is not None:
        shards = listed_shards(_fetch(contents, main))
        _require(contents, shards, f"{main} lists it")
        for shard in shards:
            _fetch(contents, shard)
    return contents.prefix + small[0]


def _require(contents: Contents, files: list[str], reason: str) -> None:
    for file in files:
        if file not in contents.names:
            raise GorgonError(f"{contents.name} lacks {file}, though {reason}; choose another repository")


def _fetch(contents: Contents, file: str, prefix: str | None = None) -> Path:
    """`file` lies in the model's folder, unless `prefix` names another."""
    import huggingface_hub

    repo = contents.name.repo
    name = (contents.prefix if prefix is None else prefix) + file
    with _reporting(f"{file} of {repo}") as bar_class:
        path = huggingface_hub.hf_hub_download(
            repo, name, revision=contents.commit, cache_dir=cache_folder(), tqdm_class=bar_class
        )
    return Path(path)


@contextmanager
def _reporting(title: str) -> Iterator[Any]:
    """Yields the class of a download's bar. huggingface_hub draws its own on a terminal, and nothing elsewhere."""
    if sys.stderr and sys.stderr.isatty():
        yield None
        return
    with ExitStack() as stack:
        advance = None

        def report(done: float, total: float) -> None:
            nonlocal advance
            if total >= _REPORTED_BYTES:
                advance = advance or stack.enter_context(stage(f"Downloading {title} ({total / 1e6:.0f} MB)"))
                advance(min(done / total, 1.0))

        yield _bar_class(report)


def _bar_class(report: Callable[[float, float], None]) -> Any:
    """Returns a tqdm class that draws nothing, and reports the bytes that are written and their total."""
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": True})
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            report(self.n, self.total or 0)

        # With these two, a Xet download makes no second bar for the bytes on the wire.
        def update_transfer(self, n: float | None = 1) -> None:
            pass

        def set_transfer_postfix_str(self, text: str, refresh: bool = False) -> None:
            pass

    return Bar
