"""A packaged model's code for each of a device's platforms: compiled through the JIT cache, or built earlier."""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from gorgon.cache import Cache
from gorgon.compiler.backends.cpu.platforms import PLATFORMS, Platform
from gorgon.compiler.request import LibraryRequest, config_digest, drafter_digests
from gorgon.errors import GorgonError
from gorgon.formats.manifest import LIBRARY_FILE, MANIFEST_FILE, Manifest
from gorgon.packaging.jit.build import ModelBuild
from gorgon.support.files import file_sha256


@dataclass(frozen=True)
class AppLibrary:
    name: str
    folders: dict[Platform, Path]  # each has a manifest, and model.so or an object per variant

    @classmethod
    def compile(cls, plan: ModelBuild, platforms: tuple[Platform, ...], cache: Cache) -> "AppLibrary":
        request = plan.request
        # The prefix is all that ties a bundle to code inside an app, so it changes with whatever shapes that code.
        shape = {key: value for key, value in request.cache_key().items() if key != "target"}
        digest = hashlib.sha256(json.dumps(shape, sort_keys=True).encode()).hexdigest()[:12]
        name = f"{request.config['model_type']}_{request.quantization}_{digest}"
        folders = {}
        for platform in platforms:
            prefix = request.symbol_prefix if platform.linked else name
            targeted = replace(request, target=platform.target, symbol_prefix=prefix)
            folders[platform] = replace(plan, request=targeted).library(cache)
        return cls(name, folders)

    @classmethod
    def open(cls, path: Path, request: LibraryRequest, platforms: tuple[Platform, ...]) -> "AppLibrary":
        """A library that was built earlier. It must be the one that `request` describes."""
        root = library_folder(path)
        folders = {each: root / each.name if (root / each.name).is_dir() else root for each in platforms}
        prefixes = {_checked(folder, request, platform).symbol_prefix for platform, folder in folders.items()}
        if len(prefixes) > 1:
            raise GorgonError(f"the folders in {path} come from different builds; copy them again, all from one")
        return cls(prefixes.pop(), folders)

    def objects(self, platform: Platform) -> dict[Path, list[str]]:
        """Each object file, with the symbols that it defines."""
        folder = self.folders[platform]
        manifest = Manifest.read(folder)
        return {
            folder / platform.object_file(variant.isa): [
                manifest.symbol(variant.isa, name) for name in manifest.entries
            ]
            for variant in manifest.variants
        }

    def manifest(self, device: str) -> Manifest:
        """One for all the platforms, whose code reads the same tensors."""
        manifests = [Manifest.read(folder) for folder in self.folders.values()]
        variants = dict.fromkeys(variant for manifest in manifests for variant in manifest.variants)
        roomiest = max(manifests, key=lambda manifest: [t.shape for t in manifest.tensors if t.role == "arena"])
        if len({tuple(spec for spec in manifest.tensors if spec.role != "arena") for manifest in manifests}) > 1:
            raise GorgonError(f"the platforms of {self.name} need different tensors; compile them all again")
        return replace(roomiest, variants=tuple(variants), platform=device)


def library_folder(path: Path) -> Path:
    """Returns the folder of a library that Gorgon built earlier, and refuses any other path."""
    if not os.path.lexists(path):
        raise GorgonError(f"{path} is missing; correct the path")
    root = path.parent if path.name == LIBRARY_FILE else path
    if not (root / MANIFEST_FILE).is_file() and not any(root.glob(f"*/{MANIFEST_FILE}")):
        raise GorgonError(
            f"{path} was not built by Gorgon, and MLC's own libraries need TVM's runtime, a GPU and another "
            "weight layout; remove this entry, and the model is compiled here"
        )
    return root


def _checked(folder: Path, request: LibraryRequest, platform: Platform) -> Manifest:
    cure = "build it again, or remove this entry, and the model is compiled here"
    if not (folder / MANIFEST_FILE).is_file():
        raise GorgonError(f"{folder} has no code for {platform.name}; {cure}")
    manifest = Manifest.read(folder)
    built_for = PLATFORMS.get(manifest.platform)
    limits = manifest.limits
    chunk_rows = limits.chunk_rows or limits.rows
    runnable = {variant.isa for variant in manifest.variants} <= {*platform.isas, "portable"}
    mismatches = {
        f"the platform {manifest.platform}": not (built_for and built_for.triple == platform.triple and runnable),
        "a model with another config": manifest.config_digest != config_digest(request.config),
        f"the quantization {manifest.quantization}": manifest.quantization != request.weights_label,
        f"the K/V format {manifest.kv_format}": manifest.kv_format != request.kv_format.name,
        "another drafter": manifest.drafter_digest not in drafter_digests(request.drafter),
        f"a context of {limits.context}": request.context not in (None, limits.context),
        f"chunks of {chunk_rows} tokens": chunk_rows > request.rows,
        f"batches of {limits.sequences}": limits.sequences > request.sequences,
    }
    for what, differs in mismatches.items():
        if differs:
            raise GorgonError(f"{folder} was built for {what}; {cure}")
    objects = [platform.object_file(variant.isa) for variant in manifest.variants]
    for name in [LIBRARY_FILE] if platform.linked else objects:
        path = folder / name
        if not path.is_file() or manifest.files.get(name) not in (None, file_sha256(path)):
            raise GorgonError(f"{path} is missing or damaged; {cure}")
    return manifest
