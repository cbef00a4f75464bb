"""A checkpoint: its config, its tensors as numpy arrays, and digests that identify it."""

import hashlib
import json
import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gorgon.checkpoints import mlc, text
from gorgon.checkpoints.hub import main_weight_file, weight_files
from gorgon.checkpoints.mlc.config import QUANTIZATIONS, ChatConfig
from gorgon.checkpoints.mlc.tensors import MlcTensors
from gorgon.checkpoints.torch_file import TorchFile
from gorgon.errors import GorgonError
from gorgon.formats.tensor_file import TensorEntry, TensorFile
from gorgon.formats.weights import Codes
from gorgon.support.files import read_json, unreadable

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_SCALE_SUFFIX = "_scale"
FINGERPRINT_VALUES = 64  # the first of each tensor; stored heads and calibrations depend on this number
FINGERPRINT_DIGITS = 16
_COMPARED_VALUES = 1 << 20  # at a time, which bounds the memory
OUTPUT_SUFFIX = "lm_head.weight"
_EMBEDDING_SUFFIXES = ("embed_tokens.weight", "embeddings.weight", "backbone.embedding.weight", "wte.weight")
_USE_UNQUANTISED = "use the original bf16, f16 or f32 checkpoint, which Gorgon quantises itself"

_File: TypeAlias = TensorFile | TorchFile | MlcTensors


class Checkpoint:
    """A Hugging Face checkpoint. Opening one reads only config.json; the weight files open when first needed."""

    default_quantization = "q8"  # for the matrices that `formats` leaves out
    stored_as: str | None = None  # how its weights are quantised, if they are: "Q4_K_M" or "awq", say
    conversion_note: str | None = None  # what a user should know about the `formats` of its matrices

    def __init__(self, name: str, folder: Path, has_weights: bool = True) -> None:
        self.name = name
        self.has_weights = has_weights
        self.folder = folder
        self.config = self._read_config()

    @staticmethod
    def open(
        model: str | os.PathLike[str], weights: bool = True, adapter: str | os.PathLike[str] | None = None
    ) -> "Checkpoint":
        """Opens a model by any of its names. With `weights` off, only the config and the tokenizer are downloaded."""
        from gorgon.checkpoints.opening import open_checkpoint  # it imports the subclasses

        return open_checkpoint(model, weights, adapter)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        for name, file in self._files.items():
            if (stored := self._entry(name).dtype_name).startswith("float8"):
                raise GorgonError(
                    f"{file.path} stores {name!r} as fp8 ({stored}), and config.json has no quantization_config; "
                    f"{_USE_UNQUANTISED}"
                )
        scales = {name + _SCALE_SUFFIX for name in self._files if self._is_scaled(name)}
        return {name: self._entry(name).shape for name in self._files if name not in scales}

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Returns a tensor, or `tensor[rows]`.

        Floats and scaled int8 come as float32, and other integers and bools as they are stored.
        """
        if name not in self.shapes:
            raise GorgonError(f"{self.name} has no tensor {name!r}; check that its weights belong to its config.json")
        values = self._widen(name, self._files[name].read_raw(name, rows))
        if self._is_scaled(name):
            scale = name + _SCALE_SUFFIX
            scales = self._widen(scale, self._files[scale].read_raw(scale, rows))
            return values * scales.reshape(len(values), *[1] * (values.ndim - 1))
        return values

    @cached_property
    def formats(self) -> dict[str, str]:
        """Names the weight format for each matrix whose quantisation the checkpoint has decided."""
        return {}

    def read_codes(self, name: str, rows: slice) -> Codes | None:
        """Returns `rows` of a matrix as codes, if its entry in `formats` holds it without rounding.

        Outputs come before inputs even where `shapes` has them last. In a stack of experts, `rows` picks experts.
        """
        return None

    def vision_checkpoint(self) -> "Checkpoint":
        """Returns the checkpoint that holds the vision tower. Nothing asks for it before the tower is needed."""
        return self

    def weight_paths(self) -> list[Path]:
        """Returns the files that hold or index the weights."""
        return list(dict.fromkeys([main_weight_file(self.folder), *weight_files(self.folder)]))

    @cached_property
    def text_folder(self) -> Path:
        """The folder of the tokenizer, the chat template and the generation defaults, as the runtime reads them."""
        paths = text.source_paths(self.folder)
        if not text.has_vocabulary(paths):  # as with heads
            return self.folder
        return text.resolved_folder(self.name, paths, self.config, self._default_text_files())

    @property
    def vocabulary_file(self) -> Path:
        """The tokenizer.json that drafters are matched by, if it exists. Stored heads know the checkpoint's own."""
        own = self.folder / "tokenizer.json"
        return own if own.is_file() else self.text_folder / own.name

    @property
    def embedding_name(self) -> str | None:
        return self._shortest_name(_EMBEDDING_SUFFIXES)

    @property
    def output_name(self) -> str | None:
        """Names the output layer, which a model with tied embeddings need not store."""
        return self._shortest_name((OUTPUT_SUFFIX,))

    def differ(self, first: str, second: str) -> bool:
        """Returns whether two matrices differ anywhere. Fine-tuning may change only the rows of a few tokens."""
        shape = self.shapes[first]
        if shape != self.shapes[second] or len(shape) != 2:
            return True
        step = max(_COMPARED_VALUES // max(shape[1], 1), 1)
        runs = (slice(start, start + step) for start in range(0, shape[0], step))
        return not all(np.array_equal(self.read(first, rows), self.read(second, rows)) for rows in runs)

    def text_files(self) -> dict[str, bytes]:
        """Returns the contents of `text_folder`, with the whole config."""
        return text.read_folder(self.text_folder) | {"config.json": json.dumps(self.config, indent=2).encode()}

    def check_text(self) -> None:
        """Refuses a model without a usable tokenizer. It needs no weights."""
        if not (self.text_folder / "tokenizer.json").is_file():
            raise GorgonError(
                f"{self.folder / 'tokenizer.json'} is missing, and so are vocab.json and tokenizer.model; "
                "copy the tokenizer's files from the model that this one was trained from"
            )

    def stamp(self) -> str:
        """Returns a cheap digest that changes whenever a weight file is edited, replaced or moved."""
        identities = []
        for path in self.weight_paths():
            try:
                stat = path.stat()
            except OSError as error:
                raise unreadable(path, error) from error
            identities.append((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
        return hashlib.sha256(json.dumps(identities).encode()).hexdigest()

    def fingerprint(self) -> str:
        """Identifies the weights wherever they live, however they are sharded, and whether stored as bf16 or wider."""
        digest = hashlib.sha256()
        # A tied model is the same model with or without a saved copy of its embedding.
        for name in sorted(self.shapes.keys() - {"lm_head.weight"}):
            digest.update(json.dumps([name, self.shapes[name]]).encode())
            digest.update(_bfloat16_bits(self._first_values(name)).tobytes())
        return digest.hexdigest()[:FINGERPRINT_DIGITS]

    def tokenizer_fingerprint(self, added: bool = True) -> str:
        """Identifies the map from tokens to ids, with or without the added tokens."""
        path = self.vocabulary_file
        tokenizer = read_json(path)
        try:
            vocab = tokenizer["model"]["vocab"]
            # Unigram models list (token, score) pairs in id order.
            ids = dict(vocab) if isinstance(vocab, dict) else {pair[0]: index for index, pair in enumerate(vocab)}
            if added:
                ids.update((token["content"], token["id"]) for token in tokenizer.get("added_tokens") or ())
            return hashlib.sha256(json.dumps(ids, sort_keys=True).encode()).hexdigest()[:FINGERPRINT_DIGITS]
        except (LookupError, TypeError) as error:
            raise GorgonError(f"{path} holds no valid vocabulary; download it again") from error

    def _read_config(self) -> dict[str, Any]:
        if not os.path.lexists(self.folder / "config.json"):
            raise GorgonError(f"{self.folder} has no config.json; give the folder of a Hugging Face checkpoint")
        return read_json(self.folder / "config.json")

    def _default_text_files(self) -> dict[str, bytes]:
        """Returns the text files that stand in for those that the folder lacks."""
        return {}

    @cached_property
    def _files(self) -> dict[str, _File]:
        """Maps each stored tensor's name to the file that holds it."""
        files: dict[str, _File] = {}
        for path in self.weight_paths():
            if path.suffix == ".json":  # the index
                continue
            file = TensorFile(path) if path.suffix == ".safetensors" else TorchFile(path)
            for name in file.entries:
                if name in files:
                    raise GorgonError(f"{name!r} is in both {files[name].path} and {path}; download both again")
                files[name] = file
        return files

    def _shortest_name(self, suffixes: tuple[str, ...]) -> str | None:
        return min((name for name in self.shapes if name.endswith(suffixes)), key=len, default=None)

    def _entry(self, name: str) -> TensorEntry:
        return self._files[name].entries[name]

    def _is_scaled(self, name: str) -> bool:
        """Returns whether the tensor is int8 with a float scale for each row."""
        entry = self._entry(name)
        if entry.dtype_name != "int8" or name + _SCALE_SUFFIX not in self._files:
            return False
        scale = self._entry(name + _SCALE_SUFFIX)
        if entry.shape and scale.dtype_name in _FLOATS and scale.shape in (entry.shape[:1], (entry.shape[0], 1)):
            return True
        raise GorgonError(f"{self.name} stores {name!r} as int8 without one float scale per row; {_USE_UNQUANTISED}")

    def _widen(self, name: str, raw: np.ndarray) -> np.ndarray:
        stored = self._entry(name).dtype_name
        if stored == "bfloat16":  # the upper half of a float32; done by hand because ml_dtypes is slow to import
            return np.asarray(np.left_shift(raw, 16, dtype=np.uint32)).view(np.float32)
        return raw.astype(np.float32, copy=False) if stored in _FLOATS else raw

    def _first_values(self, name: str) -> np.ndarray:
        values = self._widen(name, self._files[name].read_flat(name, 0, FINGERPRINT_VALUES)).astype(np.float32)
        if self._is_scaled(name):
            row_of_value = np.arange(len(values)) // math.prod(self.shapes[name][1:])
            values *= self._first_values(name + _SCALE_SUFFIX)[row_of_value]
        return values


class MlcCheckpoint(Checkpoint):
    """A checkpoint that MLC LLM converted, presented with the config, tensors and text files of transformers."""

    def __init__(self, name: str, folder: Path, has_weights: bool = True) -> None:
        self._chat = ChatConfig(folder / mlc.CONFIG_FILE)
        self.default_quantization = QUANTIZATIONS[self._chat.quantization]
        self.conversion_note = self._chat.conversion_note
        super().__init__(name, folder, has_weights)

    def _default_text_files(self) -> dict[str, bytes]:
        files = {"generation_config.json": json.dumps(self._chat.generation_config(), indent=2).encode()}
        paths = text.source_paths(self.folder)
        settings = read_json(paths["tokenizer_config.json"]) if "tokenizer_config.json" in paths else {}
        has_template = settings.get("chat_template") or paths.keys() & {"chat_template.jinja", "chat_template.json"}
        if not has_template and (template := self._chat.chat_template()):
            files["chat_template.jinja"] = template.encode()
        return files

    def _read_config(self) -> dict[str, Any]:
        return self._chat.model

    @cached_property
    def _files(self) -> dict[str, _File]:
        weight_files(self.folder)  # checks that the shards exist, inside the folder
        tensors = MlcTensors(main_weight_file(self.folder), self._chat)
        return dict.fromkeys(tensors.entries, tensors)


def _bfloat16_bits(values: np.ndarray) -> np.ndarray:
    """Rounds float32 to nearest, ties to even."""
    bits = values.view(np.uint32)
    odd = (bits >> 16) & 1
    return ((bits + 0x7FFF + odd) >> 16).astype("<u2")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a multimodal config that describes its language model, or all of any other."""
    return config.get("text_config") or config
