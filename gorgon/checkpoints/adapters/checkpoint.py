"""Presents a base model and an adapter as the one model that merging them gives."""

import copy
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gorgon.checkpoints.adapters.adapter import Adapter
from gorgon.checkpoints.adapters.merging import MergedTensor
from gorgon.checkpoints.adapters.names import EMBEDDING, OUTPUT, canonical, for_any_expert
from gorgon.checkpoints.adapters.plan import plan_merge
from gorgon.checkpoints.adapters.texts import adapted_text_folder
from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.derived import digest_of, fingerprint_of, packed_bytes
from gorgon.checkpoints.text import has_vocabulary, source_paths
from gorgon.formats.weights import INTEGER_FORMATS, Codes

# An adapter's change is smaller than a step of 4 bits, so rounding to those again would lose much of it.
_MERGED_FORMAT = "q8"


class AdaptedCheckpoint(Checkpoint):
    """Any checkpoint with a LoRA adapter, which is merged into each run of rows as it is read."""

    def __init__(self, base: Checkpoint, folder: Path, name: str, for_tower: bool = False) -> None:
        self.base = base
        self._adapter = Adapter(folder, for_tower)
        self.default_quantization = base.default_quantization
        self.stored_as = base.stored_as
        super().__init__(name, folder, base.has_weights)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        return self._tensors[name].read(rows) if name in self._tensors else self.base.read(name, rows)

    @cached_property
    def formats(self) -> dict[str, str]:
        return self._base_formats | dict.fromkeys(self._widened, _MERGED_FORMAT)

    def read_codes(self, name: str, rows: slice) -> Codes | None:
        if name not in self._base_formats or name in self._widened or self._is_changed(name):
            return None
        return self.base.read_codes(self._tensors[name].name, rows)

    @cached_property
    def conversion_note(self) -> str | None:  # type: ignore[override]
        notes = [self.base.conversion_note] if self.base.conversion_note else []
        if self._widened:
            notes.append(
                f"{self.name}: {len(self._widened)} quantised matrices are merged with the adapter and held in "
                f"{_MERGED_FORMAT}, in which they take {packed_bytes(self, self._widened) / 1e6:,.1f} MB"
            )
        return "; ".join(notes) or None

    def vision_checkpoint(self) -> Checkpoint:
        tower = self.base.vision_checkpoint()
        return AdaptedCheckpoint(tower, self.folder, self.name, for_tower=True) if self._adapter.covers_tower else tower

    def weight_paths(self) -> list[Path]:
        return [*self.base.weight_paths(), self._adapter.path]

    @cached_property
    def text_folder(self) -> Path:
        return adapted_text_folder(self.base, self.folder, self.name)

    @property
    def vocabulary_file(self) -> Path:
        return super().vocabulary_file if has_vocabulary(source_paths(self.folder)) else self.base.vocabulary_file

    def stamp(self) -> str:
        return digest_of(self.base.stamp(), self._adapter.stamp(), self._options)

    def fingerprint(self) -> str:
        return fingerprint_of(self.base.fingerprint(), self._adapter.fingerprint(), self._options)

    def _read_config(self) -> dict[str, Any]:
        """Changes the base's config as the adapter's tensors require, without a look at the base's."""
        config = copy.deepcopy(self.base.config)
        adapter = self._adapter
        for name, key in (adapter.underlying | adapter.copies).items():
            if canonical(name) in (EMBEDDING, OUTPUT) and len(adapter.shapes[key]) == 2:
                text_config(config)["vocab_size"] = adapter.shapes[key][0]
        with_lora = [module for module, parts in adapter.modules.items() if "trainable_tokens_delta" not in parts]
        trained = {canonical(name) for name in (*adapter.copies, *(f"{module}.weight" for module in with_lora))}
        if trained & {EMBEDDING, OUTPUT} and not adapter.settings.keeps_tie:
            config["tie_word_embeddings"] = False
        return config

    @property
    def _options(self) -> str:
        return repr(asdict(self._adapter.settings))  # keeps the order of the patterns, of which the first match counts

    @cached_property
    def _tensors(self) -> dict[str, MergedTensor]:
        return plan_merge(self.base, self._adapter)

    def _is_changed(self, name: str) -> bool:
        return self._tensors[name].is_edited or self._tensors[name].origin is not self.base

    @cached_property
    def _base_formats(self) -> dict[str, str]:
        """The format that each matrix had in the base. An output layer that was tied had the embedding's."""
        formats = self.base.formats
        sources = {name: each.name if each.origin is self.base else name for name, each in self._tensors.items()}
        return {name: formats[source] for name, source in sources.items() if source in formats}

    @cached_property
    def _widened(self) -> set[str]:
        """The quantised matrices that the adapter changes, with the other experts that must share their format."""
        changed = {for_any_expert(name) for name in self._base_formats if self._is_changed(name)}
        quantized = (name for name, format in self._base_formats.items() if format in INTEGER_FORMATS)
        return {name for name in quantized if for_any_expert(name) in changed}
