"""One entry of a package config: checked without compiling anything, then written as a bundle."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import text_config
from gorgon.compiler.backends.cpu.platforms import Platform
from gorgon.compiler.request import MAX_SEQUENCES, LibraryRequest
from gorgon.errors import GorgonError
from gorgon.formats.bundle import is_bundle, weight_origins
from gorgon.formats.manifest import LIBRARY_FILE, MANIFEST_FILE, WEIGHT_FILES, Manifest
from gorgon.formats.state import LEARNING
from gorgon.packaging.apps.config import ModelEntry, PackageConfig
from gorgon.packaging.apps.config_places import Keys
from gorgon.packaging.apps.libraries import AppLibrary
from gorgon.packaging.apps.text_table import cached_text_table
from gorgon.packaging.bundle import seal
from gorgon.packaging.jit.build import ModelBuild, write_text_files
from gorgon.packaging.jit.warming import warmed_for_app
from gorgon.support.files import file_sha256

CHECKSUMS_FILE = "SHA256SUMS"
_FEWEST_ROWS = 64  # the largest draft tree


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
    def check(cls, config: PackageConfig, index: int, platforms: tuple[Platform, ...], cache: Cache) -> "PlannedModel":
        entry = config.models[index]
        keys = ("model_list", index)
        name = config.model_name(entry.model)
        with _blaming(config, keys):
            if is_bundle(name):
                raise GorgonError(f"{name} is a compiled bundle; give the checkpoint that it was made from")
            draft = config.draft(entry.draft)
            adapter = entry.adapter and config.model_name(entry.adapter)
            plan = ModelBuild.make(
                name,
                entry.quantization,
                entry.speculation,
                draft,
                platforms[0].target,
                adapter=adapter,
                kv_cache=entry.kv_cache,
            )
        plan = replace(plan, request=_overridden(config, index, plan.request))
        if entry.model_lib in config.libraries:
            plan, _ = plan.attempt(lambda build: (build, _prebuilt(config, entry, build, platforms)))
        with _blaming(config, keys):
            return cls(config, index, plan, cached_text_table(plan.checkpoints["target"], cache))

    @property
    def entry(self) -> ModelEntry:
        return self.config.models[self.index]

    def build(self, platforms: tuple[Platform, ...], cache: Cache) -> BuiltModel:
        keys = ("model_list", self.index)

        def build_with(plan: ModelBuild) -> BuiltModel:
            prebuilt = _prebuilt(self.config, self.entry, plan, platforms)
            with _blaming(self.config, keys):
                library = prebuilt or AppLibrary.compile(plan, platforms, cache)
                manifest = library.manifest(self.config.device)
            _check_context(self.config, self.index, manifest.limits.context)
            manifest = replace(manifest, model=self.entry.model_id, drafter_name=plan.drafter_name)
            with _blaming(self.config, keys):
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
        # Tells an app which files to download, in a form that needs no JSON parser.
        digests = {**manifest.files, MANIFEST_FILE: file_sha256(folder / MANIFEST_FILE)}
        lines = [f"{digest}  {name}\n" for name, digest in digests.items()]
        (folder / CHECKSUMS_FILE).write_bytes("".join(lines).encode())
        return manifest


def _prebuilt(
    config: PackageConfig, entry: ModelEntry, plan: ModelBuild, platforms: tuple[Platform, ...]
) -> AppLibrary | None:
    """Returns the library that was built earlier, if the config names one."""
    if entry.model_lib not in config.libraries:
        return None
    with _blaming(config, ("model_lib_path_for_prepare_libs", entry.model_lib)):
        return AppLibrary.open(config.path(config.libraries[entry.model_lib]), plan.request, platforms)


@contextmanager
def _blaming(config: PackageConfig, keys: Keys) -> Iterator[None]:
    """Makes an error point at these keys of the config."""
    try:
        yield
    except GorgonError as error:
        raise config.places.error(keys, f"cannot be packaged: {error}") from error


def _overridden(config: PackageConfig, index: int, request: LibraryRequest) -> LibraryRequest:
    """Returns the request with the entry's `overrides` applied. Those that would change the answers are refused."""
    overrides = config.models[index].overrides
    model = text_config(request.config)
    window = model.get("sliding_window") if model.get("use_sliding_window", True) else None
    if overrides.sliding_window_size not in (None, window):
        raise config.places.error(
            ("model_list", index, "overrides", "sliding_window_size"),
            f"is {overrides.sliding_window_size} where the model has {window or 'no window'}, which would change its "
            "answers; to save memory, give context_window_size instead",
        )
    # YaRN stretches the declared context, by as much as only the compiler works out.
    stretched = "yarn" in str([model.get("rope_scaling"), model.get("rope_parameters")])
    if isinstance(declared := model.get("max_position_embeddings"), int) and not stretched:
        _check_context(config, index, declared)
    return replace(
        request,
        context=overrides.context_window_size,
        max_rows=min(max(overrides.prefill_chunk_size or request.rows, _FEWEST_ROWS), request.rows),
        sequences=min(overrides.max_batch_size or MAX_SEQUENCES, MAX_SEQUENCES),
    )


def _check_context(config: PackageConfig, index: int, longest: int) -> None:
    if (wanted := config.models[index].overrides.context_window_size or 0) > longest:
        keys = ("model_list", index, "overrides", "context_window_size")
        raise config.places.error(keys, f"is {wanted}, but the model has {longest}; ask for no more")
