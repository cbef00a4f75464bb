"""Reads the metadata of a GGUF's architecture, checking each value, and refuses the keys that nothing has read."""

from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType, Keys

from gorgon.checkpoints.gguf.header import Header, damaged, quoted, unsupported
from gorgon.errors import GorgonError

_MOST = 2**31 - 1
_LARGEST_NUMBER = 1e15  # far above any RoPE base, and small enough to multiply in float32
# Keys that cannot change what a model makes of text, or that only repeat a tensor's shape.
_HARMLESS = (
    Keys.LLM.VOCAB_SIZE,
    Keys.LLM.FEED_FORWARD_LENGTH,
    Keys.LLM.EXPERT_FEED_FORWARD_LENGTH,
    Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH,
    Keys.LLM.TENSOR_DATA_LAYOUT,
    Keys.Rope.SCALING_FINETUNED,
    # Where images enter the model, and how their positions are laid out.
    Keys.LLM.NUM_DEEPSTACK_LAYERS,
    "{arch}.deepstack_mapping",
    Keys.Rope.DIMENSION_SECTIONS,
)
_IMAGE_SECTIONS = ("vision", "mm")  # some converters describe the image encoder in the text model's file too
# The values at which a key has no effect. For any other key that is zero.
_NEUTRAL = {
    Keys.Attention.CAUSAL: (True,),
    Keys.LLM.EXPERT_GROUP_COUNT: (0, 1),
    Keys.LLM.EXPERT_GROUP_USED_COUNT: (0, 1),
    Keys.LLM.EXPERT_WEIGHTS_SCALE: (0, 1),
    Keys.LLM.EXPERT_WEIGHTS_NORM: (True,),
    Keys.LLM.EXPERT_GATING_FUNC: (0, ExpertGatingFuncType.SOFTMAX),
    Keys.Rope.SCALING_YARN_EXT_FACTOR: (-1, 1),
}


class Settings:
    """Keys are the `gguf` package's, with "{arch}" in them. One that is read without a default must be there."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.path = header.path
        self._metadata = header.metadata
        self._architecture = architecture
        self._read = {self._name(key) for key in _HARMLESS}

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = _MOST) -> int:
        value = self._get(key, default)
        if isinstance(value, np.ndarray) and len(value) and value.dtype.kind in "iu":  # one for each layer
            if (value != value[0]).any():
                raise self.refusal(key)
            value = value[0].item()
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least:,} to {most:,}")
        return value

    def multiple(self, key: str, of: int) -> int:
        if (value := self.count(key)) % of:
            raise self.invalid(key, f"a multiple of {of:,}")
        return value

    def per_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Reads counts or flags, of which the file has either one for each layer or one for all."""
        stored = self._get(key, default)
        values = stored[: layers + 1].tolist() if isinstance(stored, np.ndarray) else [stored] * layers
        if len(values) != layers or not all(isinstance(value, int) and 0 <= value <= _MOST for value in values):
            raise self.invalid(key, f"a whole number, or one for each of {layers} layers")
        return [int(value) for value in values]

    def number(self, key: str, default: float | None = None, above: float = 0) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not above < value <= _LARGEST_NUMBER or shortest(value) <= above:
            raise self.invalid(key, f"a number above {above}")
        return shortest(value)

    def factor(self, key: str, default: float = 1.0) -> float:
        """Reads a number for which, as in llama.cpp, zero means the default."""
        value = self._get(key, 0)
        return default if type(value) in (int, float) and value == 0 else self.number(key)

    def flag(self, key: str, default: bool) -> bool:
        if type(value := self._get(key, default)) is not bool:
            raise self.invalid(key, "true or false")
        return value

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """Returns one of `choices`, by default the first."""
        value = self._get(key, choices[0])
        if not isinstance(value, str) or value not in choices:
            raise self.refusal(key)
        return value

    def is_list(self, key: str) -> bool:
        return isinstance(self._stored(key), np.ndarray)

    def ignore(self, *keys: str) -> None:
        self._read.update(map(self._name, keys))

    def check_all_read(self) -> None:
        """Refuses a key that nothing has read, since the model would silently be another."""
        neutral = {self._name(key): values for key, values in _NEUTRAL.items()}
        for name, value in self._metadata.items():
            architecture, _, rest = name.partition(".")
            is_for_text = architecture == self._architecture and rest.partition(".")[0] not in _IMAGE_SECTIONS
            is_unread = is_for_text and name not in self._read
            if is_unread and not (isinstance(value, int | float) and value in neutral.get(name, (0,))):
                raise unsupported(self.path, f"sets {quoted(name)} to {quoted(value)}")

    def refusal(self, key: str) -> GorgonError:
        return unsupported(self.path, f"sets {self._name(key)} to {quoted(self._stored(key))}")

    def invalid(self, key: str, expected: str) -> GorgonError:
        found = quoted(self._stored(key)) if key in self else "missing"
        return damaged(self.path, f"{self._name(key)} is {found}, where {expected} is needed")

    def __contains__(self, key: str) -> bool:
        return self._name(key) in self._metadata

    def _get(self, key: str, default: Any) -> Any:
        self.ignore(key)
        return self._stored(key) if key in self else default

    def _stored(self, key: str) -> Any:
        return self._metadata.get(self._name(key))

    def _name(self, key: str) -> str:
        return key.format(arch=self._architecture)


def shortest(value: float) -> float:
    """Returns the decimal that a float32 was most likely made from: 1e-05 for 9.999999747378752e-06."""
    return float(str(np.float32(value)))
