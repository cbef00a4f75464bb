"""Plain decode and prefill against onnxruntime-genai, alternating. Needs `pip install onnxruntime-genai onnx-ir`."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.alternating import DECODE, PREFILL, Versus, decode_speed, prefill_speed
from benchmarks.page import Table
from benchmarks.settings import Settings
from gorgon.checkpoints.hub import locate
from gorgon.home import gorgon_home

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


def tables(settings: Settings) -> Iterator[Table]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    rows = []
    for quantization, precision in PRECISIONS.items():
        folder = export(settings.model, precision)
        size = sum(path.stat().st_size for path in folder.glob("model.onnx*"))
        prefills = []
        decodes = []
        with settings.engine(settings.model, quantization) as engine:
            for _ in range(settings.rounds(3)):
                prefill, decode = peer_speeds(folder, settings.threads)
                prefills.append((prefill_speed(engine), prefill))
                decodes.append((decode_speed(engine), decode))
        ratios = [f"{Versus.of(pairs).ratio:.2f}x" for pairs in (decodes, prefills)]
        rows.append([f"{quantization} against {precision} ({size / 1e6:.0f} MB)", *ratios])
    yield Table("onnxruntime", ("Gorgon's speed over onnxruntime-genai's", "decode", "prefill"), rows)
