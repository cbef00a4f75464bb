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
Tasks: TypeAlias = tuple[Task, ...]  # all that a model does, starting with what it was made for
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
HeadActivation: TypeAlias = Literal["identity", "tanh", "relu"]

_KINDS: dict[Task, str] = {"generate": "a language model", "embed": "an embedding model", "rerank": "a reranker"}
_LACKS: dict[Task, str] = {
    "generate": "writes no text",
    "embed": "gives no embeddings",
    "rerank": "has no head that gives a pair one score",
}


def check_task(name: str, tasks: Tasks, wanted: Task) -> None:
    """Refuses work that the named model cannot do."""
    if wanted not in tasks:
        raise GorgonError(f"{name} is {_KINDS[tasks[0]]}, which {_LACKS[wanted]}; choose {_KINDS[wanted]} for that")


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
    generates: bool = False  # whether the model is a language model too
    refusal: str = ""  # why such a model's files cannot be followed, which leaves it only its text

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
        """Returns None for a model that only generates text."""
        if not os.path.lexists(folder / EMBEDDER_FILE):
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


def tasks_by_spec(spec: EmbedderSpec | None) -> Tasks:
    if spec is None:
        return ("generate",)
    return (spec.task, "generate") if spec.generates else (spec.task,)


def stored_tasks(folder: Path) -> Tasks:
    """Returns the tasks of the model whose tokenizer is in the folder, which may be a bundle."""
    return tasks_by_spec(EmbedderSpec.read(folder))
