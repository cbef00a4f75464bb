"""Writes bundles: folders that hold all that a model needs to run, and can be moved."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from gorgon.cache import Cache, JitPolicy
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.convert import convert
from gorgon.checkpoints.embedders import library_config
from gorgon.compiler.backends import find_backend
from gorgon.compiler.request import config_digest, drafter_digests
from gorgon.compiler.worker import compile_library
from gorgon.errors import DiskFull, GorgonError
from gorgon.formats.backends import BACKENDS
from gorgon.formats.bundle import check_files, files_in, is_bundle, weight_origins
from gorgon.formats.embedder import EMBEDDER_FILE, stored_tasks
from gorgon.formats.images import IMAGE_SETTINGS_FILE
from gorgon.formats.learned import LEARNED_FILE
from gorgon.formats.manifest import MANIFEST_FILE, WEIGHT_FILES, Manifest
from gorgon.formats.recipes import Origin
from gorgon.formats.verified import RECORD_NAME
from gorgon.packaging.folders import replacing
from gorgon.packaging.jit.build import ModelBuild, write_text_files
from gorgon.packaging.jit.calibrations import find_calibration, read_importance
from gorgon.packaging.jit.choice import DrafterChoice
from gorgon.packaging.jit.heads import find_drafters
from gorgon.packaging.jit.notes import Notes
from gorgon.packaging.jit.vision import convert_vision, optional_tower
from gorgon.packaging.jit.warming import warm_bundle
from gorgon.runtime.config import NO_DRAFT, check_draft
from gorgon.support.files import TEXT_FILES, file_sha256
from gorgon.support.full_disk import reporting_full_disk
from gorgon.support.progress import stage

_logger = logging.getLogger(__name__)
_LIBRARIES = tuple(BACKENDS.values())


def write_bundle(plan: ModelBuild, output: Path, library_only: bool = False, dump_folder: Path | None = None) -> None:
    def write(build: ModelBuild) -> Manifest:
        for path in folder.iterdir():  # of an attempt with another drafter
            path.unlink()
        with stage(f"Compiling {build.name}") as report:
            compile_library(build.request, folder, report, dump_folder)
        manifest = Manifest.read(folder)
        if not library_only:
            _add_weights(folder, manifest, build.checkpoints)
        return replace(manifest, model=build.name, drafter_name=build.drafter_name)

    with replacing(output, _check_replaceable) as folder:
        manifest = plan.attempt(write)
        if not (library_only or plan.request.calibrating):
            warm_bundle(files_in(folder, manifest))
        seal(folder, manifest)


def complete_bundle(model: str, output: Path, draft: str | None = None, adapter: str | None = None) -> None:
    """Adds a model's weights and tokenizer to a library that was compiled from its config."""
    manifest = Manifest.read(output)
    target = Checkpoint.open(model, adapter=adapter)
    check_files(output, manifest, {manifest.library_file})
    if manifest.config_digest not in map(config_digest, (target.config, library_config(target))):
        raise GorgonError(
            f"{output} was compiled for {manifest.model}, whose config differs from that of {target.name}"
        )
    checkpoints: dict[Origin, Checkpoint] = {"target": target}
    if manifest.drafter:
        drafter = _compiled_drafter(output, manifest, manifest.drafter.speculation, target, draft)
        checkpoints["draft"] = drafter.checkpoint
        manifest = replace(manifest, drafter_name=drafter.name)
    else:
        check_draft("off", draft)
    manifest = replace(manifest, model=target.name, files={})
    with replacing(output, _check_replaceable) as folder:
        shutil.copyfile(output / manifest.library_file, folder / manifest.library_file)
        _add_weights(folder, manifest, checkpoints)
        warm_bundle(files_in(folder, manifest))
        seal(folder, manifest)


def _compiled_drafter(
    output: Path, manifest: Manifest, speculation: str, target: Checkpoint, draft: str | None
) -> DrafterChoice:
    """Returns the best drafter of the shape that the library was compiled for."""
    if draft == NO_DRAFT:
        raise GorgonError(f"{output} was compiled with a drafter; compile it again with --draft {NO_DRAFT}")
    others = []
    for drafter in find_drafters(target, speculation, draft, Notes()):
        if manifest.drafter_digest in drafter_digests(drafter.shape):
            return drafter
        others.append(drafter.name)
    raise GorgonError(f"{output} was compiled for other heads than {others[0]}; name them with --draft")


def seal(folder: Path, manifest: Manifest) -> Manifest:
    """Writes the manifest, with the hash of each file that the folder holds."""
    files = {path.name: file_sha256(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST_FILE}
    sealed = replace(manifest, files=files)
    sealed.write(folder)
    return sealed


def _add_weights(folder: Path, manifest: Manifest, checkpoints: dict[Origin, Checkpoint]) -> None:
    for origin in weight_origins(manifest):
        recipes = [recipe for recipe in manifest.recipes if recipe.file == origin]
        importance = read_importance(find_calibration(checkpoints["target"], manifest, origin), manifest)
        with stage(f"Converting {checkpoints[origin].name}") as report:
            convert(recipes, checkpoints, folder / WEIGHT_FILES[origin], report, importance)
    if manifest.sees_images:
        with optional_tower(checkpoints["target"].name):
            convert_vision(checkpoints["target"], manifest, folder / WEIGHT_FILES["vision"])
    write_text_files(checkpoints["target"], folder)
    if find_backend(manifest.backend).embeddable and "generate" in stored_tasks(folder):
        _add_text_table(folder, checkpoints["target"])


def _add_text_table(folder: Path, target: Checkpoint) -> None:
    """Only the embedded runtime needs it, so a bundle without it is still of use."""
    from gorgon.packaging.apps.text_export import export_text  # not needed to load a bundle
    from gorgon.packaging.apps.text_table import cached_text_table

    try:
        if (cache := Cache()).policy is JitPolicy.ON:
            table = cached_text_table(target, cache)
            shutil.copyfile(table, folder / table.name)
        else:
            with reporting_full_disk(folder, "give -o"):
                export_text(folder, folder)
    except DiskFull:
        raise
    except GorgonError as error:
        _logger.warning("this bundle runs in Python, but not in the embedded runtime: %s", error)


def _check_replaceable(output: Path) -> None:
    from gorgon.packaging.apps.text_export import TEXT_TABLE

    texts = {*TEXT_FILES, IMAGE_SETTINGS_FILE, EMBEDDER_FILE}
    parts = {MANIFEST_FILE, *_LIBRARIES, TEXT_TABLE, LEARNED_FILE, *WEIGHT_FILES.values(), *texts}
    own = parts if is_bundle(output) else set()
    names = {path.name for path in output.iterdir() if not RECORD_NAME.fullmatch(path.name)}
    if foreign := sorted(names - own):
        raise GorgonError(f"{output} holds {foreign[0]}, which is not part of a bundle; choose an empty folder")
