"""What turns a model's last hidden states into an embedding or a score. It is one file beside the tokenizer's."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.records import from_known_fields
from gorgon.formats.tensor_file import TensorFile, write_tensor_file

EMBEDDER_FILE = "embedder.safetensors"  # its metadata holds the settings, and its tensors the head
EMBEDDER_VERSION = 1

Task: TypeAlias = Literal["generate", "embed", "rerank"]
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
HeadActivation: TypeAlias = Literal["identity", "tanh", "relu"]

_KINDS: dict[Task, str] = {"generate": "a language model", "embed": "an embedding model", "rerank": "a reranker"}
_LACKS: dict[Task, str] = {
    "generate": "writes no text",
    "embed": "gives no embeddings",
    "rerank": "has no head that gives a pair one score",
}


def check_task(name: str, task: Task, wanted: Task) -> None:
    """Refuses work that the named model is not made for."""
    if task != wanted:
        raise GorgonError(f"{name} is {_KINDS[task]}, which {_LACKS[wanted]}; choose {_KINDS[wanted]} for that")


@dataclass(frozen=True, eq=False)
class Dense:
    """y = activation(weight @ x + bias), in float32."""

    weight: np.ndarray
    bias: np.ndarray
    activation: HeadActivation = "identity"


@dataclass(frozen=True, eq=False)
class EmbedderSpec:
    """The hidden states are pooled in each of the modes, joined, passed through the head, and perhaps normalised."""

    task: Task
    hidden: int
    pooling: tuple[PoolingMode, ...]
    head: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int | None = None  # that an embedding keeps, unless the caller says otherwise
    include_prompt: bool = True  # in the pooling
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    max_length: int | None = None  # in tokens, if that is less than the model takes
    truncates_left: bool = False
    token_types: bool = False  # whether the model tells the texts of a pair apart
    skipped_end: int | None = None  # a token that is dropped from a text's end
    template_variables: dict[str, Any] | None = None  # if inputs are rendered by the chat template

    @property
    def width(self) -> int:
        return len(self.head[-1].bias) if self.head else self.hidden * len(self.pooling)

    def write(self, folder: Path) -> None:
        settings = {**vars(self), "head": [layer.activation for layer in self.head]}
        tensors = {}
        for index, layer in enumerate(self.head):
            tensors[f"{index}.weight"] = layer.weight.astype(np.float32)
            tensors[f"{index}.bias"] = layer.bias.astype(np.float32)
        specs = [(name, values.dtype, values.shape) for name, values in tensors.items()]
        metadata = {"version": str(EMBEDDER_VERSION), "settings": json.dumps(settings)}
        write_tensor_file(folder / EMBEDDER_FILE, specs, tensors.values(), metadata)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns None for a model that generates text."""
        if not has_embedder(folder):
            return None
        file = TensorFile(folder / EMBEDDER_FILE)
        if (version := file.metadata.get("version")) != str(EMBEDDER_VERSION):
            raise GorgonError(
                f"{file.path} has version {version} and this Gorgon reads {EMBEDDER_VERSION}; "
                "upgrade Gorgon, or make the bundle again with `gorgon compile`"
            )
        settings = json.loads(file.metadata["settings"])
        head = tuple(
            Dense(file.read(f"{index}.weight"), file.read(f"{index}.bias"), activation)
            for index, activation in enumerate(settings["head"])
        )
        return from_known_fields(cls, {**settings, "head": head, "pooling": tuple(settings["pooling"])})


def has_embedder(folder: Path) -> bool:
    return os.path.lexists(folder / EMBEDDER_FILE)


def stored_task(folder: Path) -> Task:
    """Returns the task of the model whose tokenizer is in the folder, which may be a bundle."""
    spec = EmbedderSpec.read(folder)
    return spec.task if spec else "generate"
