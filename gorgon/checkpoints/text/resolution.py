"""Turns a checkpoint's tokenizer files, however they were saved, into the few that the runtime reads.

transformers decides what they mean, once for each content, so that a later start need not import it.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gorgon.checkpoints.text.folders import cached_folder, read_folder
from gorgon.checkpoints.text.images import PROCESSOR_FILES, image_files
from gorgon.checkpoints.text.sources import world_vocabulary
from gorgon.checkpoints.text.world import rewrite_world
from gorgon.errors import GorgonError
from gorgon.support.files import LFS_POINTER, file_sha256, lfs_pointer, one_line, read_json, read_text, unreadable
from gorgon.support.full_disk import temporary_folder

_WORKER = "gorgon.checkpoints.text.auto_tokenizer"
# All that AutoTokenizer and the runtime read of config.json. Models that differ only elsewhere share an entry.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version", "eos_token_id")


def resolved_folder(
    name: str, paths: Mapping[str, Path], config: Mapping[str, Any], defaults: Mapping[str, bytes] | None = None
) -> Path:
    """Returns the folder for the runtime. `paths` are as from `source_paths`; `defaults` stand in for absent ones."""
    from importlib.metadata import version  # slow to import, and a bundle does not need it

    given = image_files(name, paths, config) | dict(defaults or {})
    given["config.json"] = json.dumps(_config_for_text(config)).encode()
    paths = {file: path for file, path in paths.items() if file not in ("config.json", *PROCESSOR_FILES)}
    hub_id = name if "/" in name else ""  # transformers corrects the tokenizers of some repositories by name
    key = {
        "sources": {file: _digest(path) for file, path in paths.items()},
        "given": {file: hashlib.sha256(content).hexdigest() for file, content in given.items()},
        "hub_id": hub_id,
        "versions": [version("transformers"), version("tokenizers")],
    }

    def make_files() -> dict[str, bytes]:
        sources = {**given, **{file: _clean_content(path) for file, path in paths.items()}}
        with temporary_folder("gorgon-text-") as temporary:
            folder = Path(temporary)
            for file, content in sources.items():
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(content)
            world = world_vocabulary(paths)
            if failure := rewrite_world(folder, world) if world else _rewrite(folder, hub_id):
                reason = one_line(failure.replace(f"{folder}{os.sep}", "").replace(str(folder), name)).rstrip(".")
                raise GorgonError(
                    f"cannot load the tokenizer of {name} from {', '.join(paths)}: {reason}; "
                    "download these files again, or add a tokenizer.json that transformers saved"
                )
            return read_folder(folder)

    return cached_folder(key, name, make_files)


def _config_for_text(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: config[key] for key in _CONFIG_KEYS if key in config}
    if isinstance(inner := config.get("text_config"), dict) and "eos_token_id" in inner:
        kept["text_config"] = {"eos_token_id": inner["eos_token_id"]}
    return kept


def _digest(path: Path) -> str:
    try:
        return file_sha256(path)
    except OSError as error:
        raise unreadable(path, error) from error


def _clean_content(path: Path) -> bytes:
    """Returns text as plain UTF-8, which is all that transformers reads. Its errors would not name the file."""
    if path.suffix == ".json":
        read_json(path)
    content = path.read_bytes() if path.suffix == ".model" else read_text(path).encode()
    if content.startswith(LFS_POINTER.encode()):
        raise lfs_pointer(path)
    return content


def _rewrite(folder: Path, hub_id: str) -> str | None:
    """Does what `auto_tokenizer.rewrite` does, without leaving transformers in the memory of a serving process."""
    if "transformers" in sys.modules:  # then there is no memory to save
        from gorgon.checkpoints.text.auto_tokenizer import rewrite

        return rewrite(folder, hub_id)
    # -P keeps the working folder, which may be a checkpoint's, off the import path.
    command = [sys.executable, "-P", "-m", _WORKER, str(folder), hub_id]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=environment, check=False
    )
    if result.returncode:
        last_line = one_line(result.stderr.strip().rpartition("\n")[2]) or f"status {result.returncode}"
        raise GorgonError(f"transformers stopped while reading a tokenizer: {last_line}; check the installation")
    return json.loads(result.stdout.splitlines()[-1])
