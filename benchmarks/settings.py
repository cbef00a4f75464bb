"""What every section of the CPU's tables is given."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.llama_cpp import LlamaCpp
from gorgon import Engine

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Settings:
    model: str
    large_model: str | None  # only the headline figures are measured on it too
    threads: int
    prompts: Path | None
    llama_cpp: Path | None
    given_rounds: int | None

    @property
    def models(self) -> list[str]:
        return [self.large_model, self.model] if self.large_model else [self.model]

    @cached_property
    def peer(self) -> LlamaCpp:
        return LlamaCpp(self.llama_cpp, self.threads)

    def rounds(self, default: int) -> int:
        return self.given_rounds or default

    def engine(self, model: str, quantization: str = "q8", speculation: str = "off", **options: Any) -> Engine:
        """Loads a model, and runs it once so that its weights are in memory."""
        engine = Engine(model, quantization, speculation, threads=self.threads, **options)
        engine.generate([0] * _WARM_UP_TOKENS, max_tokens=4, ignore_eos=True)
        return engine


def short_name(model: str) -> str:
    return Path(model).name.removeprefix("SmolLM2-").removesuffix("-Instruct")
