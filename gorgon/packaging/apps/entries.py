"""Checks one entry of a package config as far as is possible without the model's weights."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.config_numbers import check_numbers
from gorgon.checkpoints.drafters.origin import check_format, check_tokenizer
from gorgon.checkpoints.embedders import tasks_of
from gorgon.compiler.backends.cpu.platforms import Platform
from gorgon.compiler.models import check_family
from gorgon.compiler.request import MAX_SEQUENCES, LibraryRequest
from gorgon.compiler.worker import check_model
from gorgon.errors import GorgonError
from gorgon.formats.bundle import is_bundle
from gorgon.formats.embedder import check_task
from gorgon.packaging.apps.config import ModelEntry, PackageConfig
from gorgon.packaging.apps.config_places import Keys
from gorgon.packaging.apps.libraries import library_folder
from gorgon.packaging.apps.text_table import cached_text_table
from gorgon.packaging.jit.choice import DrafterChoice
from gorgon.runtime.config import NO_DRAFT, check_draft

_logger = logging.getLogger(__name__)
_FEWEST_ROWS = 64  # the largest draft tree


@dataclass(frozen=True)
class CheckedEntry:
    config: PackageConfig
    index: int
    target: Checkpoint  # without its weights
    context: int | None  # that the overrides ask for
    text_table: Path

    @classmethod
    def check(cls, config: PackageConfig, index: int, platforms: tuple[Platform, ...], cache: Cache) -> "CheckedEntry":
        entry = config.models[index]
        keys = ("model_list", index)
        if entry.model_lib in config.libraries:
            with config.blaming(("model_lib_path_for_prepare_libs", entry.model_lib)):
                library_folder(config.path(config.libraries[entry.model_lib]))
        with config.blaming(keys):
            target = _open_target(config, entry)
            quantization = target.default_quantization if entry.quantization == "auto" else entry.quantization
            longest = check_model(LibraryRequest(target.config, quantization, platforms[0].target))
            _check_drafter_config(config, entry, target)
        context = _context(config, index, target, longest)
        with config.blaming(keys):
            return cls(config, index, target, context, cached_text_table(target, cache))

    @property
    def entry(self) -> ModelEntry:
        return self.config.models[self.index]

    @property
    def keys(self) -> Keys:
        return "model_list", self.index

    def check_drafter_weights(self) -> None:
        """Downloads the drafter that the entry names, since only its tensors tell its kind and its sizes."""
        draft = self.config.draft(self.entry.draft)
        if draft is not None and draft != NO_DRAFT:
            with self.config.blaming(self.keys):
                DrafterChoice.check(Checkpoint.open(draft), self.target, self.entry.speculation)

    def limit(self, request: LibraryRequest) -> LibraryRequest:
        """Returns the request with the entry's `overrides` applied."""
        overrides = self.entry.overrides
        return replace(
            request,
            context=self.context,
            max_rows=min(max(overrides.prefill_chunk_size or request.rows, _FEWEST_ROWS), request.rows),
            sequences=min(overrides.max_batch_size or MAX_SEQUENCES, MAX_SEQUENCES),
        )


def _open_target(config: PackageConfig, entry: ModelEntry) -> Checkpoint:
    name = config.model_name(entry.model)
    if is_bundle(name):
        raise GorgonError(f"{name} is a compiled bundle; give the checkpoint that it was made from")
    target = Checkpoint.open(name, weights=False, adapter=entry.adapter and config.model_name(entry.adapter))
    check_family(target.config, target.name)
    check_task(target.name, tasks_of(target), "generate")  # the embedded runtime does nothing else
    return target


def _check_drafter_config(config: PackageConfig, entry: ModelEntry, target: Checkpoint) -> None:
    draft = config.draft(entry.draft)
    check_draft(entry.speculation, draft)
    if draft is not None and draft != NO_DRAFT:
        drafter = Checkpoint.open(draft, weights=False)
        check_numbers(drafter.config, f"the config.json of {drafter.name}")
        check_format(drafter)
        check_tokenizer(drafter, target)


def _context(config: PackageConfig, index: int, target: Checkpoint, longest: int) -> int | None:
    """Returns the context that the overrides ask for. None of them may change an answer.

    MLC's `sliding_window_size` saves memory by forgetting all but that many tokens and a few attention sinks. A model
    that was not trained so degrades from there on, so the context ends there instead, in the same memory.
    """
    entry = config.models[index]
    overrides = entry.overrides
    keys = ("model_list", index, "overrides")
    context = overrides.context_window_size
    if context and context > longest:
        problem = f"is {context}, but the model has {longest}; ask for no more"
        raise config.places.error((*keys, "context_window_size"), problem)
    model = text_config(target.config)
    own_window = model.get("sliding_window") if model.get("use_sliding_window", True) else None
    window = overrides.sliding_window_size
    if not window or window >= (context or longest):
        return context
    if own_window and 0 < own_window <= window and not overrides.attention_sink_size:
        return context  # the model forgets as much by itself
    _logger.warning(
        "%s: sliding_window_size ends the context at %d tokens, since forgetting earlier ones would change the answers",
        entry.model_id,
        window,
    )
    return window
