"""Bundles: folders that hold all that a model needs to run, and can be moved."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from gorgon.compiler.checkpoint import Checkpoint
from gorgon.compiler.convert import convert
from gorgon.compiler.request import config_digest
from gorgon.compiler.worker import compile_library
from gorgon.errors import GorgonError
from gorgon.files import TEXT_FILES, expand_home, one_line
from gorgon.manifest import LIBRARY_FILE, MANIFEST_FILE, WEIGHT_FILES, Manifest
from gorgon.packaging.cache import file_sha256
from gorgon.packaging.heads import find_drafter
from gorgon.packaging.jit import Plan, write_text_files
from gorgon.progress import stage
from gorgon.recipes import Origin


def is_bundle(model: str | os.PathLike[str]) -> bool:
    folder = expand_home(model)
    has_manifest = os.path.exists(folder / MANIFEST_FILE)  # noqa: PTH110 - this never raises, whatever the name
    return has_manifest and any((folder / name).exists() for name in (LIBRARY_FILE, WEIGHT_FILES["target"]))


def weight_origins(manifest: Manifest) -> tuple[Origin, ...]:
    return ("target", "draft") if manifest.drafter else ("target",)


def open_bundle(folder: Path) -> Manifest:
    """Checks every file's hash but the weights', whose layout is checked as they are mapped."""
    manifest = Manifest.read(folder)
    if WEIGHT_FILES["target"] not in manifest.files:
        raise GorgonError(f"{folder} holds a library without weights; add them with `gorgon convert MODEL -o {folder}`")
    _check_files(folder, manifest)
    return manifest


def write_bundle(plan: Plan, output: Path, library_only: bool = False) -> None:
    with _replacing(output) as folder:
        with stage(f"Compiling {plan.name}") as report:
            compile_library(plan.request, folder, report)
        manifest = Manifest.read(folder)
        if not library_only:
            _add_weights(folder, manifest, plan.checkpoints)
        _seal(folder, replace(manifest, model=plan.name))


def complete_bundle(model: str, output: Path, draft: str | None = None) -> None:
    """Adds a model's weights and tokenizer to a library that was compiled from its config."""
    manifest, target = Manifest.read(output), Checkpoint.open(model)
    _check_files(output, manifest, only=LIBRARY_FILE)
    if config_digest(target.config) != manifest.config_digest:
        raise GorgonError(
            f"{output} was compiled for {manifest.model}, whose config differs from that of {target.name}"
        )
    checkpoints: dict[Origin, Checkpoint] = {"target": target}
    if drafter := find_drafter(target, manifest.drafter.speculation if manifest.drafter else "off", draft):
        checkpoints["draft"], shape = drafter
        if config_digest(asdict(shape)) != manifest.drafter_digest:
            raise GorgonError(f"{output} was compiled for other heads than {drafter[0].name}; name them with --draft")
    with _replacing(output) as folder:
        shutil.copyfile(output / LIBRARY_FILE, folder / LIBRARY_FILE)
        _add_weights(folder, manifest, checkpoints)
        _seal(folder, replace(manifest, model=target.name))


def _check_files(folder: Path, manifest: Manifest, only: str | None = None) -> None:
    for name, digest in manifest.files.items():
        path = folder / name
        if only in (None, name) and not (
            path.is_file() and (name in WEIGHT_FILES.values() or file_sha256(path) == digest)
        ):
            raise GorgonError(f"{path} is missing or damaged; copy the bundle again, or rerun `gorgon compile`")


def _add_weights(folder: Path, manifest: Manifest, checkpoints: dict[Origin, Checkpoint]) -> None:
    for origin in weight_origins(manifest):
        recipes = [recipe for recipe in manifest.recipes if recipe.file == origin]
        with stage(f"Converting {checkpoints[origin].name}") as report:
            convert(recipes, checkpoints, folder / WEIGHT_FILES[origin], report)
    write_text_files(checkpoints["target"], folder)


def _seal(folder: Path, manifest: Manifest) -> None:
    files = {path.name: file_sha256(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST_FILE}
    replace(manifest, files=files).write(folder)


@contextmanager
def _replacing(output: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `output` once it is complete."""
    output = expand_home(output).resolve()
    try:
        own = {MANIFEST_FILE, LIBRARY_FILE, *WEIGHT_FILES.values(), *TEXT_FILES} if is_bundle(output) else set()
        if output.exists() and (foreign := sorted({path.name for path in output.iterdir()} - own)):
            raise GorgonError(f"{output} holds {foreign[0]}, which is not part of a bundle; choose an empty folder")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
            fresh = Path(scratch) / "new"
            fresh.mkdir()
            yield fresh
            if output.exists():
                output.rename(Path(scratch) / "old")
            fresh.rename(output)
    except OSError as error:
        raise GorgonError(
            f"cannot write {output}: {one_line(error)}; free some space or choose another folder"
        ) from error
