"""Plain decode and prefill against onnxruntime-genai, alternating. Needs `pip install onnxruntime-genai onnx-ir`."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.alternating import DECODE, PREFILL, alternate, speeds
from gorgon import Engine
from gorgon.checkpoints.hub import locate
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.home import gorgon_home
from gorgon.support.host import available_cores

PRECISIONS = {"q8": "int8", "q4": "int4"}


def export(model: str, precision: str) -> Path:
    """With the builder's defaults for a CPU, and logits for the last token only."""
    folder = gorgon_home() / "peer" / f"{Path(model).name}-onnx-{precision}"
    if not (folder / "genai_config.json").exists():
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", locate(model), "-o", folder]
            command += ["-p", precision, "-e", "cpu", "-c", scratch]
            subprocess.run([*command, "--extra_options", "hf_token=false", "prune_lm_head=true"], check=True)
    return folder


def _peer_speeds(folder: Path, threads: int) -> tuple[float, float]:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def seconds(prompt: int, answer: int) -> tuple[float, float]:
        options = genai.GeneratorParams(model)
        options.set_search_options(do_sample=False, min_length=prompt + answer + 1, max_length=prompt + answer + 2)
        generator, began = genai.Generator(model, options), time.perf_counter()
        generator.append_tokens(random.choices(range(100, 1000), k=prompt))
        generator.generate_next_token()
        prefilled = time.perf_counter()
        for _ in range(answer):
            generator.generate_next_token()
        return prefilled - began, time.perf_counter() - prefilled

    seconds(PREFILL, 8)
    return PREFILL / seconds(PREFILL, 0)[0], DECODE / seconds(1, DECODE)[1]


def peer_speeds(folder: Path, threads: int) -> tuple[float, float]:
    """In a process of its own, whose spinning threads end with it."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_peer_speeds, folder, threads).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for quantization, precision in PRECISIONS.items():
        folder = export(arguments.model, precision)
        size = sum(path.stat().st_size for path in folder.glob("model.onnx*"))
        print(f"{quantization} against {precision} ({size / 1e6:.0f} MB)")
        with Engine(arguments.model, quantization, "off", threads=arguments.threads) as engine:
            theirs = partial(peer_speeds, folder, arguments.threads)
            alternate(partial(speeds, engine), theirs, arguments.rounds, peer="onnxruntime-genai")


if __name__ == "__main__":
    main()
