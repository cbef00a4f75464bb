"""Everything that a library depends on. The values of the weights are no part of it, and making one needs no TVM."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.backends import find_backend
from gorgon.compiler.plugins import plugin_digests
from gorgon.compiler.precision import Precision
from gorgon.errors import GorgonError
from gorgon.formats.backends import Card, Target
from gorgon.formats.kv import KvFormat
from gorgon.support.sources import source_digest

QUANTIZATIONS = ("f32", "f16", "q8", "q4")
MAX_SEQUENCES = 64

# All the code that shapes a library.
SOURCE_PACKAGES = ("cache", "checkpoints", "compiler", "formats", "runtime/native", "support", "tir_kernels")
_BOOKKEEPING_KEYS = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}


@dataclass(frozen=True)
class LibraryRequest:
    config: dict[str, Any]
    quantization: str
    target: Target
    drafter: DrafterShape | None = None
    sequences: int = MAX_SEQUENCES
    max_rows: int | None = None  # in a step; the back end's own by default
    max_outputs: int | None = None  # the most rows that get logits, or 0 for all; the back end's own by default
    context: int | None = None  # the model's own by default
    symbol_prefix: str = "gorgon"
    keep_objects: bool = False  # beside the shared library; a platform that is not linked gets them anyway
    calibrating: bool = False  # sums the squares of each matrix's inputs
    untied: tuple[str, ...] = ()  # the checkpoints whose output layer is their own, whatever the config says
    skipped_passes: tuple[str, ...] = ()
    kv_cache: str = "auto"
    stored_formats: dict[str, str] = field(default_factory=dict)  # that matrices keep, by the checkpoint's names
    stored_as: str | None = None  # what people call that mix of formats

    def __post_init__(self) -> None:
        find_backend(self.target.backend).check(self.target, self.quantization)
        if not (self.symbol_prefix.isascii() and self.symbol_prefix.isidentifier()):
            raise GorgonError(f"the symbol prefix {self.symbol_prefix!r} is not a C identifier; choose another")

    @property
    def weights_label(self) -> str:
        """How the weights are quantised, as the manifest says it."""
        return self.stored_as or self.quantization

    @property
    def kv_format(self) -> KvFormat:
        return Precision(self.quantization, kv_cache=self.kv_cache).kv_format

    @property
    def rows(self) -> int:
        return self.max_rows or find_backend(self.target.backend).max_rows

    @property
    def outputs(self) -> int:
        return find_backend(self.target.backend).max_outputs if self.max_outputs is None else self.max_outputs

    def cache_key(self) -> dict[str, Any]:
        from importlib.metadata import version  # slow to import, and a bundle does not need it

        configs = [self.config, self.drafter.options.get("config", {}) if self.drafter else {}]
        return {
            **asdict(self),
            "config": config_digest(self.config),
            "tvm": version("apache-tvm"),
            "source": source_digest(*SOURCE_PACKAGES),
            "plugins": plugin_digests([config.get("model_type", "") for config in configs]),
        }

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "LibraryRequest":
        fields = json.loads(text)
        target = fields["target"]
        card = target["card"] and Card(**target["card"])
        fields["target"] = Target(**{**target, "variants": tuple(target["variants"]), "card": card})
        fields["drafter"] = fields["drafter"] and DrafterShape(**fields["drafter"])
        fields["untied"] = tuple(fields["untied"])
        fields["skipped_passes"] = tuple(fields["skipped_passes"])
        return cls(**fields)


def config_digest(config: dict[str, Any]) -> str:
    relevant = {key: value for key, value in config.items() if key not in _BOOKKEEPING_KEYS}
    return hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest()


def drafter_digests(shape: DrafterShape | None) -> tuple[str, ...]:
    """Returns the `drafter_digest` of each library that runs this drafter. Older ones made no default cut."""
    if shape is None:
        return ("",)
    return config_digest(asdict(shape)), config_digest(asdict(replace(shape, vocabulary=None)))
