"""An adapter's file, with its tensors sorted by the module that each belongs to."""

import functools
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from gorgon.checkpoints.adapters.folders import weights_of
from gorgon.checkpoints.adapters.settings import Settings
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.hub.folders import ADAPTER_CONFIG
from gorgon.errors import GorgonError
from gorgon.support.files import read_json

_HELD_FACTORS = 16
# What peft, torch.compile and FSDP put into the names of the modules that they wrap.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX = "base_model.model."
# A state dict that was saved without peft's help still has the adapter's name, "default".
_LORA_PART = re.compile(
    r"(?P<module>.+?)\.(token_adapter\.)?"
    r"(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.default)?(\.weight|(?P<bias>\.bias))?"
)
_UNDERLYING = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)")
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
# A vision tower is merged apart from the language model, and only when an image comes. Gorgon takes no sound.
TOWER = re.compile(
    r"(^|\.)(vision_tower|vision_model|visual|multi_modal_projector|connector"
    r"|embed_vision|vision_embedder|vision_embed_tokens)\."
)
_AUDIO = re.compile(r"(^|\.)(audio_tower|embed_audio)\.")


class Adapter(Checkpoint):
    """The tensors of adapter_model.safetensors under their own names, with adapter_config.json as the config."""

    def __init__(self, folder: Path, for_tower: bool = False) -> None:
        """It sorts the tensors of the language model, or those of the vision tower."""
        super().__init__(str(folder), folder)
        self.settings = Settings.read(folder / ADAPTER_CONFIG, self.config)
        self.whole = functools.lru_cache(_HELD_FACTORS)(self.read)  # each run of a matrix's rows needs its factors
        # These hold the names in the file. Their keys are the names in transformers' model.
        self.modules: dict[str, dict[str, str]] = defaultdict(dict)  # and then by part, such as "lora_A"
        self.underlying: dict[str, str] = {}  # tensors of the base itself, which a tie shares
        self.copies: dict[str, str] = {}  # tensors of modules_to_save, which no tie shares
        for key in self.shapes:
            if bool(TOWER.search(key)) == for_tower and not _AUDIO.search(key):
                self._sort(key)
        self.covers_tower = any(map(TOWER.search, self.shapes))
        if not (self.modules or self.underlying or self.copies or self.covers_tower):
            raise GorgonError(f"{self.path} has no tensors for a language model; save the adapter again")

    @cached_property
    def path(self) -> Path:
        path = weights_of(self.folder)
        if path is None:
            raise GorgonError(f"{self.folder} has no adapter_model.safetensors; download the adapter again")
        return path

    def weight_paths(self) -> list[Path]:
        return [self.path]

    def _read_config(self) -> dict[str, Any]:
        return read_json(self.folder / ADAPTER_CONFIG)

    def _sort(self, key: str) -> None:
        name = _WRAPPERS.sub("", key).removeprefix(_PREFIX)
        if match := _LORA_PART.fullmatch(name):
            self.modules[match["module"]][match["part"] + (match["bias"] or "")] = key
        elif _UNDERLYING.search(name):
            self.underlying[_UNDERLYING.sub("", name)] = key
        elif _COPY.search(name):
            self.copies.setdefault(_COPY.sub("", name), key)
        elif self.settings.saves_copy_of(name.rpartition(".")[0]):
            self.copies[name] = key
        else:
            self.underlying[name] = key
