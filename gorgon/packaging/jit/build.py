"""Compiles and converts a model on its first load, and finds the results in the cache on later ones."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.convert import convert
from gorgon.checkpoints.drafters.vocabulary import rows_before_cut
from gorgon.checkpoints.embedders import library_config, runtime_folder, tasks_of, write_embedder
from gorgon.compiler.backends import find_backend, find_target
from gorgon.compiler.models import check_family
from gorgon.compiler.request import QUANTIZATIONS, LibraryRequest
from gorgon.compiler.worker import compile_library
from gorgon.errors import GorgonError
from gorgon.formats.backends import Target
from gorgon.formats.bundle import no_compiler
from gorgon.formats.kv import KV_CACHES
from gorgon.formats.manifest import WEIGHT_FILES, Manifest
from gorgon.formats.recipes import Origin
from gorgon.packaging.jit.calibrations import find_calibration, read_importance
from gorgon.packaging.jit.choice import DrafterChoice, failure_text
from gorgon.packaging.jit.heads import SPECULATIONS, find_drafters
from gorgon.packaging.jit.notes import RETRY_SECONDS, Notes
from gorgon.packaging.jit.stale import CONVERTER_PACKAGES, drop_stale_weights, weight_tags
from gorgon.packaging.jit.ties import breaks_its_tie
from gorgon.support.checks import check_choice
from gorgon.support.files import file_sha256
from gorgon.support.progress import stage
from gorgon.support.sources import source_digest

_logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class NoRoomForDrafter(GorgonError):
    """Memory is short for this load, which says nothing of the next."""


def text_digests(checkpoint: Checkpoint) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in checkpoint.text_files().items()}


def write_text_files(checkpoint: Checkpoint, folder: Path) -> None:
    for name, content in checkpoint.text_files().items():
        (folder / name).write_bytes(content)
    write_embedder(checkpoint, folder)


def _check_compiler(model: str | os.PathLike[str]) -> None:
    from importlib.metadata import PackageNotFoundError, version  # slow to import, and a bundle does not need it

    try:
        version("apache-tvm")
    except PackageNotFoundError as error:
        raise no_compiler(model) from error


def check_tools(model: str | os.PathLike[str], cache: Cache, target: Target) -> None:
    """Where compiling is certain, names a missing tool before anything is downloaded."""
    if cache.must_build("library"):
        _check_compiler(model)
        find_backend(target.backend).check_tools(target)


def check_settings(quantization: str, speculation: str, kv_cache: str) -> None:
    check_choice("quantization", quantization, ("auto", *QUANTIZATIONS))
    check_choice("speculation", speculation, SPECULATIONS)
    check_choice("kv_cache", kv_cache, KV_CACHES)


def obtain_library(name: str, request: LibraryRequest, cache: Cache) -> Path:
    """Returns the cache entry that holds the library and its manifest."""
    details = [request.weights_label, *request.target.variants, *([request.drafter.kind] if request.drafter else [])]
    label = f"{name} ({', '.join(details)})"

    def build(folder: Path) -> None:
        with stage(f"Compiling {label}") as report:
            compile_library(request, folder, report)

    return cache.obtain("library", request.cache_key(), label, build)


@dataclass(frozen=True)
class ModelBuild:
    """A model's checkpoints, and the library that they need."""

    checkpoints: dict[Origin, Checkpoint]
    request: LibraryRequest
    drafter: DrafterChoice | None = None
    other_drafters: Iterator[DrafterChoice] = field(default_factory=lambda: iter(()))  # for `attempt` to fall back on
    notes: Notes = field(default_factory=Notes)

    @classmethod
    def make(
        cls,
        model: str | os.PathLike[str],
        quantization: str = "auto",
        speculation: str = "auto",
        draft: str | os.PathLike[str] | None = None,
        target: Target | None = None,
        weights: bool = True,
        cache: Cache | None = None,
        adapter: str | os.PathLike[str] | None = None,
        kv_cache: str = "auto",
    ) -> "ModelBuild":
        """Opens the checkpoints. By default the library is for this machine's CPU.

        With a `cache`, a drafter that has failed lately is not tried again.
        """
        check_settings(quantization, speculation, kv_cache)
        _check_compiler(model)
        main = Checkpoint.open(model, weights=False, adapter=adapter)
        check_family(main.config, main.name)
        if weights:
            main.check_text()
        keeps_formats = quantization == "auto" and main.stored_as is not None
        if weights or keeps_formats:  # only the weights' files tell each matrix's format
            main = Checkpoint.open(model, adapter=adapter)
            main.shapes  # noqa: B018 - checks the files before any time is spent on compiling
        if weights:
            runtime_folder(main)  # an embedder's modules are checked before that too
        if quantization == "auto":
            quantization = main.default_quantization
        untied: tuple[Origin, ...] = ("target",) if "generate" in tasks_of(main) and breaks_its_tie(main) else ()
        request = LibraryRequest(
            library_config(main), quantization, target or find_target("host"), untied=untied, kv_cache=kv_cache
        )
        if keeps_formats:
            request = replace(request, stored_formats=main.formats, stored_as=main.stored_as)
        notes = Notes(cache)
        return cls({"target": main}, request, None, find_drafters(main, speculation, draft, notes), notes)._with_next()

    def attempt(self, work: Callable[["ModelBuild"], _Result]) -> _Result:
        """Returns `work(self)`. If that fails with a drafter that nobody asked for, it tries the next, or none."""
        if not (self.drafter and self.drafter.optional):
            return work(self)
        checkpoint = self.drafter.checkpoint
        key = {"failed": self.request.cache_key(), "stamp": checkpoint.has_weights and checkpoint.stamp()}
        if self.notes.read(key):
            _logger.info("leaving out %s, which failed lately", self.drafter.name)
            return self._with_next().attempt(work)
        try:
            return work(self)
        except Exception as error:
            failure = error
        # If the fault was the model's, it comes up again here, before the drafter is blamed for it.
        result = self._with_next().attempt(work)
        _logger.warning("leaving out %s: %s", self.drafter.name, failure_text(failure))
        if not isinstance(failure, NoRoomForDrafter):
            self.notes.write(key, f"{self.drafter.name} failed with {self.name}", RETRY_SECONDS)
        return result

    def _with_next(self) -> "ModelBuild":
        """Returns the build with the next best drafter, or with none if none is left."""
        return self.with_drafter(next(self.other_drafters, None))

    def with_drafter(self, drafter: DrafterChoice | None) -> "ModelBuild":
        checkpoints: dict[Origin, Checkpoint] = {"target": self.checkpoints["target"]}
        untied: list[Origin] = ["target"] if "target" in self.request.untied else []
        if drafter:
            checkpoints["draft"] = drafter.checkpoint
            if drafter.shape.kind == "model" and breaks_its_tie(drafter.checkpoint):
                untied.append("draft")
        request = replace(self.request, drafter=drafter.shape if drafter else None, untied=tuple(untied))
        return replace(self, checkpoints=checkpoints, request=request, drafter=drafter)

    @property
    def name(self) -> str:
        return self.checkpoints["target"].name

    @property
    def drafter_name(self) -> str:
        return self.drafter.name if self.drafter else ""

    def library(self, cache: Cache) -> Path:
        return obtain_library(self.name, self.request, cache)

    def text(self, cache: Cache) -> Path:
        """Returns the folder of the tokenizer, the chat template, the generation defaults and any embedder."""
        return runtime_folder(self.checkpoints["target"])

    def weights(self, cache: Cache, manifest: Manifest, file: Origin) -> Path:
        """Returns the converted weights of the model or of its drafter."""
        recipes = [recipe for recipe in manifest.recipes if recipe.file == file]
        used = [self.checkpoints["target"], *([self.checkpoints["draft"]] if file == "draft" else [])]
        calibration = find_calibration(used[0], manifest, file)
        key = {
            "calibration": calibration and file_sha256(calibration),
            "recipes": repr(recipes),
            "stamps": [checkpoint.stamp() for checkpoint in used],
            "vocabulary": (used[-1].config.get("gorgon") or {}).get("token_map"),
            "tokenizer": rows_before_cut(recipes) and file_sha256(used[0].vocabulary_file),
            "converter": source_digest(*CONVERTER_PACKAGES),
        }
        label = f"{used[-1].name} ({manifest.quantization}{', calibrated' if calibration else ''})"

        def build(folder: Path) -> None:
            with stage(f"Converting {label}") as report:
                importance = read_importance(calibration, manifest)
                convert(recipes, self.checkpoints, folder / WEIGHT_FILES[file], report, importance)

        is_new = not cache.path("weights", key).exists()
        tags = weight_tags(used)
        folder = cache.obtain("weights", key, label, build, tags)
        if is_new:
            drop_stale_weights(cache, used[-1].name, tags)
        return folder / WEIGHT_FILES[file]
