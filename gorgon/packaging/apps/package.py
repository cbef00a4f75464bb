"""Turns a package config into the folder that an app is built with."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gorgon.cache import Cache
from gorgon.errors import GorgonError
from gorgon.formats.manifest import Manifest
from gorgon.formats.verified import RECORD_NAME
from gorgon.packaging.apps.config import APP_CONFIG_FILE, ModelEntry, PackageConfig
from gorgon.packaging.apps.entries import CheckedEntry
from gorgon.packaging.apps.models import PlannedModel
from gorgon.packaging.apps.platforms import find_device
from gorgon.packaging.folders import check_output, replacing
from gorgon.runtime.scheduling.memory import Footprint
from gorgon.support.files import expand_home, read_json

_RECORD_FILE = ".gorgon-package.json"
_OUTPUT_VERSION = 1
# What the steps that remain, build tools and file browsers add to a package. All of it can be made again.
_BY_PRODUCT = re.compile(
    rf"(.*/)?(\.DS_Store|Thumbs\.db|{RECORD_NAME.pattern})"
    r"|lib/[^/]+/(build|\.build|\.cxx|\.gradle|\.swiftpm)/.*"
    r"|(bin|include|lib)/(lib)?gorgon(-chat|_static)?(\.(a|dll|dll\.a|dylib|exe|h|lib))?|lib/cmake/gorgon/.*"
)


@dataclass(frozen=True)
class PackagedModel:
    entry: ModelEntry
    library: str
    manifest: Manifest
    size_bytes: int

    @property
    def memory_bytes(self) -> int:
        """Returns the memory for one conversation that fills the context."""
        footprint = Footprint.of(self.manifest)
        return footprint.weights + footprint.workspace + footprint.sequence(self.manifest.limits.context)

    def app_config(self) -> dict[str, Any]:
        entry = self.entry
        place = {"model_path": entry.model_id} if entry.bundle_weight else {}
        if entry.model_url or not entry.bundle_weight:
            place["model_url"] = entry.model_url or ""
        return {
            "model_id": entry.model_id,
            "model_lib": entry.model_lib or self.library,
            **place,
            "estimated_vram_bytes": entry.estimated_vram_bytes or self.memory_bytes,
        }


@dataclass(frozen=True)
class Package:
    device: str
    models: list[PackagedModel]
    remaining: list[str]  # what the developer has yet to do


def build_package(config_path: Path, output: Path, use_sdk: bool = True) -> Package:
    config = PackageConfig.read(expand_home(config_path))
    cache = Cache()
    output = expand_home(output)
    check_output(output, _check_ours)
    device = find_device(config.device, use_sdk)
    # Each stage covers every entry before the next begins, so that a fault in the last costs no large download.
    checked = [CheckedEntry.check(config, index, device.platforms, cache) for index in range(len(config.models))]
    for each in checked:
        each.check_drafter_weights()
    planned = [PlannedModel.fetch(each, device.platforms) for each in checked]
    with replacing(output, _check_ours) as folder:
        builds = [model.build(device.platforms, cache) for model in planned]
        distinct = {built.library.name: built.library for built in builds}
        remaining = device.write(list(distinct.values()), folder, output, cache)
        models = []
        for model, built in zip(planned, builds, strict=True):
            entry = model.entry
            place = Path("bundle" if entry.bundle_weight else "upload", entry.model_id)
            manifest = model.write_bundle(built, folder / place, cache)
            size = sum(path.stat().st_size for path in (folder / place).iterdir())
            models.append(PackagedModel(entry, built.library.name, manifest, size))
            if not entry.bundle_weight:
                where = f" at {entry.model_url}" if entry.model_url else ", give their address as model_url, and rerun"
                remaining.append(f"Host the files of {output / place}{where}")
        _write_json(folder / "bundle" / APP_CONFIG_FILE, model_list=[model.app_config() for model in models])
        _write_json(folder / _RECORD_FILE, device=config.device, files=_files(folder))
    return Package(config.device, models, remaining)


def _write_json(path: Path, **fields: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    text = json.dumps({"format_version": _OUTPUT_VERSION, **fields}, indent=2, ensure_ascii=False)
    path.write_bytes(f"{text}\n".encode())


def _files(folder: Path) -> list[str]:
    """Lists the files and links below a folder. One that cannot be listed is an error, since it might hold anything."""
    found = []
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False):
            found += [f"{entry.name}/{name}" for name in _files(Path(entry))]
        else:
            found.append(entry.name)
    return sorted(found)


def _check_ours(output: Path) -> None:
    """Refuses a folder that holds a file which is neither from an earlier run nor a by-product."""
    foreign = _files(output)
    if _RECORD_FILE in foreign:
        listed = read_json(output / _RECORD_FILE).get("files")
        ours = [_RECORD_FILE, *(listed if isinstance(listed, list) else ())]
        foreign = [name for name in foreign if name not in ours and not _BY_PRODUCT.fullmatch(name)]
    if foreign:
        raise GorgonError(
            f"{output} holds {foreign[0]}, which `gorgon package` did not write and would delete; "
            "move it, or choose another folder with -o"
        )
