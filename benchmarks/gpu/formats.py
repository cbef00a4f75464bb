"""Each weight format, and the mixes of common GGUF files, against q4 in the same model at batch 1."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.gpu import decoding
from benchmarks.gpu.common import alternate, compile_library, copy_bandwidth, random_engine, ratio
from benchmarks.gpu.decoding import LLAMA_8B, PREFILL, QWEN3_30B_A3B, SHALLOW
from gorgon import Engine
from gorgon.formats.weights import INTEGER_FORMATS

BASELINE = "q4"
ROWS = (1, 8, 32)
ROUNDS = 5
CONTEXT = 2 * PREFILL


@dataclass(frozen=True)
class Mix:
    """The format of most matrices, and of those that `llama-quantize` gives more bits."""

    usual: str
    output: str
    wider: str | None = None
    widens_values: Callable[[int, int], bool] = lambda layer, depth: False
    widens_down: Callable[[int, int], bool] = lambda layer, depth: False

    def stored_formats(self, config: Mapping[str, Any]) -> dict[str, str]:
        depth = config["num_hidden_layers"]
        mlp = "mlp.experts.0" if "num_experts" in config else "mlp"
        formats = {"model.embed_tokens": self.usual, "lm_head": self.output}
        for layer in range(depth):
            is_wide = dict.fromkeys(["self_attn.q", "self_attn.k", "self_attn.o", f"{mlp}.gate", f"{mlp}.up"], False)
            is_wide["self_attn.v"] = self.widens_values(layer, depth)
            is_wide[f"{mlp}.down"] = self.widens_down(layer, depth)
            for name, wide in is_wide.items():
                formats[f"model.layers.{layer}.{name}_proj"] = self.wider if wide else self.usual
        return {f"{name}.weight": format for name, format in formats.items()}


def _in_half_of_the_layers(layer: int, depth: int) -> bool:
    """The first and the last eighth of them, and every third one in between."""
    eighth = depth // 8
    return not eighth <= layer < depth - eighth or (layer - eighth) % 3 == 2


MIXES = {
    **{name: Mix(name, output=name) for name in INTEGER_FORMATS},
    "Q4_K_M": Mix("q4_offset", "q6_halves", "q6_halves", _in_half_of_the_layers, _in_half_of_the_layers),
    "IQ4_XS": Mix("iq4", "q6_halves", "q5_offset", widens_values=lambda layer, depth: True),
}
MODELS = {"8B": (LLAMA_8B, tuple(MIXES)), "30B-A3B": (QWEN3_30B_A3B, (BASELINE, "Q4_K_M", "mxfp4"))}


def compile_mix(folder: Path, model: str, mix: str, target: str) -> None:
    config, _ = MODELS[model]
    formats = MIXES[mix].stored_formats(config)
    compile_library(folder / f"{model}-{mix}", config, BASELINE, target, stored_formats=formats, stored_as=mix)


def compile_libraries(folder: Path, target: str) -> None:
    for model, (_, mixes) in MODELS.items():
        for mix in mixes:
            compile_mix(folder, model, mix, target)


def open_mix(library: Path) -> AbstractContextManager[Engine]:
    return random_engine(library, context_window_size=CONTEXT, max_memory=decoding.MEMORY)


def compare(engine: Engine, baseline: Engine, config: dict[str, Any]) -> str:
    """Returns the engine's figures, each with its ratio to the baseline's. Trees spoil pages, but no text is read."""

    def figures(task: Callable[[Engine], float]) -> tuple[float, float]:
        taken = alternate({"own": partial(task, engine), "baseline": partial(task, baseline)}, ROUNDS)
        return median(taken["own"]), ratio(taken["own"], taken["baseline"])

    size = decoding.streamed_bytes(engine, config)
    parts = [f"reads {size / 1e9:.2f} GB ({size / decoding.streamed_bytes(baseline, config):.2f}x)"]
    speeds = {"decode": partial(decoding.decode_speed, depth=SHALLOW), "prefill": decoding.prefill_speed}
    for name, task in speeds.items():
        speed, relative = figures(task)
        parts.append(f"{name} {speed:.0f} tokens/s ({relative:.2f}x)")
    for rows in ROWS:
        seconds, relative = figures(partial(decoding.verify_seconds, rows=rows))
        parts.append(f"tree of {rows} {seconds * 1e3:.2f} ms ({relative:.2f}x)")
    return ", ".join(parts)


def run(folder: Path) -> None:
    copy_bandwidth()
    for model, (config, mixes) in MODELS.items():
        with open_mix(folder / f"{model}-{BASELINE}") as baseline:
            for mix in mixes:
                with open_mix(folder / f"{model}-{mix}") as engine:
                    print(f"{model} {mix:10} {compare(engine, baseline, config)}")
