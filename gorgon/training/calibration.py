"""Measures the inputs of a model's matrices while it writes text of its own. Needs no torch."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

from gorgon.checkpoints.embedders import tasks_of
from gorgon.engine import Engine
from gorgon.errors import GorgonError
from gorgon.formats.embedder import check_task
from gorgon.formats.recipes import SQUARES_SUFFIX
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.packaging.jit.calibrations import save_calibration
from gorgon.support.progress import stage
from gorgon.training import seeds

_BATCH = 16
_ANSWER_TOKENS = 256
_TEMPERATURE = 0.9


def calibrate(model: str, tokens: int, threads: int | None = None) -> Path:
    """Returns the calibration's file, which later q4 conversions of the model use."""
    plan = ModelBuild.make(model, "q8", "off")
    check_task(plan.name, tasks_of(plan.checkpoints["target"]), "generate")
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch) / "bundle"
        write_bundle(replace(plan, request=replace(plan.request, calibrating=True)), bundle)
        with Engine(bundle, speculation="off", device="cpu", threads=threads) as engine:
            seen = _write_text(engine, tokens)
            names = [spec.name for spec in engine.manifest.tensors if spec.name.endswith(SQUARES_SUFFIX)]
            squares = {name.removesuffix(SQUARES_SUFFIX): engine.internals.library[name][:] / seen for name in names}
    return save_calibration(plan.checkpoints["target"], squares)


def _write_text(engine: Engine, wanted: int) -> int:
    """Has the model write documents and chats in equal parts. Returns how many tokens it computed."""
    generator = random.Random(0)
    seen = 0
    with stage(f"Calibrating {engine.name}") as report:
        while seen < wanted:
            prompts = [_prompt(engine, generator, chat=index % 2 == 1) for index in range(_BATCH)]
            length = min(_ANSWER_TOKENS, -(-(wanted - seen) // _BATCH))
            for output in engine.generate_many(prompts, max_tokens=length, temperature=_TEMPERATURE, seed=seen):
                seen += output.prompt_tokens - output.cached_tokens + len(output.token_ids) - 1
            report(min(seen / wanted, 1.0))
    return seen


def _prompt(engine: Engine, generator: random.Random, chat: bool) -> list[int]:
    text = seeds.fill(generator.choice(generator.choice(seeds.REQUESTS) if chat else seeds.DOCUMENTS), generator)
    try:
        tokens = engine.tokenizer.encode_chat([{"role": "user", "content": text}]) if chat else []
    except GorgonError:  # no chat template
        tokens = []
    return (tokens or engine.tokenizer.encode(text))[: engine.context_window_size // 2]
