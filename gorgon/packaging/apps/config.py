"""mlc-package-config.json: MLC LLM's format, with more devices and a few more keys."""

import difflib
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from gorgon.compiler.request import QUANTIZATIONS
from gorgon.errors import DiskFull, GorgonError
from gorgon.formats.kv import KV_CACHES
from gorgon.packaging.apps.config_places import Keys, Places, spell
from gorgon.packaging.jit.heads import SPECULATIONS
from gorgon.runtime.config import NO_DRAFT
from gorgon.support.files import expand_home, one_line, read_json

CONFIG_VERSION = 1
APP_CONFIG_FILE = "mlc-app-config.json"
DEVICES = ("host", "linux-x86_64", "linux-aarch64", "macos", "windows", "android", "iphone", "macabi")

_HUB_URL = "https://huggingface.co/"
_FOLDER_NAME = re.compile(r"\w([\w.+ -]{0,98}[\w+-])?")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_TYPES = {"string": "text", "bool": "true or false", "int": "a whole number", "list": "a list"}


def _one_of(*choices: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"give one of {', '.join(choices)}")
        return value

    return AfterValidator(check)


def _folder_name(value: str) -> str:
    plain = _FOLDER_NAME.fullmatch(unicodedata.normalize("NFC", value))
    if not plain or _WINDOWS_DEVICE.fullmatch(value) or value.lower() == APP_CONFIG_FILE:
        raise ValueError("it names a folder on every system, so give up to 100 letters, digits and . _ + -")
    return value


def _url(value: str) -> str:
    value = re.sub(r"(?i)^hf://", _HUB_URL, value)
    if not re.fullmatch(r"https?://\S+", value):
        raise ValueError("give an address that starts with https://, http:// or HF://")
    return value


def _size(value: int) -> int | None:
    if value < -1:
        raise ValueError("give a positive number, or -1 for the model's own")
    return value if value > 0 else None


def _only(harmless: tuple[int, ...], reason: str) -> AfterValidator:
    def check(value: int) -> int:
        if value not in harmless:
            raise ValueError(f"{reason}, so remove it")
        return value

    return AfterValidator(check)


_Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
_Size = Annotated[int, AfterValidator(_size)]
_Single = Annotated[int, _only((1,), "a packaged model runs on one device")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, protected_namespaces=())


class Overrides(_Section):
    context_window_size: _Size | None = None
    prefill_chunk_size: _Size | None = None
    max_batch_size: _Size | None = None
    sliding_window_size: _Size | None = None
    attention_sink_size: _Size | None = None
    tensor_parallel_shards: _Single | None = None
    pipeline_parallel_stages: _Single | None = None


class ModelEntry(_Section):
    model: _Text
    model_id: Annotated[str, AfterValidator(_folder_name)]
    estimated_vram_bytes: Annotated[int, Field(gt=0)] | None = None
    bundle_weight: bool = False
    model_lib: _Text | None = None
    overrides: Overrides = Overrides()
    # The rest are Gorgon's own.
    quantization: Annotated[str, _one_of("auto", *QUANTIZATIONS)] = "auto"
    speculation: Annotated[str, _one_of(*SPECULATIONS)] = "auto"
    draft: _Text | None = None
    adapter: _Text | None = None
    kv_cache: Annotated[str, _one_of(*KV_CACHES)] = "auto"
    model_url: Annotated[str, AfterValidator(_url)] | None = None


class _File(_Section):
    format_version: Literal[1] = 1
    device: Annotated[str, _one_of(*DEVICES)]
    model_list: Annotated[list[ModelEntry], Field(min_length=1)]
    model_lib_path_for_prepare_libs: dict[str, _Text] = {}


@dataclass(frozen=True)
class PackageConfig:
    places: Places
    device: str
    models: list[ModelEntry]
    libraries: dict[str, str]  # by model_lib, the path of a library that was built earlier

    @classmethod
    def read(cls, path: Path) -> "PackageConfig":
        if not os.path.lexists(path):
            raise GorgonError(f"there is no {path}; run this beside one, or name it with --package-config")
        fields = read_json(path)
        places = Places(path)
        if (version := fields.get("format_version", CONFIG_VERSION)) != CONFIG_VERSION:
            problem = f"is {json.dumps(version)} and this Gorgon reads {CONFIG_VERSION}; upgrade Gorgon"
            raise places.error(("format_version",), problem)
        try:
            file = _File.model_validate(fields)
        except ValidationError as error:
            # A misspelt key also leaves the right one missing, and is the more useful of the two reports.
            first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            raise places.error(first["loc"], _problem(first)) from None
        config = cls(places, file.device, file.model_list, file.model_lib_path_for_prepare_libs)
        config._check_names()
        config._check_sinks()
        return config

    def path(self, text: str) -> Path:
        """Returns a path that the config gives. A relative one starts from the config's folder."""
        return self.places.path.parent / expand_home(text)

    def model_name(self, text: str) -> str:
        """Returns the folder or the hub id that the config's text stands for."""
        if text.lower().startswith(_HUB_URL):
            return "HF://" + text[len(_HUB_URL) :]
        return str(self.path(text)) if os.path.exists(self.path(text)) else text  # noqa: PTH110 - this never raises

    def draft(self, text: str | None) -> str | Path | None:
        """Returns the `draft` option that the config's text stands for."""
        if text is None or text == NO_DRAFT:
            return text
        name = self.model_name(text)
        return Path(name) if name == NO_DRAFT else name  # the folder ./none, whose path has lost its dot

    @contextmanager
    def blaming(self, keys: Keys) -> Iterator[None]:
        """Makes an error point at these keys of the config."""
        try:
            yield
        except DiskFull:
            raise
        except GorgonError as error:
            raise self.places.error(keys, f"cannot be packaged: {error}") from error

    def _check_sinks(self) -> None:
        """With `sliding_window_size` the context ends before any token is forgotten, so sinks change nothing."""
        for index, entry in enumerate(self.models):
            if (sinks := entry.overrides.attention_sink_size) and not entry.overrides.sliding_window_size:
                keys = ("model_list", index, "overrides", "attention_sink_size")
                raise self.places.error(keys, f"is {sinks}; attention sinks would change the answers, so remove it")

    def _check_names(self) -> None:
        seen: dict[str, Keys] = {}
        for index, entry in enumerate(self.models):
            keys: Keys = ("model_list", index, "model_id")
            # Phones and Macs take names that differ only in case or in Unicode form for the same folder.
            first = seen.setdefault(unicodedata.normalize("NFC", entry.model_id).casefold(), keys)
            if first != keys:
                raise self.places.error(keys, f"{entry.model_id!r} repeats {spell(first)}; give each model its own")
        for name in self.libraries:
            if name not in {entry.model_lib for entry in self.models}:
                keys = ("model_lib_path_for_prepare_libs", name)
                raise self.places.error(keys, "is the model_lib of no model; correct the name, or remove it")


def _problem(fault: Any) -> str:
    """Words one of pydantic's faults as the rest of a sentence that starts with the key."""
    kind = fault["type"]
    keys = fault["loc"]
    if kind == "missing":
        return "is missing; add it"
    if kind == "extra_forbidden":
        # The depth of the key tells which section holds it.
        sections: dict[int, type[_Section]] = {1: _File, 3: ModelEntry}
        known = list(sections.get(len(keys), Overrides).model_fields)
        close = difflib.get_close_matches(keys[-1], known, n=1)
        return "is not a known key; " + (f"did you mean {close[0]}?" if close else f"give {', '.join(known)}")
    found = f"is {one_line(json.dumps(fault['input'], ensure_ascii=False), 80)}"
    if kind == "value_error":
        return f"{found}; {fault['ctx']['error']}"
    if kind.endswith("_type"):
        return f"{found}; give {_TYPES.get(kind.removesuffix('_type'), 'an object')}"
    cures = {"too_short": "list at least one model", "greater_than": "give a positive number"}
    return f"{found}; {cures.get(kind, 'give a valid value')}"
