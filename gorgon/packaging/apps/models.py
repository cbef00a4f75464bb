"""One entry of a package config: fetched, compiled and written as a bundle."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from gorgon.cache import Cache
from gorgon.checkpoints.embedders import tasks_of
from gorgon.compiler.backends.cpu.platforms import Platform
from gorgon.formats.bundle import CHECKSUMS_FILE, checksums, weight_origins
from gorgon.formats.embedder import check_task
from gorgon.formats.manifest import LIBRARY_FILE, WEIGHT_FILES, Manifest
from gorgon.formats.state import LEARNING
from gorgon.packaging.apps.config import ModelEntry, PackageConfig
from gorgon.packaging.apps.entries import CheckedEntry
from gorgon.packaging.apps.libraries import AppLibrary
from gorgon.packaging.bundle import seal
from gorgon.packaging.jit.build import ModelBuild, write_text_files
from gorgon.packaging.jit.warming import warmed_for_app


@dataclass(frozen=True)
class BuiltModel:
    library: AppLibrary
    manifest: Manifest
    weights: dict[str, Path]  # in the JIT cache, by their names in a bundle


@dataclass(frozen=True)
class PlannedModel:
    config: PackageConfig
    index: int
    plan: ModelBuild
    text_table: Path

    @classmethod
    def fetch(cls, checked: CheckedEntry, platforms: tuple[Platform, ...]) -> "PlannedModel":
        """Downloads the weights, and chooses the drafter."""
        config = checked.config
        entry = checked.entry
        with config.blaming(checked.keys):
            plan = ModelBuild.make(
                config.model_name(entry.model),
                entry.quantization,
                entry.speculation,
                config.draft(entry.draft),
                platforms[0].target,
                adapter=entry.adapter and config.model_name(entry.adapter),
                kv_cache=entry.kv_cache,
            )
            # Only the weights tell for certain whether an embedder has an output layer.
            check_task(plan.name, tasks_of(plan.checkpoints["target"]), "generate")
        plan = replace(plan, request=checked.limit(plan.request))
        if entry.model_lib in config.libraries:
            plan, _ = plan.attempt(lambda build: (build, _prebuilt(config, entry, build, platforms)))
        return cls(config, checked.index, plan, checked.text_table)

    @property
    def entry(self) -> ModelEntry:
        return self.config.models[self.index]

    def build(self, platforms: tuple[Platform, ...], cache: Cache) -> BuiltModel:
        keys = ("model_list", self.index)

        def build_with(plan: ModelBuild) -> BuiltModel:
            prebuilt = _prebuilt(self.config, self.entry, plan, platforms)
            with self.config.blaming(keys):
                library = prebuilt or AppLibrary.compile(plan, platforms, cache)
                manifest = library.manifest(self.config.device)
            manifest = replace(manifest, model=self.entry.model_id, drafter_name=plan.drafter_name)
            with self.config.blaming(keys):
                weights = {WEIGHT_FILES[file]: plan.weights(cache, manifest, file) for file in weight_origins(manifest)}
            return BuiltModel(library, manifest, weights)

        return self.plan.attempt(build_with)

    def write_bundle(self, built: BuiltModel, folder: Path, cache: Cache) -> Manifest:
        files = dict(built.weights)
        files[self.text_table.name] = self.text_table
        if LEARNING in built.manifest.capabilities and (learned := warmed_for_app(self.plan, cache)):
            files[learned.name] = learned
        for platform, code in built.library.folders.items():
            if platform.linked:
                files[LIBRARY_FILE] = code / LIBRARY_FILE
        folder.mkdir(parents=True)
        for name, source in files.items():
            shutil.copyfile(source, folder / name)
        write_text_files(self.plan.checkpoints["target"], folder)
        manifest = seal(folder, built.manifest)
        (folder / CHECKSUMS_FILE).write_bytes(checksums(folder, manifest))
        return manifest


def _prebuilt(
    config: PackageConfig, entry: ModelEntry, plan: ModelBuild, platforms: tuple[Platform, ...]
) -> AppLibrary | None:
    """Returns the library that was built earlier, if the config names one."""
    if entry.model_lib not in config.libraries:
        return None
    with config.blaming(("model_lib_path_for_prepare_libs", entry.model_lib)):
        return AppLibrary.open(config.path(config.libraries[entry.model_lib]), plan.request, platforms)
