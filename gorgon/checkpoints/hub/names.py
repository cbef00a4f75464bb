"""The ways to name a model on the Hugging Face Hub: `org/repo`, with `@revision` and `:TAG`, or an address."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from gorgon.errors import GorgonError
from gorgon.support.files import expand_home, one_line

MAIN = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")

_SITE = re.compile(r"hf://(models/(?=[^/]+/[^/]))?|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_TAG = r"(:(?P<tag>[^:@]+))?"
# Only a slash ends the revision in an address, so there a branch's own slashes are percent-encoded.
_ADDRESSED_REVISION = r"(?P<revision>refs/pr/\d+|[^/:@]+)"
_IDS = (
    re.compile(rf"{_REPO}(@(?P<revision>[^:@]+))?{_TAG}", re.ASCII),
    re.compile(rf"{_REPO}{_TAG}@(?P<revision>[^:@]+)", re.ASCII),
)
_ADDRESSES = (
    re.compile(rf"{_REPO}/(tree|blob|resolve|raw|commit)/{_ADDRESSED_REVISION}(/(?P<path>.+))?", re.ASCII),
    re.compile(rf"{_REPO}(@{_ADDRESSED_REVISION})?/(?P<path>(?<!@refs/)[^:@]+)", re.ASCII),
    *_IDS,
)
_OTHER_REPOSITORIES = ("datasets", "spaces")
# These would lead out of the repository's folder in the cache.
_UNSAFE = re.compile(r"(^|/)\.{0,2}(/|$)|[\\:\x00-\x1f]")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str = MAIN
    tag: str | None = None  # picks a GGUF file
    path: str = ""  # of a file or a folder in the repository

    def __str__(self) -> str:
        """Returns the shortest name that parses back to this one."""
        revision = quote(self.revision, safe="") if self.path else self.revision
        name = self.repo if self.revision == MAIN else f"{self.repo}@{revision}"
        if self.path:
            return f"hf://{name}/{self.path}"
        return f"{name}:{self.tag}" if self.tag else name


def parse_name(text: str) -> HubName | None:
    """Returns what the text names on the Hub, or None if it has no such form."""
    patterns: tuple[re.Pattern[str], ...] = _IDS
    if site := _SITE.match(text):
        patterns = _ADDRESSES
        text = re.split(r"[?#]", text[site.end() :])[0].rstrip("/")
    match = next(filter(None, (pattern.fullmatch(text) for pattern in patterns)), None)
    if match is None:
        return None
    parts = {part: unquote(value) if site else value for part, value in match.groupdict().items() if value}
    repo = parts["repo"]
    if "--" in repo or ".." in repo or any(_UNSAFE.search(value) for value in parts.values()):
        return None
    if site and repo.split("/")[0] in _OTHER_REPOSITORIES:
        return None
    return HubName(**parts)


def hub_name(model: str | os.PathLike[str]) -> HubName | None:
    """Returns what `model` names on the Hub, or None if it is the path of a file or a folder."""
    text = os.fspath(model)
    if text and "://" not in text:
        try:
            if expand_home(text).exists():
                return None
        except OSError as error:
            raise GorgonError(f"cannot open {one_line(text)!r}: {one_line(error)}; check the path") from error
    if name := parse_name(text):
        return name
    raise GorgonError(
        f"{text!r} is neither a folder, a file nor a model on the Hugging Face Hub "
        "(org/name, org/name:TAG, org/name@revision or its address); check the spelling"
    )


def hub_id(model: str | os.PathLike[str]) -> str | None:
    """Returns the `org/name` that `model` lies in, or None if it is a path."""
    name = hub_name(model)
    return name.repo if name else None
