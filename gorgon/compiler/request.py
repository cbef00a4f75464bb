"""Everything that a library depends on. Weight values are not part of it. Needs no TVM."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler.backends.cpu.platforms import CUDA, find_platform
from gorgon.errors import GorgonError
from gorgon.support.sources import source_digest

QUANTIZATIONS = ("f32", "f16", "q8", "q4")
MAX_SEQUENCES = 64
MAX_ROWS = 256
GPU_ROWS = 2048  # tensor cores need long chunks of a prompt; no more rows than on a CPU get logits

SOURCE_PACKAGES = ("checkpoints", "compiler", "formats", "runtime/native", "support", "tir_kernels")
_BOOKKEEPING_KEYS = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}


@dataclass(frozen=True)
class LibraryRequest:
    config: dict[str, Any]
    quantization: str
    isas: tuple[str, ...]  # best first
    drafter: DrafterShape | None = None
    sequences: int = MAX_SEQUENCES
    rows: int = MAX_ROWS
    context: int | None = None  # the model's own by default
    platform: str = "host"
    symbol_prefix: str = "gorgon"
    keep_objects: bool = False  # beside the shared library; a platform that is not linked gets them anyway
    calibrating: bool = False  # sums the squares of each matrix's inputs
    outputs: int = 0  # the most rows that get logits, if not all may
    untied: tuple[str, ...] = ()  # the checkpoints whose output layer is their own, whatever the config says
    cuda_version: int | None = None  # the newest major version whose code the GPU's driver loads

    def __post_init__(self) -> None:
        offered = dict.fromkeys([*find_platform(self.platform).isas, "portable"])
        if not self.isas or len(set(self.isas) & set(offered)) < len(self.isas):
            wanted = ", ".join(self.isas) or "none"
            raise GorgonError(f"{self.platform} has the instruction sets {', '.join(offered)}, not {wanted}")
        if not (self.symbol_prefix.isascii() and self.symbol_prefix.isidentifier()):
            raise GorgonError(f"the symbol prefix {self.symbol_prefix!r} is not a C identifier; choose another")

    def for_gpu(self, isas: tuple[str, ...], cuda_version: int | None = None) -> "LibraryRequest":
        if self.quantization == "f32":
            raise GorgonError("f32 runs only on the CPU; for a GPU, choose f16, q8 or q4")
        return replace(self, platform=CUDA.name, isas=isas, rows=GPU_ROWS, outputs=MAX_ROWS, cuda_version=cuda_version)

    def cache_key(self) -> dict[str, Any]:
        from importlib.metadata import version

        toolchain = {"tvm": version("apache-tvm"), "source": source_digest(*SOURCE_PACKAGES)}
        return {**asdict(self), "config": config_digest(self.config), **toolchain}

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "LibraryRequest":
        fields = json.loads(text)
        drafter = fields["drafter"] and DrafterShape(**fields["drafter"])
        return cls(**{**fields, "isas": tuple(fields["isas"]), "untied": tuple(fields["untied"]), "drafter": drafter})


def config_digest(config: dict[str, Any]) -> str:
    relevant = {key: value for key, value in config.items() if key not in _BOOKKEEPING_KEYS}
    return hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest()
