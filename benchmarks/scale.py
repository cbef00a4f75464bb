"""SmolLM2-360M beside a model of ten times its size with random weights: load time, memory and speed by the byte."""

import json
import math
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks.alternating import speeds
from benchmarks.start_up import chat
from gorgon import Engine
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.formats.tensor_file import write_tensor_file
from gorgon.runtime.scheduling.memory import Footprint

HIDDEN, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 3072, 8192, 34, 24, 8, 128


def write_large_model(folder: Path) -> None:
    small = Checkpoint.open(DEFAULT_MODEL)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "head_dim": HEAD_SIZE}
    config = {**small.config, **sizes, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(small.folder / name, folder)
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (KV_HEADS * HEAD_SIZE, HIDDEN) for name in "kv"}
    layer |= {"mlp.gate_proj": (WIDTH, HIDDEN), "mlp.up_proj": (WIDTH, HIDDEN), "mlp.down_proj": (HIDDEN, WIDTH)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes = {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], HIDDEN), "norm": (HIDDEN,)}
    noise = (np.random.default_rng(0).standard_normal(config["vocab_size"] * HIDDEN, np.float32) / 50).astype("f2")
    specs = [(f"model.{name}.weight", "float16", shape) for name, shape in shapes.items()]
    write_tensor_file(folder / "model.safetensors", specs, (noise[: math.prod(s)] for s in shapes.values()), {})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        with ProcessPoolExecutor(1) as process:  # `chat` would inherit this one's peak memory
            process.submit(write_large_model, Path(folder)).result()
        for model in (DEFAULT_MODEL, folder):
            for load in ("first", "cached"):
                print(f"{load:6} load: {chat(home, [model, '--speculation', 'off', '--ignore-eos'])}", flush=True)
        with (
            patch.dict(os.environ, GORGON_HOME=home),
            Engine(DEFAULT_MODEL, speculation="off") as small,
            Engine(folder, speculation="off") as large,
        ):
            rounds = [(speeds(small), speeds(large)) for _ in range(3)]
            for engine, results in zip((small, large), zip(*rounds, strict=True), strict=True):
                size, (prefill, decode) = Footprint.of(engine.manifest).weights, map(median, zip(*results, strict=True))
                rate = decode * size / 1e9
                print(f"{size / 1e6:.0f} MB: prefill {prefill:.1f}/s, decode {decode:.1f}/s, which is {rate:.1f} GB/s")


if __name__ == "__main__":
    main()
